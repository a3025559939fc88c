"""The two losses of LSeSim (Zheng et al., 2021, arXiv 2104.00854), on self-similarity maps."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from i2i_zoo.errors import UserError, check_positive
from i2i_zoo.models.losses.patch_nce import compute_diagonal_cross_entropy
from i2i_zoo.ops.precision import disable_autocast
from i2i_zoo.registry import MODELS, Cfg
from i2i_zoo.structures.pixels import convert_channels

# relu3_1, relu4_1 and relu4_3.
VGG16: Cfg = dict(type="FrozenBackbone", name="vgg16.tv_in1k", layers=["features.11", "features.18", "features.22"])


class SpatialCorrelationTerm(nn.Module):
    """Applies the spatial-correlation loss to two images, as a loss term. The defaults are FSeSim's.

    Args:
        loss: The config of the loss on the self-similarity maps.
        backbone: The frozen network whose feature maps are compared.
        head: Computes the self-similarity maps. It cannot have trainable parameters, so `learned` defaults to False.
    """

    def __init__(
        self, loss: Cfg, backbone: Cfg = VGG16, head: Cfg = dict(type="SpatialCorrelationHead", window=64)
    ) -> None:
        super().__init__()
        self.backbone = MODELS.build(backbone)
        self.head = MODELS.build(
            head, default_args=dict(in_channels=self.backbone.channels), optional_kwargs=dict(learned=False)
        )
        if any(parameter.requires_grad for parameter in self.head.parameters()):
            raise UserError(
                "A trainable head would minimize this loss by ignoring the images. "
                "Set head.learned=False, or train with the method LSeSim."
            )
        self.loss = MODELS.build(loss)

    def forward(self, image: Tensor, original: Tensor) -> Tensor:
        """Return the scalar loss between `image` and `original`, both (N, C, H, W) in [-1, 1]."""
        image_maps, original_maps = (self.backbone(convert_channels(images, 3)) for images in (image, original))
        positions = self.head.sample(original_maps)
        return self.loss(self.head(image_maps, positions), self.head(original_maps, positions))


@MODELS.register_module()
class SpatialCorrelationLoss(nn.Module):
    """The cosine distance between the self-similarity maps of an output and of its input.

    Only the quarter of the keys that are most similar to the query in the output count. As a loss term, it takes two
    images, and also the parameters `backbone` and `head`, as in LSeSim.

    Args:
        weight: Scales the loss.
        smooth: Apply SmoothL1 to one minus the cosine. The released code does not when its head normalizes.
    """

    default_inputs = ("output", "source")
    term_adapter = SpatialCorrelationTerm

    def __init__(self, weight: float = 10.0, smooth: bool = True) -> None:
        super().__init__()
        self.weight, self.smooth = weight, smooth

    def forward(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Tensor:
        """Return the weighted mean over the layers. Each tensor is one layer's (N, queries, keys) similarities."""
        losses = []
        for output, source in zip(outputs, inputs, strict=True):
            threshold = output.detach().topk(output.shape[2] // 4 + 1, sorted=False).values.amin(2, keepdim=True)
            is_selected = output >= threshold
            cosine = F.cosine_similarity(output * is_selected, source * is_selected, dim=2)
            losses.append(F.smooth_l1_loss(cosine, torch.ones_like(cosine)) if self.smooth else 1 - cosine.mean())
        return self.weight * torch.stack(losses).mean()


@MODELS.register_module()
class SpatialContrastLoss(nn.Module):
    """The InfoNCE loss that trains LSeSim's filters.

    The positive of a query's self-similarity map is that of the same position in an augmented image. The negatives
    are those of the other positions, and of an unrelated image.

    Args:
        temperature: Divides the logits.
        weight: Scales the loss.
    """

    def __init__(self, temperature: float = 0.07, weight: float = 1.0) -> None:
        super().__init__()
        check_positive("SpatialContrastLoss's temperature", temperature)
        self.temperature, self.weight = temperature, weight

    def forward(self, anchors: Sequence[Tensor], positives: Sequence[Tensor], negatives: Sequence[Tensor]) -> Tensor:
        """Return the weighted mean over the layers. Each tensor is one layer's (N, queries, keys) similarities."""
        losses = []
        for layer in zip(anchors, positives, negatives, strict=True):
            anchor, positive, negative = (F.normalize(similarities, dim=2) for similarities in layer)
            with disable_autocast(anchor):
                logits = torch.cat([anchor @ positive.mT, anchor @ negative.mT, positive @ negative.mT], dim=2)
            losses.append(compute_diagonal_cross_entropy(logits / self.temperature))
        return self.weight * torch.stack(losses).mean()
