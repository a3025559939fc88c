"""Random color and geometric augmentations from `torchvision.transforms.v2`.

The color transforms take their parameters from v2, but their kernels from `torchvision.transforms.functional`. v2's
kernels round differently, which would change the 16-bit batches of a seeded run.
"""

from functools import partial
from typing import Any

import numpy as np
import torch

from i2i_zoo.data.arrays import IMAGE_CHANNEL_COUNTS, apply_pillow_transform, rescale_values
from i2i_zoo.data.transforms import SharedTransform
from i2i_zoo.errors import UserError
from i2i_zoo.registry import TRANSFORMS


class TorchvisionTransform(SharedTransform):
    """Wraps a torchvision transform. 8-bit grayscale and RGB go through Pillow, and other images as float tensors.

    A color transform leaves images of any other channel count unchanged.

    Args:
        name: The class in `torchvision.transforms.v2`.
        kwargs: Its arguments.
    """

    def __init__(self, name: str, **kwargs: Any) -> None:
        from torchvision.transforms import v2  # Imported lazily, because it takes about a second.

        try:
            self.operation = getattr(v2, name)(**kwargs)
        except (TypeError, ValueError) as error:
            raise UserError(f"{name}: {error}") from None

    def draw_parameters(self, height: int, width: int) -> dict[str, Any] | None:
        """Return torchvision's parameters, or None if the transform has a probability `p` and is skipped."""
        if hasattr(self.operation, "p") and torch.rand(1) >= self.operation.p:
            return None
        return self.operation.make_params([torch.empty(1, height, width, device="meta")])

    def apply_operation(self, image: Any, parameters: dict[str, Any]) -> Any:
        """Transform a PIL `image`, or a (C, H, W) tensor in [0, 1], and return the same type."""
        return self.operation.transform(image, parameters)

    def transform_image(self, image: np.ndarray, parameters: dict[str, Any] | None) -> np.ndarray:
        is_gray_or_rgb = image.shape[2] in IMAGE_CHANNEL_COUNTS
        if parameters is None or not (self.is_geometric or is_gray_or_rgb):
            return image
        if image.dtype == np.uint8 and is_gray_or_rgb:
            return apply_pillow_transform(image, partial(self.apply_operation, parameters=parameters))
        white = np.iinfo(image.dtype).max
        output = self.apply_operation(torch.from_numpy(image / np.float32(white)).permute(2, 0, 1), parameters)
        return rescale_values(output.permute(1, 2, 0).numpy(), white, image.dtype.type)

    def transform_mask(self, mask: np.ndarray, parameters: dict[str, Any] | None) -> np.ndarray:
        from torchvision.tv_tensors import Mask

        if parameters is None:
            return mask
        return self.operation.transform(Mask(mask[..., 0].copy()), parameters).numpy()[..., None]


@TRANSFORMS.register_module()
class RandomGrayscale(TorchvisionTransform):
    """Converts to grayscale at random, keeping the channel count.

    Args:
        prob: The probability of the conversion.
    """

    is_geometric = False

    def __init__(self, prob: float = 0.05) -> None:
        super().__init__("RandomGrayscale", p=prob)

    def apply_operation(self, image: Any, parameters: dict[str, Any]) -> Any:
        from torchvision.transforms import functional

        return functional.rgb_to_grayscale(image, functional.get_image_num_channels(image))


@TRANSFORMS.register_module()
class ColorJitter(TorchvisionTransform):
    """Changes brightness, contrast, saturation and hue by random amounts, in a random order.

    Args:
        brightness: The brightness is scaled by a factor from `1 - brightness` to `1 + brightness`.
        contrast: Likewise for the contrast.
        saturation: Likewise for the saturation.
        hue: The maximum hue shift, as a fraction of the hue circle, up to 0.5.
    """

    is_geometric = False

    def __init__(self, brightness: float = 0, contrast: float = 0, saturation: float = 0, hue: float = 0) -> None:
        super().__init__("ColorJitter", brightness=brightness, contrast=contrast, saturation=saturation, hue=hue)

    def apply_operation(self, image: Any, parameters: dict[str, Any]) -> Any:
        from torchvision.transforms import functional

        for index in parameters["fn_idx"].tolist():
            name = ("brightness", "contrast", "saturation", "hue")[index]
            if (factor := parameters[f"{name}_factor"]) is not None:
                image = getattr(functional, f"adjust_{name}")(image, factor)
        return image


@TRANSFORMS.register_module()
class RandomAffine(TorchvisionTransform):
    """Rotates and shifts at random, and fills the uncovered area with zeros.

    Args:
        degrees: The maximum rotation in either direction.
        shift: The maximum shift along each axis, as a fraction of that side.
    """

    def __init__(self, degrees: float = 0, shift: float = 0) -> None:
        super().__init__("RandomAffine", degrees=degrees, translate=(shift, shift))


@TRANSFORMS.register_module()
class RandomPerspective(TorchvisionTransform):
    """Applies a random perspective warp, and fills the uncovered area with zeros.

    Args:
        distortion: The maximum inward displacement of each corner, as a fraction of half a side.
        prob: The probability of the warp.
    """

    def __init__(self, distortion: float = 0.35, prob: float = 0.5) -> None:
        super().__init__("RandomPerspective", distortion_scale=distortion, p=prob)
