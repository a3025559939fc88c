#!/usr/bin/env bash
# Installs this checkout into .venv, without extras, and trains the quick start. Arguments go to `i2i-zoo train`.
set -euo pipefail
cd "$(dirname "$0")/.."

bash tools/install.sh none
.venv/bin/i2i-zoo train quickstart/ittr --resume "$@"
