"""Casts for the computations that half precision would make inaccurate."""

import torch
from torch import Tensor


def upcast_to_float32(x: Tensor) -> Tensor:
    """Return `x` in at least float32. Unlike `x.float()`, it keeps float64."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def cast_output(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `x.to(dtype)`, for the output of an autograd function.

    torch 2.11 can compile a zero gradient for an output that aliases an intermediate value, as after `mul_` or a `to`
    that changes nothing.
    """
    return x if x.dtype == dtype else x.to(dtype)


def cast_to_autocast_dtype(x: Tensor) -> Tensor:
    """Return `x` as autocast would pass it to a matrix product, so that several products share one cast."""
    is_cast = not x.is_meta and x.dtype == torch.float32 and torch.is_autocast_enabled(x.device.type)
    return x.to(torch.get_autocast_dtype(x.device.type)) if is_cast else x


def disable_autocast(x: Tensor) -> torch.autocast:
    """Return a context that disables autocast on the device of `x`."""
    return torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False)
