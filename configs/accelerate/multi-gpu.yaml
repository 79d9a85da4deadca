# DDP: every GPU holds the whole model. The fastest choice when it fits.
# Start it with ../launch.sh --config_file <this file>, which opens no port to other machines.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8             # the number of GPUs
mixed_precision: bf16
