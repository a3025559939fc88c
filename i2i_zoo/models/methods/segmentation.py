"""Supervised training of the segmenter that the DRN score needs."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from i2i_zoo.errors import UserError
from i2i_zoo.models.methods.base import Method
from i2i_zoo.models.methods.updates import Losses, Optimizers, descend
from i2i_zoo.registry import MODELS, Cfg
from i2i_zoo.structures.cityscapes import IGNORE_INDEX, decode_label_maps, get_palette
from i2i_zoo.structures.pixels import denormalize_pixels


@MODELS.register_module()
class Segmentation(Method):
    """Cross-entropy between the generator's tap `logits` and the Cityscapes label map that is paired with its input.

    Args:
        generator: The segmentation network.
    """

    requires_pairs = True
    palette: Tensor

    def __init__(self, generator: Cfg = dict(type="DRNSegmenter"), **kwargs: Any) -> None:
        super().__init__(generator, **kwargs)
        palette = get_palette()
        if self.generator.tap_channels.get("logits") != len(palette):
            name = type(self.generator).__name__
            raise UserError(f"Segmentation needs a tap 'logits' of {len(palette)} classes, which {name} lacks.")
        self.register_buffer("palette", palette, persistent=False)

    def optimized(self) -> dict[str, list[nn.Module]]:
        return dict(generator=[self.generator])

    def step(self, source: Tensor, target: Tensor, optimizers: Optimizers, iteration: int) -> Losses:
        (logits,) = self.generator.features(source, ["logits"])
        classes = decode_label_maps(denormalize_pixels(target), self.palette)
        total = F.cross_entropy(logits, classes, ignore_index=IGNORE_INDEX, reduction="sum")
        return descend(optimizers["generator"], cross_entropy=total / (classes != IGNORE_INDEX).sum().clamp(min=1))
