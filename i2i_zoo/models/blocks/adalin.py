"""Adaptive layer-instance normalization, from U-GAT-IT (Kim et al., 2020, arXiv 1907.10830)."""

from typing import Any

import torch
from torch import Tensor, nn

from i2i_zoo.errors import UserError
from i2i_zoo.models.blocks.conv import build_activation, build_same_conv
from i2i_zoo.models.blocks.norm import InstanceNorm
from i2i_zoo.ops.precision import upcast_to_float32
from i2i_zoo.registry import MODELS, Cfg


def _compute_bessel_factor(count: int) -> Any:
    """Return the factor that makes the variance of `count` values unbiased. In an export, `count` is symbolic."""
    return count / torch.sym_max(count - 1, 1)


class _InterpolatedNorm(InstanceNorm):
    """`rho * instance_norm(x) + (1 - rho) * layer_norm(x)`, with a learned `rho` in [0, 1] for each channel.

    The layer norm is over channels and space. Both variances are unbiased, as in the released PyTorch code.
    """

    def __init__(self, num_features: int, rho: float, eps: float) -> None:
        super().__init__(num_features, eps)
        if not 0 <= rho <= 1:
            raise UserError(f"{type(self).__name__}'s rho must be from 0 to 1, not {rho}.")
        self.rho = nn.Parameter(torch.full((num_features,), float(rho)))

    def apply_norm(self, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        """Return NCHW `x` normalized, multiplied by `scale` and added to `shift`, which are (C,) or (N, C)."""
        x_float = upcast_to_float32(x)
        if self.statistics_fn is None:
            mean = x_float.mean((2, 3), keepdim=True)
            centered = x_float - mean
            variance = (centered * centered).mean((2, 3), keepdim=True)
            pixel_count = x.shape[2] * x.shape[3]
            instance_correction, layer_correction = map(_compute_bessel_factor, (pixel_count, x.shape[1] * pixel_count))
        else:
            # Tiles share their statistics, so the correction must not depend on a tile's size.
            variance, mean = self.statistics_fn(x)
            centered, instance_correction, layer_correction = x_float - mean, 1, 1
        # The layer's statistics follow from those of the channels, so both norms reduce to one affine map of `x`.
        mean_offset = mean - mean.mean(1, keepdim=True)
        layer_variance = (variance + mean_offset.square()).mean(1, keepdim=True)
        # A straight-through clamp, for methods that do not call `clamp_rho`.
        rho = (self.rho + (self.rho.clamp(0, 1) - self.rho).detach())[:, None, None]
        instance_gain = rho * torch.rsqrt(variance * instance_correction + self.eps)
        layer_gain = (1 - rho) * torch.rsqrt(layer_variance * layer_correction + self.eps)
        scale, shift = scale[..., None, None], shift[..., None, None]
        y = centered * (scale * (instance_gain + layer_gain)) + (shift + scale * layer_gain * mean_offset)
        return y.to(x.dtype)


@MODELS.register_module()
class LayerInstanceNorm(_InterpolatedNorm):
    """A learned interpolation of instance norm and layer norm, with affine parameters. It can be any `norm_cfg`.

    Args:
        num_features: The number of channels.
        rho: The initial weight of the instance norm, from 0 to 1.
        eps: Added to the variances.
    """

    def __init__(self, num_features: int, rho: float = 0.0, eps: float = 1e-5) -> None:
        super().__init__(num_features, rho, eps)
        self.weight = nn.Parameter(torch.ones(num_features))
        self.bias = nn.Parameter(torch.zeros(num_features))

    def forward(self, x: Tensor) -> Tensor:
        return self.apply_norm(x, self.weight, self.bias)


@MODELS.register_module()
class AdaLIN(_InterpolatedNorm):
    """A learned interpolation of instance norm and layer norm, followed by each image's style, as in AdaIN.

    It takes NCHW and a style (N, 2 * dim): `dim` shifts followed by `dim` scales.

    Args:
        dim: The number of channels.
        rho: The initial weight of the instance norm, from 0 to 1.
        eps: Added to the variances.
    """

    def __init__(self, dim: int, rho: float = 0.9, eps: float = 1e-5) -> None:
        super().__init__(dim, rho, eps)

    def forward(self, x: Tensor, style: Tensor) -> Tensor:  # type: ignore[override]
        shift, scale = style.chunk(2, dim=1)
        return self.apply_norm(x, scale, shift)


class AdaLINResidualBlock(nn.Module):
    """Two reflection-padded 3x3 convolutions with AdaLIN, which share a style, and a skip connection. NCHW in and out.

    Args:
        dim: The number of channels.
        act_cfg: The activation between the convolutions.
    """

    def __init__(self, dim: int, act_cfg: Cfg) -> None:
        super().__init__()
        self.first_conv, self.first_norm = build_same_conv(dim, dim, 3, "reflect"), AdaLIN(dim)
        self.act = build_activation(act_cfg)
        self.second_conv, self.second_norm = build_same_conv(dim, dim, 3, "reflect"), AdaLIN(dim)

    def forward(self, x: Tensor, style: Tensor) -> Tensor:
        hidden = self.act(self.first_norm(self.first_conv(x), style))
        return x + self.second_norm(self.second_conv(hidden), style)


@torch.no_grad()
def clamp_rho(network: nn.Module) -> None:
    """Clamp `rho` of each AdaLIN and LayerInstanceNorm in `network` to [0, 1], in place. Call it after an update."""
    for layer in network.modules():
        if isinstance(layer, _InterpolatedNorm):
            layer.rho.clamp_(0, 1)
