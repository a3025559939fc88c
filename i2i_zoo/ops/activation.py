"""Activation functions."""

import torch
import torch.nn.functional as F
from torch import Tensor

from i2i_zoo.ops.compile_state import is_compiling_for_speed
from i2i_zoo.ops.cpu.gelu import RationalGELU
from i2i_zoo.ops.dispatch import is_tuned_for_cpu


def apply_gelu(x: Tensor) -> Tensor:
    """Return the exact GELU of `x`."""
    if is_compiling_for_speed() and is_tuned_for_cpu(x) and x.dtype != torch.float64:
        return RationalGELU.apply(x)
    return F.gelu(x)
