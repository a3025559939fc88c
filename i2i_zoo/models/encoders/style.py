"""Style encoders, which map an example image to the style code that a generator takes as `Condition.style`."""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from i2i_zoo.errors import check_count
from i2i_zoo.models.blocks.conv import LEAKY_RELU, Conv, ConvNormAct, PointwiseConv, build_activation, build_same_conv
from i2i_zoo.models.init import initialize_weights
from i2i_zoo.ops.compile_state import is_exporting
from i2i_zoo.ops.precision import disable_autocast, upcast_to_float32
from i2i_zoo.registry import MODELS, Cfg


class StyleDistribution(NamedTuple):
    """A diagonal Gaussian distribution of style codes.

    Attributes:
        mean: (B, style_dim).
        log_variance: (B, style_dim), or None if the encoder is deterministic.
    """

    mean: Tensor
    log_variance: Tensor | None

    def sample_style(self) -> Tensor:
        """Return (B, style_dim) codes that are differentiable in `mean` and `log_variance`."""
        if self.log_variance is None:
            return self.mean
        return self.mean + torch.randn_like(self.mean) * (self.log_variance / 2).exp()

    def compute_prior_loss(self) -> Tensor:
        """Return the KL divergence from the standard normal prior, or the mean square of deterministic codes."""
        if self.log_variance is None:
            return self.mean.square().mean()
        return (self.mean.square() + self.log_variance.exp() - 1 - self.log_variance).sum(1).mean() / 2


class StyleEncoder(nn.Module):
    """Maps images of any size, (B, in_channels, H, W) in [-1, 1], to style codes, (B, style_dim).

    A subclass assigns `layers`. Their output is averaged over all positions, and a linear layer gives the code.

    Args:
        in_channels: The number of input channels. The method supplies it.
        style_dim: The length of a code. The method supplies it.
        feature_channels: The output channels of `layers`.
        min_side: A smaller image is padded to this height and width, by repeating its last row and column.
        is_variational: Whether a second linear layer gives the code's log variance.
    """

    layers: nn.Module

    def __init__(
        self, in_channels: int, style_dim: int, feature_channels: int, min_side: int, is_variational: bool = False
    ) -> None:
        super().__init__()
        self.in_channels, self.style_dim, self.min_side = in_channels, style_dim, min_side
        self.mean = nn.Linear(feature_channels, style_dim)
        self.log_variance = nn.Linear(feature_channels, style_dim) if is_variational else None

    def forward(self, image: Tensor, return_distribution: bool = False) -> Any:
        """Return the mean code of each image, or with `return_distribution` the batch's StyleDistribution."""
        if is_exporting() or min(image.shape[2:]) < self.min_side:
            padding: list[Any] = [torch.sym_max(self.min_side - side, 0) for side in image.shape[2:]]
            image = F.pad(image, (0, padding[1], 0, padding[0]), mode="replicate")
        features = upcast_to_float32(self.layers(image)).mean((2, 3))
        with disable_autocast(features):
            if not return_distribution:
                return self.mean(features)
            log_variance = None if self.log_variance is None else self.log_variance(features)
            return StyleDistribution(self.mean(features), log_variance)


@MODELS.register_module()
class ConvStyleEncoder(StyleEncoder):
    """The style encoder of MUNIT (Huang et al., 2018): strided convolutions with no norm. 2.8 M parameters.

    Args:
        in_channels: The number of input channels. The method supplies it.
        style_dim: The length of a code. The method supplies it.
        width: The first layer's output channels. Each of the first two downsampling layers doubles them.
        num_downsamples: The number of layers that downsample by 2.
        act_cfg: The activation after each convolution.
        init: The weight initialization: "xavier", "normal", "kaiming", or None for PyTorch's default.
        init_gain: The gain of "xavier", or the standard deviation of "normal".
    """

    def __init__(
        self,
        in_channels: int = 3,
        style_dim: int = 8,
        width: int = 64,
        num_downsamples: int = 4,
        act_cfg: Cfg = dict(type="ReLU"),
        init: str | None = "kaiming",
        init_gain: float = 0.02,
    ) -> None:
        check_count("The style encoder's width", width)
        check_count("The style encoder's num_downsamples", num_downsamples, minimum=2, maximum=8)
        super().__init__(in_channels, style_dim, 4 * width, min_side=2**num_downsamples)
        widths = [width * min(2**depth, 4) for depth in range(num_downsamples + 1)]
        convs = [build_same_conv(in_channels, width, 7, "reflect")]
        convs += [Conv(*pair, 4, stride=2, padding=1, padding_mode="reflect") for pair in pairwise(widths)]
        self.layers = nn.Sequential(*(ConvNormAct(conv, conv.out_channels, None, act_cfg) for conv in convs))
        initialize_weights(self, init, init_gain)


@MODELS.register_module()
class VariationalStyleEncoder(StyleEncoder):
    """The attribute encoder of DRIT++ (Lee et al., 2019): residual blocks, a mean and a variance. 1.3 M parameters.

    Args:
        in_channels: The number of input channels. The method supplies it.
        style_dim: The length of a code. The method supplies it.
        width: The first layer's output channels. Each of the three blocks adds this many.
        act_cfg: The activation before each convolution of a block, and after the last block.
        init: The initialization of the convolutions: "xavier", "normal", "kaiming", or None for PyTorch's default.
        init_gain: The gain of "xavier", or the standard deviation of "normal".
    """

    def __init__(
        self,
        in_channels: int = 3,
        style_dim: int = 8,
        width: int = 64,
        act_cfg: Cfg = LEAKY_RELU,
        init: str | None = "normal",
        init_gain: float = 0.02,
    ) -> None:
        check_count("The style encoder's width", width)
        super().__init__(in_channels, style_dim, 4 * width, min_side=16, is_variational=True)
        self.layers = nn.Sequential(
            Conv(in_channels, width, 4, stride=2, padding=1, padding_mode="reflect"),
            *(_PooledResidualBlock(depth * width, (depth + 1) * width, act_cfg) for depth in (1, 2, 3)),
            build_activation(act_cfg),
        )
        initialize_weights(self.layers, init, init_gain)


class _PooledResidualBlock(nn.Module):
    """A pre-activation residual block that halves the height and width by average pooling."""

    def __init__(self, in_channels: int, out_channels: int, act_cfg: Cfg) -> None:
        super().__init__()
        self.act = build_activation(act_cfg)
        self.first = ConvNormAct(build_same_conv(in_channels, in_channels, 3, "reflect"), in_channels, None, act_cfg)
        self.second = build_same_conv(in_channels, out_channels, 3, "reflect")
        self.shortcut = PointwiseConv(in_channels, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        return F.avg_pool2d(self.second(self.first(self.act(x))), 2) + self.shortcut(F.avg_pool2d(x, 2))
