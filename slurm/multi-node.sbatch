#!/bin/bash
#SBATCH --job-name=alma
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --mem=64G
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
#
#   sbatch slurm/multi-node.sbatch --config bioscan --data.path /data/bioscan5m
#
# One task for each GPU. The output folder and the cache must be on a file system that all nodes share.
export HF_HUB_OFFLINE=1 OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit alma fit --trainer.accelerator gpu "$@" \
    --trainer.strategy ddp --trainer.num_nodes "$SLURM_JOB_NUM_NODES" --trainer.devices "$SLURM_NTASKS_PER_NODE"
