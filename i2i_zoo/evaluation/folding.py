"""Rewriting a frozen feature network into a faster one that computes the same function, up to float32 rounding."""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

# With fewer taps or channels, or on longer lines, the transforms cost more than they save.
_MIN_TAPS, _MIN_CHANNELS, _MAX_LINE_LENGTH = 7, 128, 32


def optimize_frozen_network(network: nn.Module, device: torch.device) -> nn.Module:
    """Freeze `network` in place, rewrite Inception's kinds of layers, and return it on `device`, channels-last."""
    from timm.layers import BatchNormAct2d, ConvNormAct
    from torchvision.models.inception import BasicConv2d

    for block in list(network.eval().requires_grad_(False).modules()):
        if type(block) not in (BasicConv2d, ConvNormAct):
            continue
        conv, norm = block.conv, block.bn
        if type(conv) is nn.Conv2d and type(norm) in (nn.BatchNorm2d, BatchNormAct2d):
            conv = fuse_conv_bn_eval(conv, norm)  # type: ignore[arg-type]
            block.conv = FourierConv(conv) if device.type == "cpu" and _is_long_1d_conv(conv) else conv
            block.bn = getattr(norm, "act", nn.Identity())
    return network.eval().requires_grad_(False).to(device).to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _is_long_1d_conv(conv: nn.Conv2d) -> bool:
    short_side, long_side = sorted(conv.kernel_size)
    is_plain = (conv.stride, conv.dilation, conv.groups, conv.padding_mode) == ((1, 1), (1, 1), 1, "zeros")
    keeps_size = long_side % 2 == 1 and conv.padding == tuple(side // 2 for side in conv.kernel_size)
    is_large = long_side >= _MIN_TAPS and min(conv.in_channels, conv.out_channels) >= _MIN_CHANNELS
    return short_side == 1 and is_plain and keeps_size and is_large


class FourierConv(nn.Module):
    """A frozen 1xK or Kx1 convolution, as a product in the Fourier domain of each whole row or column.

    For Inception's 7 taps on 17 pixels, a pair of channels takes 29 multiplications instead of 119.

    Args:
        conv: It has a bias, an odd K, a stride of 1, and zero padding that keeps the size.
    """

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv, self.axis = conv, 2 if conv.kernel_size[0] > 1 else 3
        # The transformed weights (products, inputs, outputs), by the length of a line.
        self.spectra: dict[int, Tensor] = {}

    def forward(self, x: Tensor) -> Tensor:
        """Return `self.conv(x)` for `x` (N, C, H, W), in the channels-last layout."""
        if (length := x.shape[self.axis]) > _MAX_LINE_LENGTH:
            return self.conv(x)
        taps = self.conv.weight.flatten(2)
        input_matrix, weight_matrix, output_matrix = (each.to(x) for each in _create_transforms(length, taps.shape[2]))
        if length not in self.spectra:
            self.spectra[length] = torch.einsum("pk,oik->pio", weight_matrix, taps).contiguous()
        lines = x.permute(self.axis, 0, 5 - self.axis, 1)
        spectrum = (input_matrix @ lines.flatten(1)).view(len(input_matrix), -1, x.shape[1])
        y = (output_matrix @ (spectrum @ self.spectra[length]).flatten(1)).view(*lines.shape[:3], -1)
        y = y.add_(self.conv.bias).movedim((0, 1, 2, 3), (self.axis, 0, 5 - self.axis, 1))  # type: ignore[arg-type]
        return y.contiguous(memory_format=torch.channels_last)


@cache
def _create_transforms(length: int, tap_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return A (P, `length`), G (P, `tap_count`) and B (`length`, P), such that the convolution is B (Ax * Gw)."""
    # With this period, the taps that wrap around fall on the zero padding.
    period = length + tap_count // 2
    frequencies = torch.arange(period // 2 + 1, dtype=torch.float64)[:, None]
    angles = 2 * torch.pi * frequencies / period * torch.arange(length)
    tap_angles = 2 * torch.pi * frequencies / period * (torch.arange(tap_count) - tap_count // 2)
    cos, sin, tap_cos, tap_sin = angles.cos(), angles.sin(), tap_angles.cos(), tap_angles.sin()
    is_real = 2 * frequencies[:, 0] % period == 0
    # A real frequency takes one product. A complex one takes three, by Gauss's method, and stands for its conjugate.
    factors = [
        (is_real, (cos, tap_cos, cos / period)),
        (~is_real, (cos - sin, tap_cos, 2 * (cos - sin) / period)),
        (~is_real, (cos, tap_sin - tap_cos, -2 * sin / period)),
        (~is_real, (sin, tap_cos + tap_sin, 2 * cos / period)),
    ]
    a, g, b = (torch.cat([matrices[index][mask] for mask, matrices in factors]) for index in range(3))
    return a, g, b.T
