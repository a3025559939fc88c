#!/usr/bin/env bash
# Train on several processes, one for each GPU:  tools/dist_train.sh CONFIG PROCESSES [train's flags]
# For several machines, run it on each with NNODES, NODE_RANK, MASTER_ADDR and optionally PORT set.
set -euo pipefail
if [ $# -lt 2 ]; then
    echo "usage: $0 CONFIG PROCESSES [train's flags]" >&2
    exit 2
fi

rendezvous_flags=(--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1)
if [ "${NNODES:-1}" -gt 1 ]; then
    rendezvous_flags=(--nnodes="$NNODES" --node-rank="$NODE_RANK" --master-addr="$MASTER_ADDR" --master-port="${PORT:-29500}")
fi
# After SIGTERM, torchrun waits this many seconds (by default, and before torch 2.12, 30) for the workers to save, and then kills them.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-1800}
exec "${PYTHON:-python}" -m torch.distributed.run --nproc-per-node="$2" "${rendezvous_flags[@]}" \
    "$(dirname "$0")/train.py" "$1" --launcher pytorch "${@:3}"
