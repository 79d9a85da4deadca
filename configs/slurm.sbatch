#!/usr/bin/env bash
# Trains until the run is done, however many allocations that takes. With SteadyTune's environment active:
#   sbatch "$(steadytune configs)/slurm.sbatch" --config sdxl.yaml --set distributed.strategy=fsdp2
#SBATCH --job-name=steadytune
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@600
set -u

# Ten minutes before the time limit, all ranks get SIGTERM and save.
out_of_time=false
trap 'out_of_time=true; scancel --signal=TERM "$SLURM_JOB_ID"' USR1

# One task for each GPU, and no launcher, whose store would listen on every address of the first node.
srun --ntasks-per-node="$SLURM_GPUS_ON_NODE" steadytune run "$@" &
step=$!
wait "$step"
status=$?
if $out_of_time; then
    wait "$step" # the signal ended the first wait, not the step
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
