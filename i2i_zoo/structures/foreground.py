"""Statistics that separate an image's foreground from its background."""

import cv2
import numpy as np
from torch import Tensor

from i2i_zoo.structures.pixels import normalize_pixels

# An image is blank if the standard deviation of every band, after averaging out noise, is below this part of the range.
_MAX_BLANK_DEVIATION, _NOISE_BLOCK_SIDE = 0.01, 4


def is_blank(pixels: np.ndarray) -> bool:
    """Return whether uint8 or uint16 (H, W, C) `pixels` are almost constant, as bare glass or dark background is."""
    size = [max(side // _NOISE_BLOCK_SIDE, 1) for side in pixels.shape[1::-1]]
    bands = (cv2.resize(pixels[..., index], size, interpolation=cv2.INTER_AREA) for index in range(pixels.shape[2]))
    return all(band.std() < _MAX_BLANK_DEVIATION * np.iinfo(pixels.dtype).max for band in bands)


def measure_polarity(images: Tensor) -> Tensor:
    """Return (N,) values from -2 for a dark foreground on white, to 2 for a bright foreground on black.

    The median brightness of each of uint8 or uint16 (N, C, H, W) `images` is its background. The result is the distance
    from that to the mean in standard deviations, plus the distance from it to mid-gray. The second term decides for
    dense tissue, whose dark nuclei and bright gaps cancel in the first.
    """
    gray = normalize_pixels(images).mean(1).flatten(1)
    background = gray.median(1).values
    return (gray.mean(1) - background) / gray.std(1, correction=0).clamp(min=1e-3) - background
