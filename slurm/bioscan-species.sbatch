#!/bin/bash
#SBATCH --job-name=alma-species
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --mem=64G
#SBATCH --time=08:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
#
#   sbatch slurm/prepare.sbatch --config bioscan-species --data.path /data/bioscan5m
#   sbatch slurm/bioscan-species.sbatch --data.path /data/bioscan5m
#
# The GPU embeds the photos and searches the references.
export HF_HUB_OFFLINE=1 OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" alma fit --trainer.accelerator gpu --config bioscan-species "$@"
