"""The two ways in which DRIT++ (Lee et al., 2019) conditions a decoder on a code. Feature maps are NCHW."""

from torch import Tensor, nn

from i2i_zoo.models.blocks.conv import ConvNormAct, PointwiseConv, build_activation, build_same_conv
from i2i_zoo.models.blocks.norm import INSTANCE_NORM
from i2i_zoo.registry import Cfg
from i2i_zoo.structures.condition import append_constant_channels


class CodeConcatenation(nn.Module):
    """Appends each entry of an (N, K) code to a feature map as a constant channel."""

    def forward(self, x: Tensor, code: Tensor) -> Tensor:
        return append_constant_channels(x, code.to(x.dtype))


class CodeRepetition(nn.Module):
    """The mapping that gives the same (N, K) code to each of `count` stages."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def forward(self, code: Tensor) -> list[Tensor]:
        return [code] * self.count


class FeatureWiseBlock(nn.Module):
    """A residual block in which an MLP combines each position with an (N, dim) code, after each of two convolutions.

    Args:
        dim: The number of channels, and the length of the code.
        padding_mode: The padding of the 3x3 convolutions.
        act_cfg: The activation after each layer of the MLPs.
    """

    def __init__(self, dim: int, padding_mode: str, act_cfg: Cfg) -> None:
        super().__init__()
        self.first, self.second = (_FeatureWiseConv(dim, padding_mode, act_cfg) for _ in range(2))

    def forward(self, x: Tensor, code: Tensor) -> Tensor:
        return x + self.second(self.first(x, code), code)


class _FeatureWiseConv(nn.Module):
    def __init__(self, dim: int, padding_mode: str, act_cfg: Cfg) -> None:
        super().__init__()
        self.spatial = ConvNormAct(build_same_conv(dim, dim, 3, padding_mode), dim, INSTANCE_NORM, None)
        # These two are the halves of one layer over the concatenated features and code. The code's runs once per image.
        self.from_features, self.from_code = PointwiseConv(dim, 2 * dim), nn.Linear(dim, 2 * dim, bias=False)
        self.act = build_activation(act_cfg)
        self.output = ConvNormAct(PointwiseConv(2 * dim, dim), dim, None, act_cfg)

    def forward(self, x: Tensor, code: Tensor) -> Tensor:
        return self.output(self.act(self.from_features(self.spatial(x)) + self.from_code(code)[:, :, None, None]))
