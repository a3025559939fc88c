"""The formats that Pillow opens."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from i2i_zoo.data.images.checks import check_frame_count, check_pixel_count
from i2i_zoo.data.images.profiles import convert_to_srgb
from i2i_zoo.data.images.samples import apply_orientation, normalize_samples

# A file's content, not its name, selects the decoder. Without this allowlist, Pillow could run Ghostscript.
DECODERS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "PPM", "AVIF", "QOI")
_MP_ENTRY_TAG = 0xB002

# These warnings report corrupt metadata, which does not affect pixels. `catch_warnings` would not be thread-safe.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.(Tiff|Jpeg)ImagePlugin", append=True)


def read_with_pillow(path: Path) -> np.ndarray:
    """Decode the file `path`, in one of `DECODERS` or TGA, as `PictureRaster` expects."""
    # TGA has no signature, so corrupt files of other formats could be misidentified as TGA.
    with Image.open(path, formats=(*DECODERS, "TGA") if path.suffix.lower() == ".tga" else DECODERS) as image:
        check_pixel_count(*image.size)
        check_frame_count(_count_frames(image))
        is_16_bit_png = image.format == "PNG" and any(";16" in str(tile.args) for tile in image.tile)
        if not is_16_bit_png or (image.mode == "I;16" and not image.has_transparency_data):
            return convert_from_pil(image)
        # Pillow holds 16 bits only for opaque gray.
        import imagecodecs

        pixels = convert_to_srgb(imagecodecs.png_decode(path.read_bytes()), image.info.get("icc_profile"))
        return apply_orientation(pixels, image.getexif().get(ExifTags.Base.Orientation))


def _count_frames(image: Any) -> int:
    if image.format != "MPO":
        return getattr(image, "n_frames", 1)
    # A camera's JPEG also lists previews, depth maps and gain maps, which are not frames.
    return max(sum("Multi-Frame" in entry["Attribute"]["MPType"] for entry in image.mpinfo[_MP_ENTRY_TAG]), 1)


def convert_from_pil(image: Image.Image) -> np.ndarray:
    """Convert a PIL `image` to (H, W, C) pixels as `PictureRaster` expects. Integer and float modes become uint16."""
    check_pixel_count(*image.size)
    image = ImageOps.exif_transpose(image)
    profile = image.info.get("icc_profile")
    if image.mode == "F" or image.mode.startswith("I"):
        # Pillow's own conversion clips these, to nearly all white or all black.
        return convert_to_srgb(normalize_samples(np.atleast_3d(np.array(image))), profile)
    if image.mode == "CMYK":
        return convert_to_srgb(np.array(image), profile, is_cmyk=True)
    mode = ("L" if image.mode in ("1", "L", "LA") else "RGB") + "A" * image.has_transparency_data
    return convert_to_srgb(np.atleast_3d(np.array(image if image.mode == mode else image.convert(mode))), profile)
