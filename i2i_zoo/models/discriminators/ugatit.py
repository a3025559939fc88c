"""The discriminator of U-GAT-IT (Kim et al., 2020, arXiv 1907.10830), as its released PyTorch code builds it."""

from torch import Tensor, nn

from i2i_zoo.errors import check_count
from i2i_zoo.models.blocks.cam import CAMAttention
from i2i_zoo.models.blocks.conv import LEAKY_RELU, Conv, ConvNormAct
from i2i_zoo.models.discriminators.base import Discriminator, DiscriminatorOutput
from i2i_zoo.models.discriminators.spectral_norm import apply_spectral_norm
from i2i_zoo.registry import MODELS, Cfg
from i2i_zoo.utils.limits import MAX_NETWORK_WIDTH

_MAX_CHANNELS = 8 * MAX_NETWORK_WIDTH


@MODELS.register_module()
class UGATITDiscriminator(Discriminator):
    """Scores patches with reflection-padded 4x4 convolutions and CAM attention. 3.3 M parameters, or 53.1 M if global.

    It returns one logit map, and (B, 2) CAM logits. Its features are the outputs of the `num_layers + 1` hidden layers.

    Args:
        in_channels: The number of input channels.
        width: The first layer's output channels. Each later layer doubles them.
        num_layers: The number of layers that downsample by 2: 3 in the local discriminator, 5 in the global one.
        act_cfg: The activation after each hidden convolution.
        spectral_norm: Apply spectral normalization to every layer except the attention's 1x1 convolution.
    """

    def __init__(
        self,
        in_channels: int = 3,
        width: int = 64,
        num_layers: int = 3,
        act_cfg: Cfg = LEAKY_RELU,
        spectral_norm: bool = True,
    ) -> None:
        super().__init__()
        check_count("The discriminator's width", width)
        check_count("The discriminator's num_layers", num_layers)
        check_count("The discriminator's width * 2**num_layers", width * 2**num_layers, maximum=_MAX_CHANNELS)
        self.in_channels = in_channels
        self.min_size = 3 * 2**num_layers
        self.layers = nn.ModuleList()
        for depth in range(num_layers + 1):
            channels, stride = width * 2**depth, 2 if depth < num_layers else 1
            conv = Conv(in_channels, channels, 4, stride, padding=1, padding_mode="reflect")
            self.layers.append(ConvNormAct(conv, channels, None, act_cfg))
            in_channels = channels
        self.cam = CAMAttention(in_channels, act_cfg, spectral_norm)
        self.logits = Conv(in_channels, 1, 4, padding=1, padding_mode="reflect")
        self.logits.bias = None
        if spectral_norm:
            apply_spectral_norm(nn.ModuleList([self.layers, self.logits]), rescale=False)

    def forward_outputs(self, image: Tensor) -> DiscriminatorOutput:
        x, features = image, []
        for layer in self.layers:
            x = layer(x)
            features.append(x)
        return DiscriminatorOutput([self.logits(self.cam(x))], cam_logits=[self.cam.classifier(x)], features=features)
