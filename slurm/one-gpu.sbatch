#!/bin/bash
#SBATCH --job-name=alma
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
#
#   sbatch slurm/one-gpu.sbatch --config bioscan --data.path /data/bioscan5m
#
# Two minutes before the time limit, the job requeues itself. It then goes on from its last checkpoint.
# If torch cannot use the GPU, the job stops at once.
export HF_HUB_OFFLINE=1 OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" alma fit --trainer.accelerator gpu "$@"
