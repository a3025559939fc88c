#!/usr/bin/env bash
# An example to adapt. From the checkout:  sbatch tools/slurm_train.sh CONFIG --work-dir DIR [train's flags]
# Slurm sends SIGTERM before it ends or requeues the job. The run then saves, and --resume continues it.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --requeue
#SBATCH --signal=TERM@300
set -euo pipefail

NNODES=$SLURM_JOB_NUM_NODES
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export NNODES MASTER_ADDR
srun bash -c 'NODE_RANK=$SLURM_NODEID exec bash tools/dist_train.sh "$1" "$SLURM_GPUS_ON_NODE" --resume "${@:2}"' _ "$@"
