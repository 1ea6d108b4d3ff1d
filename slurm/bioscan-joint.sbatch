#!/bin/bash
#SBATCH --job-name=alma-joint
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --mem=64G
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
#
#   sbatch slurm/prepare.sbatch --config bioscan-joint --data.path /data/bioscan5m
#   sbatch slurm/bioscan-joint.sbatch --data.path /data/bioscan5m
#
# One task for each GPU. A requeued job goes on from its last saved epoch.
export HF_HUB_OFFLINE=1 OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit alma fit --trainer.accelerator gpu --config bioscan-joint "$@" \
    --trainer.strategy ddp --trainer.num_nodes "$SLURM_JOB_NUM_NODES" --trainer.devices "$SLURM_NTASKS_PER_NODE"
