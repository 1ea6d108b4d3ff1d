#!/bin/bash
#SBATCH --job-name=alma-prepare
#SBATCH --cpus-per-task=16
#SBATCH --mem=16G
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
#
#   sbatch slurm/prepare.sbatch --config bioscan --data.path /data/bioscan5m
#
# It fetches pretrained weights, so it needs a node with a network. Requeued or run again, it writes only what is missing.
export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" alma prepare "$@"
