"""The content discriminator of DRIT++ (Lee et al., 2019, arXiv 1905.01270)."""

import torch.nn.functional as F
from torch import Tensor, nn

from i2i_zoo.errors import check_count
from i2i_zoo.models.blocks.conv import Conv, ConvNormAct, PointwiseConv
from i2i_zoo.models.discriminators.spectral_norm import apply_spectral_norm
from i2i_zoo.models.init import initialize_weights
from i2i_zoo.registry import MODELS, Cfg


@MODELS.register_module()
class ContentDiscriminator(nn.Module):
    """Classifies the domain of a content map, (B, in_channels, h, w). 10.7 M parameters for 256 channels.

    Like an image discriminator, it returns a list of logit maps. The released kernels need a map of at least 53x53.
    Here a map that is too small for a layer is padded with zeros first, so any size works.

    Args:
        in_channels: The content's channels, which each hidden layer keeps. The method supplies it.
        num_layers: The number of 7x7 convolutions with stride 2. A 4x4 and a 1x1 convolution follow them.
        act_cfg: The activation after each hidden convolution.
        init: The weight initialization: "xavier", "normal", "kaiming", or None for PyTorch's default.
        init_gain: The gain of "xavier", or the standard deviation of "normal".
        spectral_norm: Apply spectral normalization to every layer.
    """

    def __init__(
        self,
        in_channels: int = 256,
        num_layers: int = 3,
        act_cfg: Cfg = dict(type="LeakyReLU", negative_slope=0.01),
        init: str | None = "normal",
        init_gain: float = 0.02,
        spectral_norm: bool = False,
    ) -> None:
        super().__init__()
        check_count("ContentDiscriminator's num_layers", num_layers)
        self.in_channels = dim = in_channels
        convs = [
            *(Conv(dim, dim, 7, 2, padding=1, padding_mode="reflect") for _ in range(num_layers)),
            Conv(dim, dim, 4),
        ]
        self.min_sides = [conv.kernel_size[0] - 2 * int(conv.padding[0]) for conv in convs]
        self.layers = nn.ModuleList(ConvNormAct(conv, dim, None, act_cfg) for conv in convs)
        self.logit_head = PointwiseConv(dim, 1)
        initialize_weights(self, init, init_gain)
        if spectral_norm:
            apply_spectral_norm(self)

    def forward(self, x: Tensor) -> list[Tensor]:
        for layer, min_side in zip(self.layers, self.min_sides, strict=True):
            bottom, right = (max(min_side - side, 0) for side in x.shape[2:])
            x = layer(F.pad(x, (0, right, 0, bottom)) if bottom or right else x)
        return [self.logit_head(x)]
