"""Interpreting the samples of a TIFF page by its tags."""

from typing import Any

import numpy as np
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from i2i_zoo.data.arrays import IMAGE_CHANNEL_COUNTS, split_alpha
from i2i_zoo.data.images.checks import ImageError
from i2i_zoo.data.images.profiles import convert_to_srgb
from i2i_zoo.data.images.samples import normalize_samples, unpremultiply_alpha

_COLOR_BAND_COUNTS = {
    PHOTOMETRIC.MINISWHITE: 1,
    PHOTOMETRIC.MINISBLACK: 1,
    PHOTOMETRIC.PALETTE: 1,
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.YCBCR: 3,
    PHOTOMETRIC.CIELAB: 3,
    PHOTOMETRIC.SEPARATED: 4,
}
_JPEG_COMPRESSIONS = COMPRESSION.OJPEG, COMPRESSION.JPEG, COMPRESSION.ALT_JPEG, COMPRESSION.JPEG_LOSSY


class SampleInterpreter:
    """Splits samples into bands and alpha, and converts the bands of a picture to full-range gray or sRGB.

    Args:
        page: tifffile's page, whose file is still open.
        sample_count: The samples of a pixel, including those on other pages.
        channels: The band count that the caller needs. If it is `sample_count`, but not 1 or 3, there is no alpha.
        keeps_values: Never rescale or color-manage samples that are stored as plain gray or RGB.

    Attributes:
        band_count: The stored bands, without alpha.
        is_converted: Whether `split_samples` returns a picture's pixels, as opposed to the stored values.
    """

    def __init__(self, page: Any, sample_count: int, channels: int, keeps_values: bool) -> None:
        if page.photometric not in _COLOR_BAND_COUNTS:
            name = getattr(page.photometric, "name", page.photometric)
            raise ImageError(f"its PhotometricInterpretation, {name}, is not supported. Save it as RGB.")
        # OpenCV writes RGBA without the ExtraSamples tag.
        is_untagged_rgba = page.photometric == PHOTOMETRIC.RGB and sample_count == 4 and not page.extrasamples
        extra_samples = (EXTRASAMPLE.UNASSALPHA,) if is_untagged_rgba else page.extrasamples
        # GDAL and tifffile mark any fourth band as alpha by default.
        has_only_bands = channels == sample_count and channels not in IMAGE_CHANNEL_COUNTS
        self.alpha_type = None if has_only_bands or not extra_samples else extra_samples[-1] or None
        self.band_count = sample_count - (self.alpha_type is not None)
        self.page, self.colormap = page, page.colormap
        self.profile = None if page.photometric == PHOTOMETRIC.CIELAB else page.iccprofile
        # GDAL marks three bands of more than 8 bits as gray with two unspecified samples.
        is_color = self.band_count == _COLOR_BAND_COUNTS[page.photometric] or (
            page.photometric == PHOTOMETRIC.MINISBLACK and self.band_count == 3
        )
        is_plain = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)
        has_levels = page.dtype.name in ("bool", "uint8", "uint16") or bool(self.profile)
        self.is_converted = is_color and (not is_plain or (has_levels and not keeps_values))

    def split_samples(self, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the (H, W, C) bands and the (H, W, 1) alpha, or None, of `samples`, which may be modified."""
        if self.is_converted:
            return split_alpha(self._convert_to_picture(samples))
        if self.alpha_type is None:
            return samples, None
        try:
            return samples[..., :-1], _expand_alpha(normalize_samples(samples[..., -1:], 8 * samples.itemsize))
        except ImageError:
            raise ImageError(
                f"its last band is marked as alpha, but is data. Use --channels {samples.shape[2]}."
            ) from None

    def _convert_to_picture(self, samples: np.ndarray) -> np.ndarray:
        page = self.page
        # tifffile expands samples of unequal widths, such as RGB565, to their dtype's full range.
        bit_depth = page.bitspersample if isinstance(page.bitspersample, int) else 8 * samples.itemsize
        if page.photometric == PHOTOMETRIC.PALETTE:
            pixels = _apply_palette(samples, self.colormap, bit_depth)
        else:
            pixels = normalize_samples(samples, bit_depth)
        if self.alpha_type == EXTRASAMPLE.ASSOCALPHA:
            pixels = unpremultiply_alpha(pixels)
        elif self.alpha_type is not None:
            pixels[..., -1] = _expand_alpha(pixels[..., -1])
        _decode_photometric(pixels[..., : self.band_count], page)
        return convert_to_srgb(pixels, self.profile, is_cmyk=page.photometric == PHOTOMETRIC.SEPARATED)


def _expand_alpha(alpha: np.ndarray) -> np.ndarray:
    """Some 16-bit GeoTIFFs have an alpha band in which 255 is opaque."""
    return alpha * np.uint16(257) if alpha.dtype == np.uint16 and alpha.max() == 255 else alpha


def _apply_palette(samples: np.ndarray, colormap: np.ndarray, bit_depth: int) -> np.ndarray:
    # Entries are 16-bit, but some writers store 8-bit values, which libtiff also detects by their maximum.
    palette = (colormap >> 8 if colormap.max() > 255 else colormap).T.astype(np.uint8)
    color = palette[samples[..., 0].astype(np.uint16)]
    return color if samples.shape[2] == 1 else np.dstack([color, normalize_samples(samples[..., 1:], bit_depth)])


def _decode_photometric(color: np.ndarray, page: Any) -> None:
    """Convert WhiteIsZero to gray, and YCbCr and CIELAB to RGB, in place."""
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        np.invert(color, out=color)
    elif page.photometric == PHOTOMETRIC.YCBCR and (page.compression not in _JPEG_COMPRESSIONS or page.shaped[0] > 1):
        if color.dtype != np.uint8:
            raise ImageError("YCbCr of more than 8 bits is not supported. Save it as RGB.")
        color[:] = Image.frombytes("YCbCr", (color.shape[1], color.shape[0]), color.tobytes()).convert("RGB")
    elif page.photometric == PHOTOMETRIC.CIELAB:
        from imagecodecs import cms_profile, cms_transform

        # TIFF's a* and b* are signed, and ICC's are offset by half the range.
        color[..., 1:] ^= np.iinfo(color.dtype).max // 2 + 1
        color[:] = cms_transform(np.ascontiguousarray(color), cms_profile("lab4"), cms_profile("srgb"), planar=False)
