"""Writing pictures, with their provenance in the file's metadata."""

import io
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import cv2
import numpy as np
from PIL import ExifTags, Image, PngImagePlugin

from i2i_zoo.data.arrays import composite_on_white, convert_depth, convert_to_pil
from i2i_zoo.data.images.formats import (
    NIFTI_SUFFIXES,
    PICTURE_FORMATS,
    TIFF_SIGNATURES,
    get_suffix,
)
from i2i_zoo.data.images.pillow import DECODERS
from i2i_zoo.data.provenance import decode_provenance, encode_provenance
from i2i_zoo.utils.files import open_atomic

_PNG_HEADER_BYTES = 33


def write_image(pixels: np.ndarray, path: Path, provenance: str | None = None) -> None:
    """Write an image atomically.

    Args:
        pixels: uint8 or uint16 (H, W, C), grayscale or RGB, with or without alpha.
        path: Its suffix selects the format. PNG and TIFF keep 16 bits; JPEG, PPM and BMP have no alpha.
        provenance: Stored for `read_provenance`, except in BMP, which has no metadata.
    """
    image_format = PICTURE_FORMATS.get(get_suffix(path), "TIFF")
    comment = "" if provenance is None else encode_provenance(provenance)
    if image_format not in ("PNG", "TIFF"):
        pixels = convert_depth(
            composite_on_white(pixels) if image_format in ("JPEG", "PPM", "BMP") else pixels, np.uint8
        )
    with open_atomic(path) as file:
        match image_format:
            case "PNG":
                _write_png(pixels, file, comment)
            case "TIFF":
                from i2i_zoo.data.images.tiff_writing import write_tiff

                write_tiff(file, [pixels], pixels.shape[:2], comment, has_alpha=pixels.shape[2] % 2 == 0)
            case "PPM":
                height, width, channel_count = pixels.shape
                file.write(f"P{5 if channel_count == 1 else 6}\n#{comment}\n{width} {height}\n255\n".encode())
                file.write(pixels.tobytes())
            case "JPEG" | "GIF":
                convert_to_pil(pixels).save(file, image_format, quality=95, comment=comment)
            case _:
                convert_to_pil(pixels).save(file, image_format, quality=95, exif=_create_exif(comment))


def write_animation(
    frames: Sequence[np.ndarray], path: Path, provenance: str, durations: Sequence[float], loop: int | None
) -> None:
    """Like `write_image` in 8 bits, for `frames` with `durations` in milliseconds, and Pillow's `loop`."""
    image_format, comment = PICTURE_FORMATS[get_suffix(path)], encode_provenance(provenance)
    first, *others = (convert_to_pil(convert_depth(pixels, np.uint8)) for pixels in frames)
    options: dict[str, Any] = dict(save_all=True, append_images=others, duration=[round(each) for each in durations])
    if image_format == "GIF":
        # Without disposal, earlier frames would show through transparent pixels.
        options |= dict(comment=comment, disposal=2 if first.has_transparency_data else 0)
        options |= {} if loop is None else dict(loop=loop)
    else:
        (text := PngImagePlugin.PngInfo()).add_text("comment", comment)
        options |= dict(pnginfo=text, exif=_create_exif(comment), quality=95, loop=1 if loop is None else loop)
    with open_atomic(path) as file:
        first.save(file, image_format, **options)


def _create_exif(description: str) -> Image.Exif:
    exif = Image.Exif()
    exif[ExifTags.Base.ImageDescription] = description
    return exif


def _write_png(pixels: np.ndarray, file: BinaryIO, comment: str) -> None:
    """Encode with OpenCV, which is about twice as fast as Pillow and keeps 16 bits, except for grayscale with alpha."""
    channel_count = pixels.shape[2]
    if channel_count == 2 and pixels.dtype == np.uint16:
        import imagecodecs

        encoded = bytes(imagecodecs.png_encode(np.ascontiguousarray(pixels), level=1))
    elif channel_count == 2:
        convert_to_pil(pixels).save(buffer := io.BytesIO(), "PNG", compress_level=1)
        encoded = buffer.getvalue()
    else:
        if channel_count > 1:
            pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR if channel_count == 3 else cv2.COLOR_RGBA2BGRA)
        succeeded, array = cv2.imencode(".png", pixels)
        if not succeeded:
            raise OSError(f"Cannot encode {pixels.shape[1]}x{pixels.shape[0]} pixels as PNG.")
        encoded = array.tobytes()
    file.write(encoded[:_PNG_HEADER_BYTES])
    if comment:
        PngImagePlugin.putchunk(file, b"tEXt", f"comment\0{comment}".encode())
    file.write(memoryview(encoded)[_PNG_HEADER_BYTES:])


def read_provenance(path: Path) -> str | None:
    """Return the `provenance` that was stored in the header of `path`, or None for any other file."""
    with suppress(Exception), path.open("rb") as file:
        if get_suffix(path) in NIFTI_SUFFIXES:
            from i2i_zoo.data.images import nifti

            return decode_provenance(nifti.read_description(path))
        if get_suffix(path) == ".dcm":
            from i2i_zoo.data.images import dicom

            return decode_provenance(dicom.read_description(path))
        signature = file.readline(4)
        if signature in (b"P5\n", b"P6\n"):
            return decode_provenance(file.readline(4096)[1:-1])
        file.seek(0)
        if signature in TIFF_SIGNATURES:
            from i2i_zoo.data.images.tiff_writing import read_software

            return decode_provenance(read_software(file))
        image = Image.open(file, formats=DECODERS)
        if image.format in ("WEBP", "AVIF"):
            return decode_provenance(image.getexif().get(ExifTags.Base.ImageDescription))
        return decode_provenance(image.info.get("comment"))
    return None
