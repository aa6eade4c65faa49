#!/bin/bash
# Serves a topology on one node until the job ends. With pdserve on PATH:
#
#   sbatch --gpus-per-node=4 --time=8:00:00 launch/serve.sbatch qwen.yaml [options of `up`]
#
#SBATCH --job-name=pdserve
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-gpu=8
#SBATCH --mem-per-gpu=64G
#SBATCH --time=4:00:00
#SBATCH --output=pdserve-%j.out
# Time to drain before the limit. Slurm may send it up to a minute early.
#SBATCH --signal=B:TERM@90
# The login node's limit on locked memory is usually too low for RDMA.
#SBATCH --propagate=NONE
set -euo pipefail

if [[ $# -eq 0 || -z ${SLURM_JOB_ID:-} ]]; then
    echo "usage: sbatch serve.sbatch TOPOLOGY [options of \`pdserve up\`]" >&2
    exit 2
fi
ulimit -S -l hard
ulimit -S -n hard

name=job-$SLURM_JOB_ID
echo "on $HOSTNAME: srun --jobid=$SLURM_JOB_ID --overlap pdserve status --name $name"
# GPU ids count within the CUDA_VISIBLE_DEVICES that Slurm has set. With exec, signals reach pdserve.
exec pdserve up "$@" --name "$name"
