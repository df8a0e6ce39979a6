#!/bin/bash
# The tasks share one run. Submit more at any time: `sbatch --array=0-15 @@script@@`.
# A task exits 0 only when the whole run is complete, so `--dependency=afterok:ID` is safe.
#SBATCH --job-name=@@name@@
#SBATCH --array=0-3
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=4
#SBATCH --mem=16G
@@gres@@#SBATCH --time=04:00:00
#SBATCH --signal=@@warning@@
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=@@name@@-%A_%a.log

cd @@folder@@ || exit

# Slurm kills all that is left when this script ends, so it has to outlast its own signals.
trap 'ending=yes' TERM
trap ':' USR1
# Only what srun starts hears of a preemption in advance.
srun --export=ALL --cpus-per-task="$SLURM_CPUS_PER_TASK" @@command@@ &
task=$!
while kill -0 "$task" 2>/dev/null; do wait "$task"; done
wait "$task"
status=$?

# 130: it was warned of the time limit, and has handed its shards back. Queue this task again.
if ((status == 130 && ${SLURM_RESTART_COUNT:-0} < 100)) && [[ -z $ending ]]; then
    # One task's SLURM_JOB_ID is also the whole array's.
    scontrol requeue "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"
fi
exit "$status"
