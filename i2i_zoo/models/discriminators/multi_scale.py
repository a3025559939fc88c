"""The multi-scale discriminator of MUNIT, DRIT++ and Council-GAN, and the latter's council discriminator."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from i2i_zoo.errors import check_count
from i2i_zoo.models.blocks.conv import LEAKY_RELU, Conv, ConvNormAct, PointwiseConv, build_same_conv
from i2i_zoo.models.discriminators.base import Discriminator, DiscriminatorOutput
from i2i_zoo.models.discriminators.classification import ClassificationHeads
from i2i_zoo.models.discriminators.spectral_norm import apply_spectral_norm
from i2i_zoo.models.init import initialize_weights
from i2i_zoo.registry import MODELS, Cfg


@MODELS.register_module()
class MultiScaleDiscriminator(Discriminator):
    """A stack of strided 4x4 convolutions for each level of an image pyramid. 5.5 M parameters.

    It returns one logit map for each scale. Its features are the outputs of all hidden layers, scale by scale.

    Args:
        in_channels: The number of input channels.
        width: The first layer's output channels. Each later layer doubles them.
        num_layers: The number of hidden layers for each scale.
        num_scales: The number of pyramid levels. Each downsamples the previous one by 2.
        norm_cfg: The normalization after each hidden convolution but the first; None for none.
        act_cfg: The activation after each hidden convolution.
        init: The weight initialization: "xavier", "normal", "kaiming", or None for PyTorch's default.
        init_gain: The gain of "xavier", or the standard deviation of "normal".
        spectral_norm: Apply spectral normalization to every layer.
        num_classes: If above 0, also compute that many class logits for each scale.
        padding_mode: The padding of the hidden convolutions: "reflect", "replicate", "circular" or "zeros".
        attention: A block, such as SAGANAttention, before the last layer of each scale, or None. It is given `dim`.
    """

    scales: Any

    def __init__(
        self,
        in_channels: int = 3,
        width: int = 64,
        num_layers: int = 4,
        num_scales: int = 2,
        norm_cfg: Cfg | None = None,
        act_cfg: Cfg = LEAKY_RELU,
        init: str | None = "normal",
        init_gain: float = 0.02,
        spectral_norm: bool = False,
        num_classes: int = 0,
        padding_mode: str = "zeros",
        attention: Cfg | None = None,
    ) -> None:
        super().__init__()
        for name, count in dict(width=width, num_layers=num_layers, num_scales=num_scales).items():
            check_count(f"The discriminator's {name}", count)
        self.in_channels = in_channels
        last_width = width * 2 ** (num_layers - 1)
        self.scales = nn.ModuleList()
        for _ in range(num_scales):
            first_conv = self.build_first_conv(in_channels, width, padding_mode)
            layers: list[nn.Module] = [ConvNormAct(first_conv, width, None, act_cfg)]
            for dim in (width * 2**depth for depth in range(1, num_layers)):
                conv = Conv(dim // 2, dim, 4, stride=2, padding=1, padding_mode=padding_mode)
                layers.append(ConvNormAct(conv, dim, norm_cfg, act_cfg))
            if attention is not None:
                layers.append(MODELS.build(attention, default_args=dict(dim=last_width)))
            self.scales.append(nn.Sequential(*layers, self.build_logit_head(last_width)))
        self.class_heads = ClassificationHeads([last_width] * num_scales, num_classes)
        self.min_size = first_conv.stride[0] * 2 ** (num_layers + num_scales - 2)
        initialize_weights(self, init, init_gain)
        if spectral_norm:
            apply_spectral_norm(self)

    def build_first_conv(self, in_channels: int, width: int, padding_mode: str) -> Conv:
        """Return the first convolution of a scale, from `in_channels` to `width` channels."""
        return Conv(in_channels, width, 4, stride=2, padding=1, padding_mode=padding_mode)

    def build_logit_head(self, dim: int) -> nn.Module:
        """Return the last layer of a scale, from (B, dim, h, w) to (B, 1, h, w)."""
        return PointwiseConv(dim, 1)

    def forward_outputs(self, image: Tensor) -> DiscriminatorOutput:
        logits, features, last_features = [], [], []
        for index, (*layers, logit_head) in enumerate(self.scales):
            if index:
                image = F.avg_pool2d(image, 3, stride=2, padding=1, count_include_pad=False)
            x = image
            for layer in layers:
                x = layer(x)
                features.append(x)
            last_features.append(x)
            logits.append(logit_head(x))
        return DiscriminatorOutput(logits, self.class_heads(last_features), features=features)


@MODELS.register_module()
class CouncilDiscriminator(MultiScaleDiscriminator):
    """Distinguishes one council member's outputs from the other members'. 6.0 M parameters.

    Args:
        in_channels: The channels of an output concatenated with its source image.
        **kwargs: The other parameters of MultiScaleDiscriminator.
    """

    def __init__(self, in_channels: int = 6, **kwargs: Any) -> None:
        super().__init__(in_channels, **kwargs)

    def build_first_conv(self, in_channels: int, width: int, padding_mode: str) -> Conv:
        return build_same_conv(in_channels, width, 3, padding_mode)

    def build_logit_head(self, dim: int) -> nn.Module:
        return nn.Sequential(PointwiseConv(dim, dim), PointwiseConv(dim, 1))
