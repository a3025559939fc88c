"""Downsampling and upsampling by 2. All take and return NCHW tensors."""

import torch.nn.functional as F
from torch import Tensor, nn

from i2i_zoo.errors import check_choice
from i2i_zoo.models.blocks.conv import Conv
from i2i_zoo.ops.conv import convolve_nearest_upsampled
from i2i_zoo.ops.resample import downsample_blurred, upsample_bilinear


class BlurDown(nn.Module):
    """Antialiased downsampling (Zhang, 2019): a reflection-padded [1, 2, 1] / 4 filter on both axes, with stride 2.

    Args:
        channels: The number of channels.
    """

    def __init__(self, channels: int) -> None:
        from timm.layers import BlurPool2d  # Importing timm takes a second, which other networks should not cost.

        super().__init__()
        self.pool = BlurPool2d(channels)

    def forward(self, x: Tensor) -> Tensor:
        return downsample_blurred(x, self.pool)


def build_upsample_conv(in_channels: int, out_channels: int, mode: str) -> nn.Module:
    """Return a 3x3 convolution that upsamples by 2. `mode` is "nearest", "bilinear" or "transposed"."""
    check_choice("upsample", mode, ("nearest", "bilinear", "transposed"))
    if mode == "transposed":
        return TransposedConv(in_channels, out_channels)
    return UpsampleConv(in_channels, out_channels, mode)


class TransposedConv(nn.ConvTranspose2d):
    """A transposed 3x3 convolution with stride 2.

    Args:
        in_channels, out_channels: As for `nn.ConvTranspose2d`.
    """

    can_omit_bias = True

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 3, stride=2, padding=1, output_padding=1)

    def forward(self, x: Tensor, add_bias: bool = True) -> Tensor:  # type: ignore[override]
        return F.conv_transpose2d(x, self.weight, self.bias if add_bias else None, 2, 1, 1)


class UpsampleConv(Conv):
    """Upsampling by 2, then a zero-padded 3x3 convolution.

    Args:
        in_channels, out_channels: As for `nn.Conv2d`.
        mode: "nearest" or "bilinear".
    """

    def __init__(self, in_channels: int, out_channels: int, mode: str) -> None:
        super().__init__(in_channels, out_channels, 3, padding=1)
        self.mode = mode

    def forward(self, x: Tensor, add_bias: bool = True) -> Tensor:
        if self.mode == "bilinear":
            return super().forward(upsample_bilinear(x), add_bias)
        return convolve_nearest_upsampled(x, self.weight, self.bias if add_bias else None)
