# ZeRO-3 with the weights and the optimizer in host memory: the least GPU memory, and the slowest.
# Start it with ../launch.sh --config_file <this file>, which opens no port to other machines.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 3
  offload_optimizer_device: cpu
  offload_param_device: cpu
num_machines: 1
num_processes: 8             # the number of GPUs
mixed_precision: bf16
