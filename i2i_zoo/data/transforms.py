"""Geometric transforms in mmcv's convention: `results["img"]` is a uint8 or uint16 (H, W, C) array, in RGB order."""

from abc import abstractmethod
from typing import Any

import numpy as np
from mmcv.transforms import BaseTransform
from PIL import Image

from i2i_zoo.data.arrays import resize_image
from i2i_zoo.errors import UserError, check_choice
from i2i_zoo.registry import TRANSFORMS
from i2i_zoo.structures.sizes import Size, check_size, compute_covering_size, get_sides, scale_size
from i2i_zoo.utils.limits import MAX_IMAGE_SIZE


class SharedTransform(BaseTransform):
    """A transform whose random parameters are drawn once per item and applied to each of its aligned entries.

    Attributes:
        is_geometric: Whether it moves pixels. `Pipeline` applies only geometric transforms to masks.
    """

    is_geometric = True

    def draw_parameters(self, height: int, width: int) -> Any:
        """Draw the parameters for entries of `height` x `width` pixels, from NumPy's or torch's global generator."""

    @abstractmethod
    def transform_image(self, image: np.ndarray, parameters: Any) -> np.ndarray:
        """Return the (H, W, C) `image` transformed with the result of `draw_parameters`."""

    def transform_mask(self, mask: np.ndarray, parameters: Any) -> np.ndarray:
        """Like `transform_image`, for a uint8 (H, W, 1) `mask`. A transform that interpolates must override this."""
        return self.transform_image(mask, parameters)

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        image = results["img"]
        return {**results, "img": self.transform_image(image, self.draw_parameters(*image.shape[:2]))}


class BaseResize(SharedTransform):
    """The parameters are the output's width and height. Masks are resized to the nearest neighbour."""

    resampling: Image.Resampling

    def __init__(self, image_size: Size, ratio: float = 1.0) -> None:
        check_size("A resize's image_size", image_size)
        if not all(0.5 < side * ratio <= 2 * MAX_IMAGE_SIZE for side in get_sides(image_size)):
            raise UserError(f"A resize's ratio of {ratio} must leave a side of 1 to {2 * MAX_IMAGE_SIZE:,} pixels.")
        self.size = scale_size(image_size, ratio)

    def transform_image(self, image: np.ndarray, parameters: tuple[int, int]) -> np.ndarray:
        return resize_image(image, *parameters, self.resampling)

    def transform_mask(self, mask: np.ndarray, parameters: tuple[int, int]) -> np.ndarray:
        return resize_image(mask, *parameters, Image.Resampling.NEAREST)


@TRANSFORMS.register_module()
class Resize(BaseResize):
    """Resizes to a fixed size, with antialiased bicubic interpolation.

    Args:
        image_size: The base size in pixels: a side, or a width and a height. By default the config's `image_size`.
        ratio: The output's size as a multiple of `image_size`.
    """

    resampling = Image.Resampling.BICUBIC

    def draw_parameters(self, height: int, width: int) -> tuple[int, int]:
        return get_sides(self.size)


@TRANSFORMS.register_module()
class ResizeShortSide(BaseResize):
    """Resizes the shorter side and keeps the aspect ratio, with antialiased bilinear interpolation.

    Args:
        image_size: The base size in pixels: a side, or a width and a height. By default the config's `image_size`.
        ratio: The output's shorter side as a multiple of `image_size`. The output just covers a rectangular size.
    """

    resampling = Image.Resampling.BILINEAR

    def draw_parameters(self, height: int, width: int) -> tuple[int, int]:
        return compute_covering_size(width, height, self.size)


@TRANSFORMS.register_module()
class RandomCrop(SharedTransform):
    """Crops a random rectangle. A smaller image is first padded by reflection.

    Args:
        image_size: The side of the crop in pixels, or its width and height. By default the config's `image_size`.
    """

    def __init__(self, image_size: Size) -> None:
        check_size("A crop's image_size", image_size)
        self.size = scale_size(image_size)

    def draw_parameters(self, height: int, width: int) -> list[int]:
        crop_width, crop_height = get_sides(self.size)
        return [self.select_offset(max(margin, 0)) for margin in (height - crop_height, width - crop_width)]

    def select_offset(self, max_offset: int) -> int:
        """Return the crop's offset along one axis, from 0 to `max_offset`."""
        return np.random.randint(max_offset + 1)

    def transform_image(self, image: np.ndarray, parameters: list[int]) -> np.ndarray:
        width, height = get_sides(self.size)
        padding = (0, max(height - image.shape[0], 0)), (0, max(width - image.shape[1], 0)), (0, 0)
        if any(after for _, after in padding):
            image = np.pad(image, padding, "symmetric")
        top, left = parameters
        return image[top : top + height, left : left + width]


@TRANSFORMS.register_module()
class CenterCrop(RandomCrop):
    """Crops the central rectangle. A smaller image is first padded by reflection.

    Args:
        image_size: The side of the crop in pixels, or its width and height. By default the config's `image_size`.
    """

    def select_offset(self, max_offset: int) -> int:
        return round(max_offset / 2)


@TRANSFORMS.register_module()
class RandomFlip(SharedTransform):
    """Flips at random.

    Args:
        prob: The probability of a flip.
        direction: "horizontal" exchanges left and right, and "vertical" top and bottom.
    """

    def __init__(self, prob: float = 0.5, direction: str = "horizontal") -> None:
        check_choice("direction of RandomFlip", direction, ("horizontal", "vertical"))
        self.prob, self.axis = prob, int(direction == "horizontal")

    def draw_parameters(self, height: int, width: int) -> bool:
        return np.random.random() < self.prob

    def transform_image(self, image: np.ndarray, parameters: bool) -> np.ndarray:
        return np.flip(image, self.axis) if parameters else image


@TRANSFORMS.register_module()
class RandomQuarterTurn(SharedTransform):
    """Rotates by a random multiple of 90 degrees. An image that is not square turns only by 0 or 180."""

    def draw_parameters(self, height: int, width: int) -> int:
        return np.random.randint(4) if height == width else 2 * np.random.randint(2)

    def transform_image(self, image: np.ndarray, parameters: int) -> np.ndarray:
        return np.rot90(image, parameters)
