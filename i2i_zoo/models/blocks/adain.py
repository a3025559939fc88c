"""Adaptive instance norm (Huang and Belongie, 2017), and the MLP that maps noise to its styles."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from i2i_zoo.models.blocks.conv import build_activation, build_same_conv
from i2i_zoo.models.blocks.fused import fuse_with, run_adain_conv
from i2i_zoo.models.blocks.norm import INSTANCE_NORM, build_norm
from i2i_zoo.models.init import initialize_weights
from i2i_zoo.ops.compile_state import upcast_if_compiling
from i2i_zoo.registry import MODELS, Cfg


@MODELS.register_module()
class AdaIN(nn.Module):
    """Normalizes NCHW, then applies each image's style, (N, 2 * dim): `dim` shifts followed by `dim` scales.

    Args:
        dim: The number of channels.
        norm_cfg: The norm, which should have no affine parameters; None for the identity.
    """

    def __init__(self, dim: int, norm_cfg: Cfg | None = INSTANCE_NORM) -> None:
        super().__init__()
        self.dim = dim
        self.norm = build_norm(norm_cfg, dim)

    def forward(self, x: Tensor, style: Tensor) -> Tensor:
        shift, scale = style.to(x.dtype)[:, :, None, None].chunk(2, dim=1)
        return (self.norm(x) * scale).add_(shift)


class AdaINConv(nn.Module):
    """A convolution, AdaIN and an activation, then the sum with `residual` if one is passed. NCHW in, NCHW out.

    Args:
        conv: The convolution.
        channels: Its output channels. The style has twice as many entries.
        norm_cfg, act_cfg: AdaIN's norm and the activation; None for the identity.
    """

    def __init__(self, conv: nn.Module, channels: int, norm_cfg: Cfg | None, act_cfg: Cfg | None) -> None:
        super().__init__()
        self.conv = conv
        self.adain = AdaIN(channels, norm_cfg)
        self.act = build_activation(act_cfg)

    @fuse_with(run_adain_conv)
    def forward(self, x: Tensor, style: Tensor, residual: Tensor | None = None) -> Tensor:
        x = self.conv(x)
        x = self.act(self.adain(upcast_if_compiling(x), style)).to(x.dtype)
        return x if residual is None else residual + x


class AdaINResidualBlock(nn.Module):
    """Two 3x3 convolutions, each with its own style, and a skip connection. NCHW in, NCHW out.

    Args:
        dim: The number of channels.
        act_cfg: The activation between the convolutions.
        padding_mode: "reflect", "replicate", "circular" or "zeros".
    """

    def __init__(self, dim: int, act_cfg: Cfg, padding_mode: str = "zeros") -> None:
        super().__init__()
        self.first = AdaINConv(build_same_conv(dim, dim, 3, padding_mode), dim, INSTANCE_NORM, act_cfg)
        self.second = AdaINConv(build_same_conv(dim, dim, 3, padding_mode), dim, INSTANCE_NORM, None)

    def forward(self, x: Tensor, first_style: Tensor, second_style: Tensor) -> Tensor:
        return self.second(self.first(x, first_style), second_style, residual=x)


def get_adain_widths(network: nn.Module) -> list[int]:
    """Return the channels of each AdaIN layer in `network`, in order."""
    return [layer.dim for layer in network.modules() if isinstance(layer, AdaIN)]


class NoiseMapping(nn.Module):
    """An MLP from (N, noise_dim) noise to an (N, 2 * width) style for each AdaIN layer.

    Args:
        noise_dim: The length of a noise vector.
        widths: The channels of each AdaIN layer.
        hidden: The width of the two hidden layers.
        gain: Start with scales of 1 and shifts of 0, plus this much of the MLP's output. None starts with the output
            alone, as Council-GAN does, so that half of the scales are negative.
    """

    def __init__(self, noise_dim: int, widths: Sequence[int], hidden: int, gain: float | None) -> None:
        super().__init__()
        self.sizes, self.gain = [2 * width for width in widths], gain
        self.hidden = nn.Sequential(nn.Linear(noise_dim, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU())
        self.styles = nn.Linear(hidden, sum(self.sizes))

    @torch.no_grad()
    def init_weights(self) -> None:
        # Independent of the generator's `init`: three layers of small weights would give the noise no effect.
        initialize_weights(self, "kaiming", 0)
        if self.gain is not None:
            self.styles.weight.mul_(self.gain)
            for style in self.styles.bias.split(self.sizes):
                style.chunk(2)[1].fill_(1)

    def forward(self, noise: Tensor) -> list[Tensor]:
        # Copies, since a compiled stage would be compiled again for each offset into a shared tensor.
        return [style.clone() for style in self.styles(self.hidden(noise)).split(self.sizes, dim=1)]
