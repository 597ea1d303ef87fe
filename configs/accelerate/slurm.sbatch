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

# In single quotes, so that each node fills in its own number.
srun --kill-on-bad-exit=1 bash -c 'exec accelerate launch --config_file configs/accelerate/multi-node.yaml \
    --num_machines "$SLURM_NNODES" --num_processes $((SLURM_NNODES * SLURM_GPUS_ON_NODE)) \
    --machine_rank "$SLURM_NODEID" --main_process_ip "$FIRST_NODE" "$@"' accelerate "$@"
