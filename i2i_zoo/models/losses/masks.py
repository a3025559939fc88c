"""Losses on label masks."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from i2i_zoo.errors import UserError, check_count
from i2i_zoo.models.generators.base import Generator
from i2i_zoo.ops.precision import upcast_to_float32
from i2i_zoo.registry import MODELS
from i2i_zoo.structures.pixels import convert_channels

# With the final 1x1 convolution, these give a receptive field of 15 pixels.
_DILATIONS = 1, 2, 4


@MODELS.register_module()
class RegionPreservationLoss(nn.Module):
    """The mean absolute difference between two images within a mask, which leaves that region unchanged.

    Args:
        weight: Scales the loss.
        labels: The labels of the region. None is every label other than 0.
    """

    default_inputs = ("output", "source", "source_labels")

    def __init__(self, weight: float = 10.0, labels: Sequence[int] | None = None) -> None:
        super().__init__()
        if labels is not None and not (isinstance(labels, list | tuple) and {*map(type, labels)} == {int}):
            raise UserError(f"RegionPreservationLoss's labels must be a list of integers, not {labels!r}.")
        self.weight, self.labels = weight, labels

    def forward(self, image: Tensor, original: Tensor, labels: Tensor) -> Tensor:
        """Return the weighted scalar loss of two (N, C, H, W) batches and (N, 1, H, W) `labels`, or 0 for no region."""
        mask = labels != 0 if self.labels is None else torch.stack([labels == each for each in self.labels]).any(0)
        channels = min(image.shape[1], original.shape[1])
        image, original = (convert_channels(upcast_to_float32(x), channels) for x in (image, original))
        return self.weight * _average_within((image - original).abs().mean(1, keepdim=True), mask)


@MODELS.register_module()
class MaskConsistencyLoss(nn.Module):
    """The cross-entropy with which a small segmentation network recovers the source's labels from the output.

    The network trains on the outputs, so each class must stay recognizable where its mask is. Given the inputs `target`
    and `target_labels` too, it trains only on those, so each class must also look as it does in the target domain.

    Args:
        generator: The method's generator, which gives the channel count.
        num_classes: With 2, every label other than 0 is the foreground. With more, any higher label is ignored.
        width: The hidden channels of the network.
        weight: Scales the loss.
    """

    default_inputs = ("output", "source_labels")

    def __init__(self, generator: Generator, num_classes: int = 2, width: int = 16, weight: float = 1.0) -> None:
        super().__init__()
        check_count("MaskConsistencyLoss's num_classes", num_classes, minimum=2, maximum=256)
        check_count("MaskConsistencyLoss's width", width)
        self.num_classes, self.weight = num_classes, weight
        layers: list[nn.Module] = []
        for dilation in _DILATIONS:
            in_channels = width if layers else generator.out_channels
            layers += [nn.Conv2d(in_channels, width, 3, padding=dilation, dilation=dilation), nn.GELU()]
        self.segmenter = nn.Sequential(*layers, nn.Conv2d(width, num_classes, 1))

    def forward(
        self, output: Tensor, labels: Tensor, target: Tensor | None = None, target_labels: Tensor | None = None
    ) -> Tensor:
        """Return the weighted scalar loss. Images are (N, C, H, W), and labels are integer (N, 1, H, W)."""
        if target is None:
            return self.weight * self._compute_cross_entropy(self.segmenter(output), labels)
        if target_labels is None:
            raise UserError("MaskConsistencyLoss takes the input `target` only together with `target_labels`.")
        constants = {name: parameter.detach() for name, parameter in self.segmenter.named_parameters()}
        output_loss = self._compute_cross_entropy(functional_call(self.segmenter, constants, output), labels)
        return self.weight * (output_loss + self._compute_cross_entropy(self.segmenter(target), target_labels))

    def _compute_cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        classes = labels.long().clamp(max=self.num_classes - 1)
        losses = -F.log_softmax(upcast_to_float32(logits), 1).gather(1, classes)
        return losses.mean() if self.num_classes == 2 else _average_within(losses, labels < self.num_classes)


def _average_within(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum().clamp(min=1)
