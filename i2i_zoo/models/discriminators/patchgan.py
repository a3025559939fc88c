"""PatchGAN (Isola et al., 2017), in CUT's antialiased form or CycleGAN's strided one."""

from typing import Any

from torch import Tensor, nn

from i2i_zoo.errors import check_count
from i2i_zoo.models.blocks.conv import LEAKY_RELU, Conv, ConvNormAct
from i2i_zoo.models.blocks.norm import INSTANCE_NORM
from i2i_zoo.models.blocks.resample import BlurDown
from i2i_zoo.models.discriminators.base import Discriminator, DiscriminatorOutput
from i2i_zoo.models.discriminators.classification import ClassificationHeads
from i2i_zoo.models.discriminators.spectral_norm import apply_spectral_norm
from i2i_zoo.models.init import initialize_weights
from i2i_zoo.registry import MODELS, Cfg


@MODELS.register_module()
class PatchGANDiscriminator(Discriminator):
    """Scores overlapping patches with 4x4 convolutions. 2.8 M parameters.

    It returns one logit map. Its features are the outputs of the `num_layers + 1` hidden layers.

    Args:
        in_channels: The number of input channels.
        width: The first layer's output channels. Each later layer doubles them, up to 8 times `width`.
        num_layers: The number of layers that downsample by 2.
        antialias: Downsample with a blur filter, as CUT does, and not with strided convolutions.
        norm_cfg: The normalization after each hidden convolution but the first; None for none.
        act_cfg: The activation after each hidden convolution.
        init: The weight initialization: "xavier", "normal", "kaiming", or None for PyTorch's default.
        init_gain: The gain of "xavier", or the standard deviation of "normal".
        spectral_norm: Apply spectral normalization to every layer.
        num_classes: If above 0, also compute that many class logits from the last feature map.
    """

    def __init__(
        self,
        in_channels: int = 3,
        width: int = 64,
        num_layers: int = 3,
        antialias: bool = True,
        norm_cfg: Cfg | None = INSTANCE_NORM,
        act_cfg: Cfg = LEAKY_RELU,
        init: str | None = "xavier",
        init_gain: float = 0.02,
        spectral_norm: bool = False,
        num_classes: int = 0,
    ) -> None:
        super().__init__()
        check_count("The discriminator's width", width)
        check_count("The discriminator's num_layers", num_layers)
        self.in_channels = in_channels
        self.min_size = 3 * 2**num_layers
        self.layers = nn.ModuleList()
        for depth in range(num_layers + 1):
            channels, downsamples = width * min(2**depth, 8), depth < num_layers
            conv = Conv(in_channels, channels, 4, stride=2 if downsamples and not antialias else 1, padding=1)
            blur = BlurDown(channels) if downsamples and antialias else None
            self.layers.append(ConvNormAct(conv, channels, norm_cfg if depth else None, act_cfg, blur))
            in_channels = channels
        self.logits = Conv(in_channels, 1, 4, padding=1)
        self.class_heads = ClassificationHeads([in_channels], num_classes)
        initialize_weights(self, init, init_gain)
        if spectral_norm:
            apply_spectral_norm(self)

    def forward_outputs(self, image: Tensor) -> DiscriminatorOutput:
        x, features = image, []
        for layer in self.layers:
            x = layer(x)
            features.append(x)
        return DiscriminatorOutput([self.logits(x)], self.class_heads([x]), features=features)


@MODELS.register_module()
class CycleGANDiscriminator(PatchGANDiscriminator):
    """CycleGAN's form of PatchGAN, with strided convolutions. 2.8 M parameters.

    Args:
        antialias: Downsample with a blur filter, and not with strided convolutions.
        init: The weight initialization: "xavier", "normal", "kaiming", or None for PyTorch's default.
        **kwargs: The other parameters of PatchGANDiscriminator.
    """

    def __init__(self, antialias: bool = False, init: str | None = "normal", **kwargs: Any) -> None:
        super().__init__(antialias=antialias, init=init, **kwargs)
