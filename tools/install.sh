#!/usr/bin/env bash
# Installs this checkout into .venv. Usage: tools/install.sh [EXTRAS]
# EXTRAS is a comma-separated list, such as dev or onnx,demo, or none. The default is test.
set -euo pipefail
cd "$(dirname "$0")/.."

extras=${1:-test}
requirement=".[$extras]"
if [ "$extras" = none ]; then requirement=.; fi

# The tests need onnxruntime, which has no build for a later Python than the one in .python-version.
python=${PYTHON:-$(command -v "python$(cat .python-version)" || echo python3)}
if [ ! -x .venv/bin/pip ]; then
    "$python" -c 'import sys; sys.exit(0 if sys.version_info >= (3, 14) else "Set PYTHON to Python 3.14.")'
    "$python" -m venv .venv
fi

# uv does not read pip's configuration, so pass it pip's index unless it has its own.
index_url=${PIP_INDEX_URL:-$(.venv/bin/pip config get global.index-url 2>/dev/null || true)}
if [ -n "$index_url" ] && [ -z "${UV_DEFAULT_INDEX:-}${UV_INDEX_URL:-}" ]; then export UV_DEFAULT_INDEX=$index_url; fi

uv=$(command -v uv || echo .venv/bin/uv)
[ -x "$uv" ] || .venv/bin/pip install --quiet uv || true
install_packages() {
    "$uv" pip install --python .venv/bin/python "$@" || {
        echo "uv failed, so pip installs the packages." >&2
        .venv/bin/pip install "$@"
    }
}
install_packages --editable "$requirement"

# mmengine requires the OpenCV build that needs libGL, which many servers lack. The two builds share their files.
if ! .venv/bin/python -c 'import cv2' 2>/dev/null; then
    echo "OpenCV cannot load here, so its headless build replaces it."
    .venv/bin/pip uninstall -y opencv-python
    install_packages --force-reinstall --no-deps opencv-python-headless
fi
