"""Convolutions for feature maps that may have only a few pixels, as at the innermost levels of a U-Net.

There, oneDNN spends most of its time reordering the weights. A matrix product reads channels-last weights in place.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from i2i_zoo.ops.conv import convolve
from i2i_zoo.ops.cpu import conv as cpu
from i2i_zoo.ops.dispatch import is_tuned_for_cpu

# The matrix product is faster up to this many pixels in the coarser feature map, over the whole batch.
_MAX_PIXEL_COUNT = 64
_MIN_WEIGHT_COUNT = 2**18


def convolve_small(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int) -> Tensor:
    """Return `F.conv2d(x, weight, bias, stride, padding)` for a square kernel."""
    if not _should_use_matrix_product(x, weight, _MAX_PIXEL_COUNT * stride**2):
        return convolve(x, weight, bias, stride, padding)
    size, pixels = weight.shape[2], F.pad(x, [padding] * 4).permute(0, 2, 3, 1)
    windows = pixels.unfold(1, size, stride).unfold(2, size, stride).permute(0, 1, 2, 4, 5, 3)
    return F.linear(windows.flatten(3), weight.permute(0, 2, 3, 1).flatten(1), bias).permute(0, 3, 1, 2)


def convolve_small_transposed(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int) -> Tensor:
    """Return `F.conv_transpose2d(x, weight, bias, stride, padding)` for a square kernel."""
    if not _should_use_matrix_product(x, weight, _MAX_PIXEL_COUNT):
        return (cpu.convolve_transposed if is_tuned_for_cpu(x) else F.conv_transpose2d)(
            x, weight, bias, stride, padding
        )
    size = weight.shape[2]
    windows = x.permute(0, 2, 3, 1).flatten(0, 2) @ weight.permute(0, 2, 3, 1).flatten(1)
    # F.fold takes (N, channels * window positions, pixels).
    columns = windows.view(x.shape[0], -1, size * size, weight.shape[1]).permute(0, 3, 2, 1).flatten(1, 2)
    height, width = ((side - 1) * stride + size - 2 * padding for side in x.shape[2:])
    y = F.fold(columns, (height, width), size, padding=padding, stride=stride)
    return cpu.add_bias(y.contiguous(memory_format=torch.channels_last), bias)


def _should_use_matrix_product(x: Tensor, weight: Tensor, max_pixel_count: int) -> bool:
    """Inference is excluded, so that an image's result does not depend on the size of its batch."""
    if not (is_tuned_for_cpu(x) and torch.is_grad_enabled() and weight.numel() >= _MIN_WEIGHT_COUNT):
        return False
    return statically_known_true(x.shape[0] * x.shape[2] * x.shape[3] <= max_pixel_count)
