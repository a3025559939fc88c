"""The switches between the operators' reference forms and their tuned forms."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from i2i_zoo.errors import get_first_line
from i2i_zoo.ops.compile_state import is_exporting

_KERNEL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# The kernels index one image with 32 bits, and a block may add channels or upsample.
_MAX_IMAGE_ELEMENTS = 2**27
_kernel_device_type: ContextVar[str | None] = ContextVar("kernel_device_type", default=None)
# A global, since torch.compile cannot trace a ContextVar. The forms are equivalent, so other threads only lose speed.
_reference_depth = 0


@contextmanager
def use_reference_forms() -> Iterator[None]:
    """Turn off every tuned form inside this context, on all devices."""
    global _reference_depth
    _reference_depth += 1
    try:
        yield
    finally:
        _reference_depth -= 1


@contextmanager
def use_double_backward() -> Iterator[None]:
    """Make the forward passes in this context twice differentiable, as a gradient penalty needs.

    Compiled modules run eagerly, attention uses its math kernel, and operators use their reference forms.
    """
    with use_reference_forms(), sdpa_kernel(SDPBackend.MATH), torch.compiler.set_stance("force_eager"):
        yield


@contextmanager
def use_kernels(device_type: str) -> Iterator[None]:
    """Enable the Triton kernels for tensors on `device_type`: "cuda", or "cpu" under Triton's interpreter."""
    token = _kernel_device_type.set(device_type)
    try:
        yield
    finally:
        _kernel_device_type.reset(token)


def is_tuned() -> bool:
    """Return whether tuned forms may be used."""
    return _reference_depth == 0


def is_tuned_for_cpu(x: Tensor) -> bool:
    """Return whether the forms of `ops.cpu` apply to `x`. An exported model may run on any device."""
    return is_tuned() and x.is_cpu and not is_exporting()


def has_kernels(x: Tensor) -> bool:
    """Return whether the Triton kernels apply to the batch `x`. Compiled code has Inductor's kernels instead."""
    return (
        not torch.compiler.is_compiling()
        and is_tuned()
        and _kernel_device_type.get() == x.device.type
        and x.dtype in _KERNEL_DTYPES
        and x.shape[1:].numel() <= _MAX_IMAGE_ELEMENTS
    )


def get_kernels() -> Any:
    """Return `i2i_zoo.ops.cuda`, imported on first use: Triton is slow to import, and not every platform has it."""
    return importlib.import_module("i2i_zoo.ops.cuda")


@cache
def get_kernel_error(device: torch.device) -> str | None:
    """Return why the kernels do not run on `device`, or None if they do. They need Triton and a C compiler."""
    try:
        get_kernels().activate_biased(torch.ones(1, 16, 1, 1, device=device), torch.ones(16, device=device), 1.0, False)
    except Exception as error:  # Triton's import, compiler and driver errors share no base class.
        return get_first_line(error)
    return None
