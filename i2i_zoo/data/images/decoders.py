"""HEIC through pillow-heif, and JPEG XL and JPEG 2000 through imagecodecs."""

from pathlib import Path
from typing import Any

import numpy as np

from i2i_zoo.data.arrays import convert_depth, split_alpha
from i2i_zoo.data.images.checks import check_frame_count, check_pixel_count, make_band_error
from i2i_zoo.data.images.profiles import convert_to_srgb
from i2i_zoo.data.images.samples import normalize_samples, unpremultiply_alpha
from i2i_zoo.data.video_color import HDR_TRANSFERS, FrameConverter

# imagecodecs' profile names, by the ColorPrimaries of ITU-T H.273.
_WIDE_GAMUT_PROFILES: dict[int, Any] = {9: "rec2020", 12: "displayp3"}


def read_heif(path: Path) -> np.ndarray:
    """Decode the HEIF file `path` as `PictureRaster` expects."""
    import pillow_heif

    # libheif applies the container's rotation and mirroring, which the EXIF orientation only duplicates.
    file = pillow_heif.open_heif(path, convert_hdr_to_8bit=False, hdr_to_16bit=False)
    check_pixel_count(*file.size)
    check_frame_count(len(file), "images")
    pixels = normalize_samples(np.atleast_3d(np.array(file[0])), file.info["bit_depth"])
    if file.premultiplied_alpha:
        pixels = unpremultiply_alpha(pixels)
    if file.info.get("icc_profile") or pixels.shape[2] < 3:
        return convert_to_srgb(pixels, file.info.get("icc_profile"))
    return _apply_nclx_profile(pixels, file.info.get("nclx_profile") or {})


def _apply_nclx_profile(pixels: np.ndarray, nclx: dict[str, Any]) -> np.ndarray:
    primaries, transfer = nclx.get("color_primaries", 2), nclx.get("transfer_characteristics", 2)
    if transfer in HDR_TRANSFERS:
        from av import VideoFrame

        color, alpha = split_alpha(pixels)
        frame = VideoFrame.from_ndarray(np.ascontiguousarray(convert_depth(color, np.uint16)), "rgb48le")
        frame.color_primaries, frame.color_trc = primaries, transfer
        color = FrameConverter().convert_to_rgb(frame)
        return color if alpha is None else np.dstack([color, convert_depth(alpha, np.uint8)])
    if primaries in _WIDE_GAMUT_PROFILES:
        import imagecodecs

        return convert_to_srgb(pixels, imagecodecs.cms_profile(_WIDE_GAMUT_PROFILES[primaries]))
    return pixels


def read_jpeg_xl(path: Path) -> np.ndarray:
    """Decode the JPEG XL file `path` as `PictureRaster` expects."""
    import imagecodecs

    info = imagecodecs.jpegxl_info(data := path.read_bytes(), planar=False)
    check_frame_count(info["frames"])
    check_pixel_count(info["shape"][1], info["shape"][0])
    if list(info["extrachannels"]) not in ([], [imagecodecs.JPEGXL.CHANNEL.ALPHA]):
        raise make_band_error(info["shape"][2])
    samples = np.atleast_3d(imagecodecs.jpegxl_decode(data, planar=False))
    # Lossy compression lets floats overshoot.
    samples = samples.clip(0, 1) if info["xyb"] and samples.dtype.kind == "f" else samples
    return convert_to_srgb(normalize_samples(samples, info["bitspersample"]), info["iccprofile"])


def read_jpeg_2000(path: Path) -> np.ndarray:
    """Decode the JPEG 2000 file `path` as `PictureRaster` expects."""
    import imagecodecs

    info = imagecodecs.jpeg2k_info(data := path.read_bytes(), planar=False)
    height, width, band_count = (*info["shape"], 1)[:3]
    check_pixel_count(width, height)
    is_cmyk = info["colorspace"] == imagecodecs.JPEG2K.CLRSPC.CMYK
    # The decoder does not report the channel definitions, so a second or fourth band is treated as alpha.
    if band_count > 4 + is_cmyk:
        raise make_band_error(band_count)
    pixels = normalize_samples(np.atleast_3d(imagecodecs.jpeg2k_decode(data, planar=False)), info["bitspersample"])
    return convert_to_srgb(pixels, info["iccprofile"], is_cmyk)
