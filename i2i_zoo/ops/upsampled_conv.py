"""The upsampling convolution of MUNIT's decoder, on NCHW tensors."""

import torch
import torch.nn.functional as F
from torch import Tensor

from i2i_zoo.ops.conv import convolve
from i2i_zoo.ops.cpu import conv as cpu
from i2i_zoo.ops.dispatch import is_tuned_for_cpu
from i2i_zoo.ops.resample import pad_feature_map

# Below this height or width, the border's separate convolutions cost more than the interior saves.
_MIN_SIDE_TO_SPLIT = 12


def convolve_upsampled_5x5(x: Tensor, weight: Tensor, bias: Tensor | None, padding_mode: str) -> Tensor:
    """Return the 5x5 convolution of `x` after nearest-neighbor upsampling by 2, padded in `padding_mode`."""
    if not is_tuned_for_cpu(x) or padding_mode != "reflect" or min(x.shape[2:]) < _MIN_SIDE_TO_SPLIT:
        return convolve(_upsample_and_pad(x, padding_mode), weight, bias, 1, 0)
    # Repeated pixels share their products. Summing adjacent weights gives a transposed 6x6 convolution with the same
    # output, for 9/25 of the multiplications. Only the outermost outputs read a padded pixel that is not repeated.
    summed = F.pad(weight, (1, 1, 1, 1))
    summed = summed[..., 1:, :] + summed[..., :-1, :]
    summed = (summed[..., 1:] + summed[..., :-1]).flip(2, 3).transpose(0, 1)
    interior = cpu.convolve_transposed(pad_feature_map(x, 1, "replicate"), summed, bias, 2, 5)
    (top, bottom), (left, right) = (_convolve_border(x, weight, bias, axis) for axis in (2, 3))
    return torch.cat([top, torch.cat([left[:, :, 1:-1], interior, right[:, :, 1:-1]], 3), bottom], 2)


def _convolve_border(x: Tensor, weight: Tensor, bias: Tensor | None, axis: int) -> tuple[Tensor, ...]:
    """Return the first and the last slice along `axis` of the reflection-padded result."""
    first, last = (_upsample_and_pad(x.narrow(axis, start, 2), "reflect") for start in (0, -2))
    return convolve(torch.cat([first.narrow(axis, 0, 5), last.narrow(axis, -5, 5)]), weight, bias, 1, 0).chunk(2)


def _upsample_and_pad(x: Tensor, padding_mode: str) -> Tensor:
    return pad_feature_map(F.interpolate(x, scale_factor=2), 2, "constant" if padding_mode == "zeros" else padding_mode)
