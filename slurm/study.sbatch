#!/bin/bash
#SBATCH --job-name=alma-study
#SBATCH --array=0-9
#SBATCH --cpus-per-task=4
#SBATCH --mem=8G
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
#
#   sbatch slurm/study.sbatch --config wine
#
# The array must count in steps of one. Each task takes its turn of the cells, and the last to end writes the whole
# page. Requeued or submitted again, it skips the cells that are done.
export HF_HUB_OFFLINE=1 OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" alma study "$@"
