"""Images as NumPy arrays: (H, W, C), uint8 or uint16. A picture is grayscale or RGB, optionally followed by alpha."""

from collections.abc import Callable

import numpy as np
from PIL import Image

# The channel counts, without alpha, that image files and Pillow hold: grayscale and RGB.
IMAGE_CHANNEL_COUNTS = (1, 3)


def convert_to_pil(pixels: np.ndarray) -> Image.Image:
    """Convert (H, W, C) `pixels` to a PIL image. It is 8-bit unless C is 1, because Pillow has no 16-bit color."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else convert_depth(pixels, np.uint8))


def convert_depth(pixels: np.ndarray, dtype: type[np.integer]) -> np.ndarray:
    """Rescale `pixels` from the full range of their dtype to that of `dtype`."""
    if pixels.dtype == dtype:
        return pixels
    return rescale_values(pixels, np.iinfo(dtype).max / np.iinfo(pixels.dtype).max, dtype)


def rescale_values(values: np.ndarray, factor: float, dtype: type[np.integer] = np.uint16) -> np.ndarray:
    """Return `values * factor`, rounded and clamped to the unsigned `dtype`."""
    return np.rint(values * np.float32(factor)).clip(0, np.iinfo(dtype).max).astype(dtype)


def split_alpha(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Split a file's (H, W, C) `pixels` into the color channels and the (H, W, 1) alpha channel, or None."""
    return (pixels, None) if pixels.shape[2] in IMAGE_CHANNEL_COUNTS else (pixels[..., :-1], pixels[..., -1:])


def composite_on_white(pixels: np.ndarray) -> np.ndarray:
    """Composite a picture's (H, W, C) `pixels`, which are grayscale or RGB with or without alpha, over white."""
    return apply_alpha(*split_alpha(pixels))


def apply_alpha(color: np.ndarray, alpha: np.ndarray | None) -> np.ndarray:
    """Composite (H, W, C) `color` over white by (H, W, 1) `alpha`, so that transparent pixels' colors stay hidden."""
    if alpha is None:
        return color
    dtype, white = color.dtype.type, np.iinfo(color.dtype).max
    return white - rescale_values((white - color) * alpha.astype(np.float32), 1 / np.iinfo(alpha.dtype).max, dtype)


def convert_color(pixels: np.ndarray, channels: int) -> np.ndarray:
    """Convert (H, W, C) `pixels` between grayscale and RGB if `channels` is the other one of 1 and 3."""
    if channels == 1 and pixels.shape[2] == 3:
        return rescale_values(pixels @ np.array([[0.299], [0.587], [0.114]], np.float32), 1, pixels.dtype.type)
    return pixels.repeat(3, axis=2) if channels == 3 and pixels.shape[2] == 1 else pixels


def apply_pillow_transform(pixels: np.ndarray, transform: Callable[[Image.Image], Image.Image]) -> np.ndarray:
    """Apply a Pillow `transform` to (H, W, C) `pixels`, keeping their dtype and channel count.

    Only 8-bit grayscale and RGB are passed as one image. Other arrays are passed channel by channel as floats, so
    `transform` must then be geometric. No channel is treated as alpha.
    """
    if pixels.dtype == np.uint8 and pixels.shape[2] in IMAGE_CHANNEL_COUNTS:
        return np.atleast_3d(np.asarray(transform(convert_to_pil(pixels))))
    planes = [transform(Image.fromarray(plane.astype(np.float32))) for plane in pixels.transpose(2, 0, 1)]
    return rescale_values(np.dstack([np.asarray(plane) for plane in planes]), 1, pixels.dtype.type)


def resize_image(pixels: np.ndarray, width: int, height: int, method: int = Image.Resampling.BICUBIC) -> np.ndarray:
    """Resize (H, W, C) `pixels` to (`height`, `width`, C) with Pillow's filter `method`, which antialiases."""
    if pixels.shape[:2] == (height, width):
        return pixels
    return apply_pillow_transform(pixels, lambda image: image.resize((width, height), method))
