"""Converting pixels to sRGB by their ICC profile."""

import io
from functools import lru_cache
from itertools import product

import numpy as np
from PIL import Image, ImageCms

from i2i_zoo.data.arrays import rescale_values

_COLOR_SPACES = {1: ("L", "gray"), 3: ("RGB", "rgb"), 4: ("CMYK", "cmyk")}


def convert_to_srgb(pixels: np.ndarray, profile: bytes | None, is_cmyk: bool = False) -> np.ndarray:
    """Convert (H, W, C) `pixels` to grayscale or RGB in sRGB, of the same dtype.

    Args:
        pixels: Grayscale, RGB or CMYK. An additional last channel is alpha, and is kept.
        profile: The ICC profile. As in image viewers, it is ignored if it is corrupt or for another color space.
        is_cmyk: Whether the first four channels are CMYK.
    """
    channel_count = 4 if is_cmyk else 3 if pixels.shape[2] >= 3 else 1
    color, alpha = pixels[..., :channel_count], pixels[..., channel_count:]
    transform = _build_transform(profile, channel_count) if profile and isinstance(profile, bytes) else None
    if transform is None and not is_cmyk:
        return pixels
    if transform is None:
        white = np.iinfo(pixels.dtype).max
        color = rescale_values(
            (white - color[..., :3]) * (white - color[..., 3:]).astype("f4"), 1 / white, pixels.dtype.type
        )
    elif pixels.dtype == np.uint8:
        color = _apply_transform(transform, color)
    else:
        import imagecodecs

        color = imagecodecs.cms_transform(
            np.ascontiguousarray(color[..., 0] if channel_count == 1 else color),
            profile,
            imagecodecs.cms_profile("srgb"),
            colorspace=_COLOR_SPACES[channel_count][1],
            planar=False,
            outcolorspace="rgb",
            # The optimized 16-bit transform interpolates a coarse table, which is wrong near the gamut's boundary.
            flags=imagecodecs.CMS.FLAGS.NOOPTIMIZE,
        )
    return np.dstack([color[..., 1:2] if channel_count == 1 else color, alpha])


@lru_cache(maxsize=16)
def _build_transform(profile: bytes, channel_count: int) -> ImageCms.ImageCmsTransform | None:
    """Return the 8-bit transform to sRGB, or None if `profile` is unusable or is itself sRGB, under any name."""
    mode = _COLOR_SPACES[channel_count][0]
    # The optimized gray transform interpolates a coarse table, which is wrong in the shadows.
    flags = ImageCms.Flags.NOOPTIMIZE if mode == "L" else ImageCms.Flags.NONE
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=flags)
    except (ImageCms.PyCMSError, OSError):
        return None
    if channel_count == 4:
        return transform
    probe = np.array([list(product((24, 64, 128, 192, 240), repeat=channel_count))], np.uint8)
    return transform if abs(_apply_transform(transform, probe) - probe.astype(int)).max() > 1 else None


def _apply_transform(transform: ImageCms.ImageCmsTransform, color: np.ndarray) -> np.ndarray:
    height, width, channel_count = color.shape
    return np.array(transform.apply(Image.frombytes(_COLOR_SPACES[channel_count][0], (width, height), color.tobytes())))
