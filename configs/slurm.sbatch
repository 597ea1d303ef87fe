#!/bin/bash
# Train until the run is finished, over as many time limits as that takes:
#
#   sbatch --nodes=4 configs/slurm.sbatch RECIPE [key=value ...]
#
# With --check before RECIPE, it runs `hf-fsdp2 check` on the nodes in place of training.
#
# Submit it with the environment active. training.output_dir must be on a file system that all nodes share.
# Run `hf-fsdp2 prepare RECIPE` first, so that no GPU waits for a download.

#SBATCH --job-name=hf-fsdp2
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Seconds before the time limit. Allow for one step, one evaluation and two saves, since one may be under way.
# The time limit must be longer than this and the start-up together, or the job is requeued with no step done.
#SBATCH --signal=USR1@900

set -u

export HF_FSDP2_MODULE=hf_fsdp2_trainer.train
if [[ ${1:-} == --check ]]; then
    HF_FSDP2_MODULE=hf_fsdp2_trainer.check
    shift
fi

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-${SLURM_CPUS_PER_TASK:-1}}
# From Slurm 22.05 to 23.11, srun does not inherit it, and gives each rank one core.
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}

# SIGTERM is scancel or pre-emption. The ranks get it too, and save; whether the job comes back is up to Slurm.
# It kills them after the cluster's KillWait, 30 s by default. For a longer save, first send
# `scancel --signal=USR1 JOB`, and cancel the job once it is back in the queue.
terminated=false
trap 'terminated=true' TERM
trap : USR1  # it is for the ranks

# Slurm starts each rank itself. With torchrun in between, the exit code would be lost.
# --wait ends the other ranks when one has died.
srun --wait=120 bash -c '
    export RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS
    export LOCAL_RANK=$SLURM_LOCALID LOCAL_WORLD_SIZE=$((SLURM_NTASKS / SLURM_NNODES))
    exec python -m "$HF_FSDP2_MODULE" "$@"
' rank "$@"
code=$?
# SIGUSR1 came while Python was still starting.
if [[ $code == $((128 + $(kill -l USR1))) ]]; then
    code=75
fi

# 75 is "stopped and resumable". Any other failure would only happen again.
if [[ $code == 75 && $terminated == false && $HF_FSDP2_MODULE == *.train ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $code
