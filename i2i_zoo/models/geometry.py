"""The invertible geometric transforms of GcGAN (Fu et al., 2019, arXiv 1809.05852)."""

from dataclasses import dataclass

from torch import Tensor

from i2i_zoo.errors import check_choice

_FLIP_AXES = dict(vertical_flip=2, horizontal_flip=3)


@dataclass(frozen=True)
class GeometricTransform:
    """A permutation of the pixels of NCHW images.

    Args:
        name: "rotation" (90° clockwise, which exchanges height and width), "vertical_flip" or "horizontal_flip".
    """

    name: str

    def __post_init__(self) -> None:
        check_choice("transform", self.name, ("rotation", *_FLIP_AXES))

    def apply(self, images: Tensor) -> Tensor:
        """Return the transformed `images`."""
        return images.rot90(-1, (2, 3)) if self.name == "rotation" else images.flip(_FLIP_AXES[self.name])

    def invert(self, images: Tensor) -> Tensor:
        """Return the images that `apply` maps to `images`."""
        return images.rot90(1, (2, 3)) if self.name == "rotation" else images.flip(_FLIP_AXES[self.name])
