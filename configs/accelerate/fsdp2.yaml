# FSDP2: everything is sharded inside a node, and replicated across nodes.
# Start it with ../launch.sh --config_file <this file>, which opens no port to other machines.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
num_machines: 1
num_processes: 8             # the number of GPUs
mixed_precision: bf16
