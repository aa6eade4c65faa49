#!/bin/bash
# A batch on every node of a Slurm job. The arguments are those of `pdserve batch run`:
#
#   sbatch launch/batch.sbatch requests.jsonl --output results.jsonl --model Qwen/Qwen3-32B
#
# A job that is requeued, or submitted again, resumes from its chunks.
#SBATCH --job-name=pdserve-batch
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=12:00:00
#SBATCH --requeue
set -euo pipefail

# srun passes it on to every node.
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN

# The job goes on without a node that fails.
exec srun --kill-on-bad-exit=0 --no-kill --cpus-per-task="$SLURM_CPUS_ON_NODE" \
    pdserve batch cluster -- pdserve batch run "$@" --ray auto
