# Two nodes with ZeRO-1. On each, run:
#   accelerate launch --config_file <this file> --machine_rank <0 or 1> --module trainer run --config sdxl.yaml
# On several nodes, Accelerate's store listens on every address of machine 0, and no setting changes that.
# Keep main_process_port behind a firewall, or see "Open ports" in docs/clusters.md.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  deepspeed_multinode_launcher: standard
  zero_stage: 1
  zero3_init_flag: false
  gradient_accumulation_steps: 1    # counts as unset: accumulation follows from train.global_batch_size
main_process_ip: 10.0.0.1           # machine 0, as the others reach it
main_process_port: 29500
num_machines: 2
num_processes: 16                   # the GPUs of all nodes together
rdzv_backend: static
same_network: true
mixed_precision: bf16
use_cpu: false
dynamo_config:
  dynamo_backend: INDUCTOR
