#!/bin/bash
# Starts a worker on each node, and runs a driver command on the first:
#
#   sbatch --nodes=4 tffrun.sbatch tffrun script.py ARGS
#
# WORKER_PROGRAM and WORKER_FLAGS in the environment change what the nodes run.
#
#SBATCH --job-name=tffrun
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
# Training goes on without a lost node, so the job should too.
#SBATCH --no-kill

set -euo pipefail

if (($# == 0)) || [[ -z ${SLURM_JOB_ID:-} ]]; then
  echo "Usage: sbatch [OPTIONS] tffrun.sbatch DRIVER_COMMAND [ARGS]" >&2
  exit 2
fi

# Jobs may share a node, so each has its own port and token. The token travels in the
# environment, because other users can read a command line.
port=$((20000 + SLURM_JOB_ID % 10000))
TFFRUN_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
TFFRUN_WORKERS=$(scontrol show hostnames "$SLURM_JOB_NODELIST" |
  sed "s/\$/:$port/" | paste -sd,)
export TFFRUN_TOKEN TFFRUN_WORKERS

# Some versions of srun do not inherit --cpus-per-task, and would give a worker one.
read -ra worker_flags <<<"${WORKER_FLAGS:---device=gpu}"
srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 \
  --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
  --export=ALL --label --no-kill --kill-on-bad-exit=0 --wait=0 \
  "${WORKER_PROGRAM:-tffrun-worker}" --host=0.0.0.0 --port="$port" "${worker_flags[@]}" &
workers=$!
trap 'kill "$workers" 2>/dev/null || true; wait' EXIT

# The driver waits for the workers to come up. Its exit status is the job's.
"$@"
