#!/usr/bin/env bash
# Checks, times and profiles on one GPU, in under ten minutes. Usage: benchmarks/gpu.sh OUT [DATA_ROOT] [WORK ...]
exec "${PYTHON:-python3}" "$(dirname "$0")/gpu.py" "$@"
