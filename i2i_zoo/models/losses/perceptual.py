"""The perceptual loss (Johnson et al., 2016, arXiv 1603.08155), on any timm network."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from i2i_zoo.errors import UserError
from i2i_zoo.ops.precision import upcast_to_float32
from i2i_zoo.registry import MODELS, Cfg
from i2i_zoo.structures.pixels import convert_channels


@MODELS.register_module()
class PerceptualLoss(nn.Module):
    """The distance between the feature maps of two images in a frozen timm network, averaged over the layers.

    Args:
        backbone: A FrozenBackbone's config, or a timm name for all the feature levels of that network.
        weight: Scales the loss.
        layer_weights: A factor for each of the backbone's layers. None is 1 for each.
        normalize: Use the squared distance between unit feature vectors, which is at most 4 in any network. False uses
            the mean absolute difference of the raw features, whose scale depends on the network.
    """

    default_inputs = ("output", "source")

    def __init__(
        self,
        backbone: str | Cfg = dict(type="FrozenBackbone", name="resnet18.a1_in1k", layers=[0, 1, 2, 3]),
        weight: float = 1.0,
        layer_weights: Sequence[float] | None = None,
        normalize: bool = True,
    ) -> None:
        super().__init__()
        self.backbone = MODELS.build(
            dict(type="FrozenBackbone", name=backbone) if isinstance(backbone, str) else backbone
        )
        layer_count = len(self.backbone.channels)
        if layer_weights is None:
            layer_weights = [1.0] * layer_count
        if not isinstance(layer_weights, list | tuple) or len(layer_weights) != layer_count:
            raise UserError(
                f"layer_weights must have one number for each of {layer_count} layers, not {layer_weights}."
            )
        self.weight, self.layer_weights, self.normalize = weight, tuple(layer_weights), normalize

    def forward(self, image: Tensor, original: Tensor) -> Tensor:
        """Return the weighted scalar loss of two (N, C, H, W) batches in [-1, 1], each of which is converted to RGB."""
        feature_maps = (self.backbone(convert_channels(images, 3)) for images in (image, original))
        distances = [
            layer_weight * self._compute_distance(upcast_to_float32(x), upcast_to_float32(y))
            for layer_weight, x, y in zip(self.layer_weights, *feature_maps, strict=True)
        ]
        return self.weight * torch.stack(distances).mean()

    def _compute_distance(self, x: Tensor, y: Tensor) -> Tensor:
        if not self.normalize:
            return F.l1_loss(x, y)
        return (F.normalize(x, eps=1e-6) - F.normalize(y, eps=1e-6)).square().sum(1).mean()
