"""Decoding label masks. Their values are labels, so no color profile, value range or rescaling applies."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from i2i_zoo.data.images.checks import ImageError, check_frame_count, check_pixel_count

# Lossless formats only: lossy compression invents labels along every boundary.
_MASK_DECODERS = ("PNG", "TIFF", "BMP", "GIF", "PPM")


def decode_mask(path: Path) -> np.ndarray:
    """Return the labels in the file `path` as an (H, W, 1) array. See `open_raster`."""
    try:
        image = Image.open(path, formats=_MASK_DECODERS)
    except Image.UnidentifiedImageError:
        raise ImageError("a mask must be in a lossless format: PNG, TIFF, BMP, GIF, PGM, NIfTI or .npy.") from None
    with image:
        check_pixel_count(*image.size)
        check_frame_count(getattr(image, "n_frames", 1))
        return _extract_labels(ImageOps.exif_transpose(image))[..., None]


def convert_to_labels(labels: np.ndarray) -> np.ndarray:
    """Return the values `labels` of a mask as uint8, or raise `ImageError` if any is not an integer from 0 to 255."""
    if labels.min() < 0 or labels.max() > 255 or (labels.dtype.kind == "f" and (labels % 1 != 0).any()):
        raise ImageError(f"a mask must hold integer labels from 0 to 255, not {labels.min()} to {labels.max()}.")
    return labels.astype(np.uint8)


def _extract_labels(image: Image.Image) -> np.ndarray:
    if image.mode in ("L", "F") or image.mode.startswith("I"):
        return np.asarray(image)
    rgba = np.asarray(image.convert("RGBA"))
    if image.mode == "P":
        # PNG optimizers store grayscale images with a reordered gray palette, whose indices are not the labels.
        palette = np.reshape(image.getpalette() or [], (-1, 3))
        return rgba[..., 0] if (palette == palette[:, :1]).all() else np.asarray(image)
    if (rgba[..., :3] != rgba[..., :1]).any() or rgba[..., 3].min() < 255:
        raise ImageError("a mask must be opaque grayscale or have a palette, with one label per pixel.")
    return rgba[..., 0]
