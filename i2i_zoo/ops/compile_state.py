"""Whether the current code is being traced, and for what."""

import torch
from torch import Tensor

from i2i_zoo.ops.precision import upcast_to_float32


def is_exporting() -> bool:
    """Return whether `torch.export` is tracing."""
    # In torch 2.11 the function is also true inside `torch.compile`. torch 2.16 fixes it and removes the flag.
    return getattr(torch.compiler, "_is_exporting_flag", torch.compiler.is_exporting())


def is_compiling_for_speed() -> bool:
    """Return whether `torch.compile` is tracing, so that elementwise operators will be fused."""
    return torch.compiler.is_compiling() and not is_exporting()


def upcast_if_compiling(x: Tensor) -> Tensor:
    """Return `x`, in float32 when compiling: fused operators compute in float32, so intermediate rounding adds work."""
    return upcast_to_float32(x) if is_compiling_for_speed() else x
