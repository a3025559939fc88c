"""Normalization layers."""

from collections.abc import Callable

import mmcv.cnn  # noqa: F401  # Registers torch's norms and activations by name.
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from i2i_zoo.ops.norm import normalize_instances, normalize_tokens
from i2i_zoo.ops.precision import upcast_to_float32
from i2i_zoo.registry import MODELS, Cfg

INSTANCE_NORM: Cfg = dict(type="InstanceNorm")


@MODELS.register_module()
class InstanceNorm(nn.Module):
    """Instance norm without affine parameters. NCHW in, NCHW out.

    Unlike `nn.InstanceNorm2d`, it keeps a channels-last layout, and accepts a 1x1 feature map, which becomes zeros.

    Args:
        num_features: The number of channels.
        eps: Added to the variance.

    Attributes:
        statistics_fn: If set, maps the input to the variance and mean to use, as `ops.norm.compute_instance_statistics`
            does. Tiled translation sets it, so that all tiles share their statistics.
    """

    statistics_fn: Callable[[Tensor], tuple[Tensor, Tensor]] | None = None

    def __init__(self, num_features: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.num_features = num_features
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        if self.statistics_fn is None:
            return normalize_instances(x, self.eps)
        variance, mean = self.statistics_fn(x)
        return (x - mean).mul_(torch.rsqrt(variance + self.eps))


@MODELS.register_module()
class SpatialLayerNorm(InstanceNorm):
    """Normalizes each image over its channels and positions, then scales and shifts each channel. NCHW in, NCHW out.

    It subclasses InstanceNorm for `statistics_fn`, and pools the statistics that this gives for each channel.

    Args:
        num_features: The number of channels.
        eps: Added to the variance.
        munit_variant: Compute and initialize as MUNIT's released code does: add `eps` to the unbiased standard
            deviation instead, and draw the initial scales from U(0, 1).
    """

    def __init__(self, num_features: int, eps: float = 1e-5, munit_variant: bool = False) -> None:
        super().__init__(num_features, eps)
        self.munit_variant = munit_variant
        self.weight = nn.Parameter(torch.rand(num_features) if munit_variant else torch.ones(num_features))
        self.bias = nn.Parameter(torch.zeros(num_features))

    def forward(self, x: Tensor) -> Tensor:
        centered, variance = self._center_input(upcast_to_float32(x))
        if self.munit_variant:
            count = x.shape[1] * x.shape[2] * x.shape[3]
            # The lower bound keeps the gradient of a constant map finite.
            deviation = (variance * count / (count - 1)).clamp(min=1e-30).sqrt() + self.eps
        else:
            deviation = (variance + self.eps).sqrt()
        return torch.addcmul(self.bias[:, None, None], centered, self.weight[:, None, None] / deviation).to(x.dtype)

    def _center_input(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return `x` minus its mean, and its biased variance, (N, 1, 1, 1)."""
        if self.statistics_fn is None:
            centered = x - x.mean((1, 2, 3), keepdim=True)
            return centered, (centered * centered).mean((1, 2, 3), keepdim=True)
        variances, means = self.statistics_fn(x)
        mean = means.mean(1, keepdim=True)
        return x - mean, (variances + (means - mean).square()).mean(1, keepdim=True)


class TokenNorm(nn.LayerNorm):
    """`nn.LayerNorm` over the last axis, for tokens that a matrix product reads next."""

    def forward(self, x: Tensor) -> Tensor:
        return normalize_tokens(x, self.weight, self.bias, self.eps)


def build_norm(cfg: Cfg | None, channels: int) -> nn.Module:
    """Return the norm `cfg` for `channels` channels: ours or mmcv's (`BN`, `GN`, `IN`), or the identity for None."""
    if cfg is None:
        return nn.Identity()
    return MODELS.build(cfg, optional_kwargs=dict(num_features=channels, num_channels=channels, dim=channels))


def uses_batch_statistics(layer: nn.Module) -> bool:
    """Return whether `layer` is a batch norm in training mode."""
    return isinstance(layer, _BatchNorm) and layer.training


def has_batch_statistics(network: nn.Module) -> bool:
    """Return whether `network` has a batch norm in training mode, which makes its images depend on each other."""
    return any(map(uses_batch_statistics, network.modules()))
