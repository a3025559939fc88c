"""The 4x4 convolutions with stride 2 of pix2pix's U-Net. NCHW in, NCHW out."""

from torch import Tensor, nn

from i2i_zoo.models.blocks.conv import Conv
from i2i_zoo.ops.small_conv import convolve_small, convolve_small_transposed


class UNetDownConv(Conv):
    """Halves the height and the width.

    Args:
        in_channels, out_channels: As for `nn.Conv2d`.
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 4, stride=2, padding=1)

    def forward(self, x: Tensor, add_bias: bool = True) -> Tensor:
        return convolve_small(x, self.weight, self.bias if add_bias else None, 2, 1)


class UNetUpConv(nn.ConvTranspose2d):
    """Doubles the height and the width.

    Args:
        in_channels, out_channels: As for `nn.ConvTranspose2d`.
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 4, stride=2, padding=1)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return convolve_small_transposed(x, self.weight, self.bias, 2, 1)
