"""Images, transforms, data sets and loaders. Importing this package registers them."""

from i2i_zoo.data.augmentations import ColorJitter, RandomAffine, RandomGrayscale, RandomPerspective
from i2i_zoo.data.datasets import PairedImages, UnpairedImages
from i2i_zoo.data.held_out import HeldOutImages
from i2i_zoo.data.multi_domain import HeldOutDomains, MultiDomainImages
from i2i_zoo.data.pipeline import Pipeline
from i2i_zoo.data.transforms import (
    CenterCrop,
    RandomCrop,
    RandomFlip,
    RandomQuarterTurn,
    Resize,
    ResizeShortSide,
    SharedTransform,
)

__all__ = [
    "CenterCrop",
    "ColorJitter",
    "HeldOutDomains",
    "HeldOutImages",
    "MultiDomainImages",
    "PairedImages",
    "Pipeline",
    "RandomAffine",
    "RandomCrop",
    "RandomFlip",
    "RandomGrayscale",
    "RandomPerspective",
    "RandomQuarterTurn",
    "Resize",
    "ResizeShortSide",
    "SharedTransform",
    "UnpairedImages",
]
