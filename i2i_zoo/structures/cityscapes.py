"""The 19 evaluation classes of Cityscapes (Cordts et al., 2016). A label map is an RGB image in their colors."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

# The training id of pixels that are not scored.
IGNORE_INDEX = 255


@cache
def get_classes() -> tuple[Any, ...]:
    """Return torchvision's records of the scored classes, in the order of their training ids.

    Each has a `name`, its `id` in the labelIds files, and a `color`.
    """
    from torchvision.datasets import Cityscapes  # Imported lazily, because it takes about a second.

    return tuple(record for record in Cityscapes.classes if not record.ignore_in_eval)


def get_palette() -> Tensor:
    """Return the color of each training id, as a new uint8 (19, 3) tensor."""
    return torch.tensor([record.color for record in get_classes()], dtype=torch.uint8)


def decode_label_maps(label_maps: Tensor, palette: Tensor | None = None) -> Tensor:
    """Convert uint8 (N, 3, H, W) `label_maps` to (N, H, W) training ids. A color of no class gives `IGNORE_INDEX`.

    `palette` is the result of `get_palette`, on the device of `label_maps`. None is for the CPU.
    """
    palette = get_palette() if palette is None else palette
    is_known, class_ids = (label_maps[:, None] == palette[:, :, None, None]).all(2).max(1)
    return class_ids.where(is_known, IGNORE_INDEX)
