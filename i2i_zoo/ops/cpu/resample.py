"""Resampling as sums of slices, whose gradients are slices too."""

from collections.abc import Callable

import torch
from torch import Tensor


def downsample_blurred(x: Tensor) -> Tensor:
    """Return every second pixel of NCHW `x` after a reflection-padded [1, 2, 1] / 4 filter on both axes."""
    return _resample_both_axes(_downsample_axis, x)


def upsample_bilinear(x: Tensor) -> Tensor:
    """Return NCHW `x` upsampled bilinearly by 2."""
    return _resample_both_axes(_upsample_axis, x)


def _downsample_axis(x: Tensor, axis: int) -> Tensor:
    if x.shape[axis] % 2:
        x = torch.cat([x, x.narrow(axis, -2, 1)], axis)
    center, after = x.unflatten(axis, (-1, 2)).unbind(axis + 1)
    before = torch.cat([after.narrow(axis, 0, 1), after.narrow(axis, 0, after.shape[axis] - 1)], axis)
    return (before + after).add(center, alpha=2) / 4


def _upsample_axis(x: Tensor, axis: int) -> Tensor:
    side = x.shape[axis]
    padded = torch.cat([x.narrow(axis, 0, 1), x, x.narrow(axis, -1, 1)], axis)
    phases = [0.75 * x + 0.25 * padded.narrow(axis, start, side) for start in (0, 2)]
    return torch.stack(phases, axis + 1).flatten(axis, axis + 1)


def _resample_both_axes(resample: Callable[[Tensor, int], Tensor], x: Tensor) -> Tensor:
    return resample(resample(x.permute(0, 2, 3, 1), 1), 2).permute(0, 3, 1, 2)
