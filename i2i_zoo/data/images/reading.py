"""Opening image files. A file's content selects its decoder."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image

from i2i_zoo.data.images.checks import ImageError, report_read_errors
from i2i_zoo.data.images.decoders import read_heif, read_jpeg_2000, read_jpeg_xl
from i2i_zoo.data.images.formats import (
    ANIMATION_SUFFIXES,
    HEADER_LENGTH,
    NIFTI_SUFFIXES,
    TIFF_SIGNATURES,
    get_suffix,
    has_dicom_signature,
    is_supported,
)
from i2i_zoo.data.images.masks import decode_mask
from i2i_zoo.data.images.npy import open_npy
from i2i_zoo.data.images.pictures import AnimationRaster, PictureRaster
from i2i_zoo.data.images.pillow import DECODERS, read_with_pillow
from i2i_zoo.data.images.raster import Raster


def open_raster(path: Path, channels: int = 3, is_mask: bool = False) -> Raster:
    """Read the header of the file `path`, or reuse it if the file has not changed.

    Args:
        path: A file of any supported format. Its pictures are read with their orientation, and in sRGB.
        channels: The band count that the caller needs.
        is_mask: Read labels: the stored gray values, or the indices of a color palette. 1 bit gives 0 and 255.

    Raises:
        ImageError: The file is corrupt or unsupported, or exceeds a limit.
    """
    if not path.is_file():
        raise ImageError(f"Cannot read '{path}': there is no such file.")
    if not is_supported(path):
        raise ImageError(f"Cannot read '{path}': its format is not supported. Save it as TIFF, PNG or JPEG.")
    with report_read_errors(path):
        status = path.stat()
        return _open_version(path, channels, is_mask, (status.st_ino, status.st_size, status.st_mtime_ns))


@lru_cache(maxsize=512)
def _open_version(path: Path, channels: int, is_mask: bool, version: tuple[int, ...]) -> Raster:
    with path.open("rb") as file:
        header = file.read(HEADER_LENGTH)
    if has_dicom_signature(header):
        from i2i_zoo.data.images.dicom import DicomRaster

        return DicomRaster(path, channels)
    if header.startswith(TIFF_SIGNATURES):
        from i2i_zoo.data.images.tiff import open_tiff

        if raster := open_tiff(path, channels, is_mask):
            return raster
    elif header.startswith(np.lib.format.MAGIC_PREFIX):
        return open_npy(path, channels)
    elif (suffix := get_suffix(path)) in NIFTI_SUFFIXES:
        from i2i_zoo.data.images.nifti import NiftiRaster

        return NiftiRaster(path, channels)
    elif suffix in ANIMATION_SUFFIXES and not is_mask:
        with Image.open(path, formats=DECODERS) as image:
            if getattr(image, "is_animated", False):
                return AnimationRaster(path, channels, image)
    return PictureRaster(path, channels, decode_mask if is_mask else _select_decoder(header))


def _select_decoder(header: bytes) -> Callable[[Path], np.ndarray]:
    if header.startswith((b"\xff\x0a", b"\0\0\0\x0cJXL ")):
        return read_jpeg_xl
    if header.startswith((b"\xff\x4f\xff\x51", b"\0\0\0\x0cjP  ")):
        return read_jpeg_2000
    brands = header[8 : int.from_bytes(header[:4])] if header[4:8] == b"ftyp" else b""
    is_heif = any(brand in brands for brand in (b"hei", b"hev", b"mif1", b"msf1")) and b"avi" not in brands
    return read_heif if is_heif else read_with_pillow
