"""Converting a decoder's (H, W, C) samples to oriented, full-range pixels with straight alpha."""

import numpy as np

from i2i_zoo.data.arrays import rescale_values
from i2i_zoo.data.images.checks import ImageError
from i2i_zoo.structures.pixels import WHITE_16


def normalize_samples(samples: np.ndarray, bit_depth: int = 16) -> np.ndarray:
    """Rescale `samples` to full-range pixels: uint8 for a `bit_depth` up to 8, and otherwise uint16.

    Args:
        samples: Floats must lie in [0, 1], and signed or wider integers in [0, 65535].
        bit_depth: The bits per sample that the file declares. Below 16, their maximum is white.
    """
    white = 1 if samples.dtype.kind == "f" else 2 ** min(bit_depth - (samples.dtype == np.int8), 16) - 1
    dtype = np.uint8 if bit_depth <= 8 else np.uint16
    if samples.dtype == dtype and white == np.iinfo(dtype).max:
        return samples
    if samples.dtype.kind == "c" or not (samples.min() >= 0 and samples.max() <= white):
        raise ImageError(
            f"Its values run from {samples.min()} to {samples.max()}; scale them to [0, {white}], "
            "or give --value-range."
        )
    return rescale_values(samples, (255 if bit_depth <= 8 else WHITE_16) / white, dtype)


def unpremultiply_alpha(pixels: np.ndarray) -> np.ndarray:
    """Divide the color channels of (H, W, C) `pixels` by alpha, which is the last channel."""
    color, alpha = pixels[..., :-1], pixels[..., -1:]
    straight = rescale_values(
        color / np.maximum(alpha, 1, dtype=np.float32), np.iinfo(pixels.dtype).max, pixels.dtype.type
    )
    return np.dstack([straight, alpha])


def apply_orientation(pixels: np.ndarray, orientation: object) -> np.ndarray:
    """Rotate and mirror (H, W, C) `pixels` by an EXIF or TIFF `orientation` value. An invalid value is ignored."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    row_step = -1 if orientation in (3, 4, 7, 8) else 1
    column_step = -1 if orientation in (2, 3, 6, 7) else 1
    return np.ascontiguousarray(pixels[::row_step, ::column_step])
