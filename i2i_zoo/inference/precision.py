"""Plain float32 on a GPU, where cuDNN's default rounds the inputs of a convolution to TF32's 10 bits."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# The flags are global, so two threads must not save and restore them at once.
_FLAGS_LOCK = threading.RLock()


@contextmanager
def disable_tf32(device: torch.device) -> Iterator[None]:
    """Turn TF32 off for work that is launched on `device` in this context, and restore the caller's flags after it."""
    if device.type != "cuda":
        yield
        return
    backends = torch.backends.cudnn.conv, torch.backends.cuda.matmul  # type: ignore[attr-defined]
    with _FLAGS_LOCK:
        previous = [backend.fp32_precision for backend in backends]
        try:
            for backend in backends:
                backend.fp32_precision = "ieee"
            yield
        finally:
            for backend, precision in zip(backends, previous, strict=True):
                backend.fp32_precision = precision
