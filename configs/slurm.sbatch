#!/usr/bin/env bash
# Trains until the run is done, however many allocations that takes. With SteadyTune's environment active:
#   sbatch "$(steadytune configs)/slurm.sbatch" --config sdxl.yaml --set distributed.strategy=fsdp2
#SBATCH --job-name=steadytune
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@600
set -u

# The launcher's own 30 s are too short to save a large model.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=570
master=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# Ten minutes before the time limit, the launchers get SIGTERM and all ranks save.
out_of_time=false
trap 'out_of_time=true; scancel --signal=TERM "$SLURM_JOB_ID"' USR1

# shellcheck disable=SC2016  # each node fills in its own number
srun bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
    --multi_gpu --num_machines "$SLURM_NNODES" --num_processes "$((SLURM_NNODES * SLURM_GPUS_ON_NODE))" \
    --main_process_ip "$master" --main_process_port "$((20000 + SLURM_JOB_ID % 10000))" \
    --rdzv_backend static --same_network --module trainer run "$@" &
step=$!
wait "$step"
status=$?
if $out_of_time; then
    wait "$step" # the signal ended the first wait, not the step
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
