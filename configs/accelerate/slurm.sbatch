#!/usr/bin/env bash
# accelerate launch under Slurm, for a script or the module:
#   sbatch --nodes 4 configs/accelerate/slurm.sbatch my_script.py
#   sbatch --nodes 4 configs/accelerate/slurm.sbatch -m hf_fsdp2_trainer.train RECIPE
# For a recipe, configs/slurm.sbatch also saves before the time limit and requeues.
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
set -euo pipefail

FIRST_NODE=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export FIRST_NODE
# From Slurm 22.05 to 23.11, srun does not inherit --cpus-per-task.
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}
# Time for a save after SIGTERM, and a clean store for each restart with --rdzv_backend c10d.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-900}
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1

# In single quotes, so that each node fills in its own number.
srun --kill-on-bad-exit=1 bash -c 'exec accelerate launch --config_file configs/accelerate/multi-node.yaml \
    --num_machines "$SLURM_NNODES" --num_processes $((SLURM_NNODES * SLURM_GPUS_ON_NODE)) \
    --machine_rank "$SLURM_NODEID" --main_process_ip "$FIRST_NODE" "$@"' accelerate "$@"
