"""Convolutions, and the norm and activation that follow them. All take and return NCHW tensors.

A convolution with `can_omit_bias` takes `add_bias=False` from a caller that applies the bias itself.
"""

from typing import Any

from torch import Tensor, nn

from i2i_zoo.errors import check_choice
from i2i_zoo.models.blocks.fused import fuse_with, run_conv_norm_act, run_tapped_conv_norm_act
from i2i_zoo.models.blocks.norm import build_norm
from i2i_zoo.ops.compile_state import upcast_if_compiling
from i2i_zoo.ops.conv import convolve, convolve_depthwise, convolve_pointwise
from i2i_zoo.ops.resample import pad_feature_map
from i2i_zoo.registry import MODELS, Cfg

PADDING_MODES = ("reflect", "replicate", "circular", "zeros")
LEAKY_RELU: Cfg = dict(type="LeakyReLU", negative_slope=0.2)


class Conv(nn.Conv2d):
    """`nn.Conv2d` with a bias and a square kernel.

    Args:
        in_channels, out_channels, stride, padding: As for `nn.Conv2d`.
        size: The side of the kernel.
        padding_mode: One of `PADDING_MODES`.
    """

    can_omit_bias = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        size: int,
        stride: int = 1,
        padding: int = 0,
        padding_mode: Any = "zeros",
    ) -> None:
        check_choice("padding_mode", padding_mode, PADDING_MODES)
        super().__init__(in_channels, out_channels, size, stride, padding, padding_mode=padding_mode)

    def forward(self, x: Tensor, add_bias: bool = True) -> Tensor:
        padding = int(self.padding[0])
        if self.padding_mode != "zeros":
            x, padding = pad_feature_map(x, padding, self.padding_mode), 0
        return convolve(x, self.weight, self.bias if add_bias else None, self.stride[0], padding)


def build_same_conv(in_channels: int, out_channels: int, kernel_size: int, padding_mode: str = "zeros") -> Conv:
    """Return a `Conv` that keeps the height and width, for an odd `kernel_size`."""
    return Conv(in_channels, out_channels, kernel_size, padding=kernel_size // 2, padding_mode=padding_mode)


def build_activation(cfg: Cfg | None) -> nn.Module:
    """Return the activation `cfg`, or the identity for None. It is never in place."""
    activation = nn.Identity() if cfg is None else MODELS.build(cfg)
    if hasattr(activation, "inplace"):
        # A norm's backward pass, and any tap, need the activation's input unchanged.
        activation.inplace = False  # type: ignore[assignment]
    return activation


class ConvNormAct(nn.Module):
    """A convolution, a norm and an activation, then the sum with `residual` if one is passed, then resampling.

    Args:
        conv: The convolution.
        channels: Its output channels.
        norm_cfg, act_cfg: The norm and the activation; None for the identity.
        resample: The last layer; None for the identity.
    """

    def __init__(
        self,
        conv: nn.Module,
        channels: int,
        norm_cfg: Cfg | None,
        act_cfg: Cfg | None,
        resample: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.conv = conv
        self.norm = build_norm(norm_cfg, channels)
        self.act = build_activation(act_cfg)
        self.resample = resample or nn.Identity()

    @fuse_with(run_conv_norm_act)
    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = self._apply_norm_act(self.conv(x))
        return self.resample(x if residual is None else residual + x)

    def _apply_norm_act(self, x: Tensor) -> Tensor:
        return self.act(self.norm(upcast_if_compiling(x))).to(x.dtype)


class TappedConvNormAct(ConvNormAct):
    """A `ConvNormAct` that also returns the convolution's output, from which CUT takes its features."""

    @fuse_with(run_tapped_conv_norm_act)
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        tap = self.conv(x)
        return self.resample(self._apply_norm_act(tap)), tap


class PointwiseConv(nn.Conv2d):
    """A 1x1 convolution.

    Args:
        in_channels, out_channels, bias: As for `nn.Conv2d`.
    """

    can_omit_bias = True

    def __init__(self, in_channels: int, out_channels: int, bias: bool = True) -> None:
        super().__init__(in_channels, out_channels, 1, bias=bias)

    def forward(self, x: Tensor, add_bias: bool = True) -> Tensor:
        return convolve_pointwise(x, self.weight, self.bias if add_bias else None)


@MODELS.register_module()
class DepthwiseConv(nn.Conv2d):
    """Filters each channel separately: the local branch of ITTR's block. NCHW in, NCHW out.

    Args:
        dim: The number of channels.
        kernel_size: The side of each filter. The input is zero-padded by half of it.
        bias: Whether to add a learned bias.
    """

    can_omit_bias = True

    def __init__(self, dim: int, kernel_size: int = 3, bias: bool = True) -> None:
        super().__init__(dim, dim, kernel_size, padding=kernel_size // 2, groups=dim, bias=bias)

    def forward(self, x: Tensor, add_bias: bool = True) -> Tensor:
        return convolve_depthwise(x, self.weight, self.bias if add_bias else None)
