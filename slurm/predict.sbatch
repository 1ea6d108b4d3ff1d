#!/bin/bash
#SBATCH --job-name=alma-predict
#SBATCH --array=1-8
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=16G
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
#
#   sbatch slurm/predict.sbatch decisions --ckpt_path runs/bioscan-5m/alma.ckpt --input /data/bioscan5m
#
# The first argument is a new folder. Each task of the array, which counts from 1, writes one part there.
# To do a part again, submit the same array: the tasks whose file is there end at once.
export HF_HUB_OFFLINE=1 OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK
output=$1/$(printf %04d-of-%04d "$SLURM_ARRAY_TASK_ID" "$SLURM_ARRAY_TASK_MAX").parquet
for other in "$1"/*-of-*.parquet; do
    if [ -e "$other" ] && [ "${other##*-of-}" != "${output##*-of-}" ]; then
        echo "$other is of an array of another size. Submit that array again, or name another folder." >&2
        exit 1
    fi
done
shift
if [ -e "$output" ]; then
    echo "$output is there already, and stays as it is. To decide anew, name another folder."
    exit
fi
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" alma predict --trainer.accelerator gpu "$@" \
    --part "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_MAX" --output "$output"
