# ZeRO-1: the optimizer's state is sharded.
# Start it with ../launch.sh --config_file <this file>, which opens no port to other machines.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 1
num_machines: 1
num_processes: 8             # the number of GPUs
mixed_precision: bf16
