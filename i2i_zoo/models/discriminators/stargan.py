"""The discriminator of StarGAN (Choi et al., 2018, arXiv 1711.09020)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from i2i_zoo.errors import check_count
from i2i_zoo.models.blocks.conv import Conv
from i2i_zoo.models.discriminators.base import Discriminator, DiscriminatorOutput
from i2i_zoo.models.discriminators.spectral_norm import apply_spectral_norm
from i2i_zoo.ops.dispatch import is_tuned
from i2i_zoo.registry import MODELS

# Up to this many pixels in a feature map, a convolution of it on a CPU is limited by the memory traffic of its weights.
_MAX_PIXELS_FOR_MATRIX_PRODUCT = 64


class _DownsamplingLayer(nn.Module):
    """A 4x4 convolution with stride 2 and a leaky ReLU, in forms that make a gradient penalty cheaper."""

    def __init__(self, in_channels: int, out_channels: int, negative_slope: float) -> None:
        super().__init__()
        self.conv, self.negative_slope = Conv(in_channels, out_channels, 4, stride=2, padding=1), negative_slope

    def forward(self, x: Tensor) -> Tensor:
        is_small = x.is_cpu and x.shape[2] * x.shape[3] <= _MAX_PIXELS_FOR_MATRIX_PRODUCT
        x = self._multiply_patches(x) if is_small else self.conv(x)
        if is_tuned():
            return F.leaky_relu(x, self.negative_slope)
        # A penalty turns tuned forms off. The second derivative of `F.leaky_relu` is a tensor of zeros, which would
        # propagate through all earlier layers.
        return torch.where(x > 0, x, self.negative_slope * x)

    def _multiply_patches(self, x: Tensor) -> Tensor:
        """Return `conv(x)`. A convolution's double backward gives a transposed gradient, which is slow to add."""
        patches = F.pad(x, (1, 1, 1, 1)).unfold(2, 4, 2).unfold(3, 4, 2).permute(0, 2, 3, 4, 5, 1).flatten(3)
        return F.linear(patches, self.conv.weight.permute(0, 2, 3, 1).flatten(1), self.conv.bias).permute(0, 3, 1, 2)


@MODELS.register_module()
class StarGANDiscriminator(Discriminator):
    """Strided 4x4 convolutions without norms, with a patch head and a domain classifier. 44.7 M parameters.

    It returns one logit map. Its features are the outputs of the `num_layers` hidden layers.

    Args:
        in_channels: The number of input channels.
        width: The first layer's output channels. Each later layer doubles them.
        num_layers: The number of layers, each of which downsamples by 2.
        negative_slope: That of the leaky ReLU after each of them.
        spectral_norm: Apply spectral normalization to every layer.
        num_classes: If above 0, also compute that many class logits. StarGAN supplies the number of domains.
        class_kernel_size: The side of the feature map that the classifier reads. The paper's is the image size over
            `2**num_layers`. A map of another size is average-pooled to it.
    """

    def __init__(
        self,
        in_channels: int = 3,
        width: int = 64,
        num_layers: int = 6,
        negative_slope: float = 0.01,
        spectral_norm: bool = False,
        num_classes: int = 0,
        class_kernel_size: int = 2,
    ) -> None:
        super().__init__()
        check_count("The discriminator's width", width)
        check_count("The discriminator's num_layers", num_layers)
        check_count("The discriminator's last width, width * 2**(num_layers - 1),", width << num_layers - 1, 1, 8192)
        check_count("The discriminator's num_classes", num_classes, minimum=0)
        check_count("The discriminator's class_kernel_size", class_kernel_size, maximum=64)
        self.in_channels, self.min_size = in_channels, 2**num_layers
        self.layers = nn.ModuleList()
        for channels in (width * 2**depth for depth in range(num_layers)):
            self.layers.append(_DownsamplingLayer(in_channels, channels, negative_slope))
            in_channels = channels
        self.logits = nn.Conv2d(in_channels, 1, 3, padding=1, bias=False)
        self.classifier = nn.Conv2d(in_channels, num_classes, class_kernel_size, bias=False) if num_classes else None
        if spectral_norm:
            apply_spectral_norm(self)

    def forward_outputs(self, image: Tensor) -> DiscriminatorOutput:
        x, features = image, []
        for layer in self.layers:
            x = layer(x)
            features.append(x)
        if self.classifier is None:
            return DiscriminatorOutput([self.logits(x)], features=features)
        height, width = self.classifier.kernel_size
        pooled = x if x.shape[2:] == (height, width) else F.adaptive_avg_pool2d(x, (height, width))
        return DiscriminatorOutput([self.logits(x)], [self.classifier(pooled).flatten(1)], features=features)
