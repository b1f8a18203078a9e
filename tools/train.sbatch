#!/usr/bin/env bash
# Trains under SLURM, saves before the time limit, and requeues itself until the run is finished.
# Activate the environment that has d2-syncbn, and pass the arguments of `d2-syncbn train`:
#
#   sbatch tools/train.sbatch --config-file pascal_voc_R_50_C4_24k.yaml OUTPUT_DIR /shared/run
#
# Ask for GPUs by node. With --gpus-per-task a rank sees only its own GPU, which can break NCCL.
#SBATCH --job-name=d2-syncbn
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=6
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# Without B: in --signal, SLURM signals srun's tasks and not this shell. They save and exit with 75.
# srun returns its tasks' highest status, so it must not kill the others when the first one exits.
# --wait ends the step if a task dies before it has joined the others.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=120 \
  d2-syncbn train --resume "$@"
status=$?

# A task that gets the signal before or after training dies of it, and has nothing to save.
if ((status == 75 || status == 128 + $(kill -l USR1))); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
