"""A structure loss after Splice (Tumanyan et al., 2022, arXiv 2201.00424), on any timm network."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from i2i_zoo.ops.precision import disable_autocast, upcast_to_float32
from i2i_zoo.registry import MODELS, Cfg

DINO: Cfg = dict(type="FrozenBackbone", name="vit_small_patch14_dinov2.lvd142m", layers=[7], zoom=1.3)


@MODELS.register_module()
class StructureLoss(nn.Module):
    """The mean absolute difference between the self-similarities of two images in a frozen timm network.

    A self-similarity is the cosine between the features at two positions. It describes layout, and not appearance.

    Args:
        backbone: The config of a FrozenBackbone. The loss is averaged over its layers.
        weight: Scales the loss.
    """

    default_inputs = ("output", "source")

    def __init__(self, backbone: Cfg = DINO, weight: float = 1.0) -> None:
        super().__init__()
        self.backbone, self.weight = MODELS.build(backbone), weight

    def forward(self, image: Tensor, original: Tensor) -> Tensor:
        """Return the weighted scalar loss of two (N, C, H, W) batches in [-1, 1]."""
        pairs = zip(self.backbone(image), self.backbone(original), strict=True)
        distances = [F.l1_loss(_compute_self_similarity(x), _compute_self_similarity(y)) for x, y in pairs]
        return self.weight * torch.stack(distances).mean()


def _compute_self_similarity(feature_map: Tensor) -> Tensor:
    with disable_autocast(feature_map):
        vectors = F.normalize(upcast_to_float32(feature_map).flatten(2), eps=1e-6)
        return vectors.mT @ vectors
