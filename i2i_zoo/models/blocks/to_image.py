"""A generator's last layer. It computes in float32: bfloat16's 8 bits would cause visible banding."""

from typing import Any

import torch
from torch import Tensor, nn

from i2i_zoo.models.blocks.conv import Conv, build_same_conv
from i2i_zoo.ops.conv import upcast_conv_input
from i2i_zoo.ops.precision import disable_autocast, upcast_to_float32


def _convolve_in_float32(conv: nn.Conv2d, x: Tensor) -> Tensor:
    return conv(
        upcast_conv_input(x, conv.weight) if type(conv) is Conv and conv.stride[0] == 1 else upcast_to_float32(x)
    )


class ToImage(nn.Module):
    """A convolution and tanh, from NCHW features to an image in [-1, 1].

    Args:
        conv: The convolution.
    """

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, x: Tensor, base: Tensor | None = None) -> Tensor:
        """Given a `base` image, the convolution's output is added to it before the tanh."""
        with disable_autocast(x):
            x = _convolve_in_float32(self.conv, x)
            # Clamped inside -1 and 1, where atanh is infinite.
            return torch.tanh(x if base is None else x + torch.atanh(base.clamp(-254.5 / 255, 254.5 / 255)))


class GatedEdit(nn.Module):
    """Returns `base * (1 - gate) + change`, clipped to [-1, 1]. A 3x3 convolution of NCHW features gives both.

    Before a tanh, black and white pixels can hardly be changed, and a saturated patch gets no gradient.

    Args:
        in_channels: The channels of the features.
        out_channels: The channels of `base` and of the result.
        padding_mode: That of the convolution.
    """

    def __init__(self, in_channels: int, out_channels: int, padding_mode: str) -> None:
        super().__init__()
        self.conv = build_same_conv(in_channels, out_channels + 1, 3, padding_mode)

    def forward(self, x: Tensor, base: Tensor) -> Tensor:
        with disable_autocast(x):
            change, gate = _convolve_in_float32(self.conv, x).split([base.shape[1], 1], dim=1)
            return _ClipFunction.apply(base * (1 - gate) + change)


class _ClipFunction(torch.autograd.Function):
    """Clips to [-1, 1]. A value outside that range still gets a gradient that points back into it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.clamp(-1, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return torch.where((x.abs() <= 1) | (grad * x > 0), grad, 0)
