"""Writing TIFF files, slice by slice or row by row."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np
import tifffile

from i2i_zoo.data.images.tiff import TiffRaster
from i2i_zoo.data.images.tiff_metadata import GDAL_NODATA_TAG, TiffMetadata

_TILE_SIDE = 256
# Classic TIFF has 32-bit offsets. The margin is for the tags and for the padding of tiles.
_MAX_CLASSIC_BYTES = 3 * 2**30
# tifffile would buffer 512 MB of tiles for its threads.
_BUFFER_BYTES = 2**25
# The dtypes that each variant can store.
_OME_DTYPES = ("uint8", "uint16", "uint32", "int8", "int16", "int32", "float32", "float64")
_IMAGEJ_DTYPES = ("uint8", "uint16", "float32")


def write_tiff(
    file: BinaryIO,
    blocks: Iterable[np.ndarray],
    shape: tuple[int, ...],
    software: str,
    template: Any = None,
    has_alpha: bool = False,
    no_data_value: float | None = None,
) -> None:
    """Write a TIFF to `file`.

    Args:
        file: The output.
        blocks: (h, W, C) arrays of consecutive rows. Whole slices give an uncompressed file. Otherwise it has
            deflate-compressed tiles, and only one row of them is held in memory.
        shape: The lengths of the axes that enumerate the slices, followed by the height and the width.
        software: The tag Software. OME and ImageJ use ImageDescription themselves.
        template: The `Raster` whose axes and metadata are kept, if it is a TIFF.
        has_alpha: Whether the last channel is alpha.
        no_data_value: GDAL's no-data value, if any.
    """
    first = next(blocks := iter(blocks))
    blocks, (*slice_shape, height, width), sample_count = itertools.chain([first], blocks), shape, first.shape[2]
    is_tiled, is_tiff = len(first) < height, isinstance(template, TiffRaster)
    metadata, axes = (template.metadata, template.slice_axes) if is_tiff else (TiffMetadata(), "Q" * len(slice_shape))
    is_rgb = sample_count - has_alpha == 3 and not (is_tiff and template.has_band_pages)
    # Microscopy programs expect a page for each band. Tiles arrive with all their bands.
    prefers_pages = is_tiff and (template.has_band_pages or (metadata.kind is not None and not is_rgb))
    has_band_pages = prefers_pages and sample_count > 1 and not (is_tiled or has_alpha or metadata.geo_tags)
    if has_band_pages:
        blocks = (band for block in blocks for band in np.moveaxis(block, 2, 0))
        shape, axes = (*slice_shape, sample_count, height, width), f"{axes}CYX"
    elif sample_count > 1:
        shape, axes = (*shape, sample_count), f"{axes}YXS"
    else:
        axes += "YX"
    options: dict[str, Any] = dict(photometric="rgb" if is_rgb else "minisblack", **metadata.resolution)
    if axes.endswith("S"):
        unspecified_count = sample_count - has_alpha - (3 if is_rgb else 1)
        options |= dict(planarconfig="contig", extrasamples=[0] * unspecified_count + [2] * has_alpha)
    if is_tiled:
        blocks = _split_into_tiles(blocks, height)
        options |= dict(tile=(_TILE_SIDE, _TILE_SIDE), compression="zlib", compressionargs=dict(level=1))
        options |= dict(predictor=first.itemsize < 8 or first.dtype.kind == "f", buffersize=_BUFFER_BYTES)
    is_big = math.prod(shape) * first.itemsize > _MAX_CLASSIC_BYTES
    kind = metadata.kind
    is_imagej_layout = not axes.endswith("S") or (is_rgb and first.dtype == np.uint8 and not has_alpha)
    if kind == "imagej" and (is_tiled or is_big or first.dtype.name not in _IMAGEJ_DTYPES or not is_imagej_layout):
        kind = None
    if kind == "ome" and first.dtype.name not in _OME_DTYPES:
        kind = None
    # Any other file of several pages, or with a calibration, gets tifffile's JSON description.
    description = dict(axes=axes, **metadata.calibration)
    needs_description = kind or slice_shape or has_band_pages or metadata.calibration
    no_data_tags = [] if no_data_value is None else [(GDAL_NODATA_TAG, "s", 0, repr(no_data_value), True)]
    with tifffile.TiffWriter(file, bigtiff=is_big, kind=kind or "shaped") as writer:  # type: ignore[arg-type]
        writer.write(
            blocks,
            shape=shape,
            dtype=first.dtype,
            software=software or False,
            metadata=description if needs_description else None,
            extratags=[*metadata.geo_tags, *no_data_tags],
            **options,
        )


def _split_into_tiles(blocks: Iterable[np.ndarray], height: int) -> Iterator[np.ndarray]:
    """Regroup `blocks` of rows, which make up slices of `height` rows, into tiles in row-major order."""
    pending: list[np.ndarray] = []
    row_count = 0
    for block in blocks:
        rows, row_count = np.concatenate([*pending, block]), row_count + len(block)
        complete_count = len(rows) if row_count % height == 0 else len(rows) // _TILE_SIDE * _TILE_SIDE
        for top, left in itertools.product(range(0, complete_count, _TILE_SIDE), range(0, rows.shape[1], _TILE_SIDE)):
            yield rows[top : top + _TILE_SIDE, left : left + _TILE_SIDE].copy()
        pending = [rows[complete_count:].copy()]


def read_software(file: BinaryIO) -> str:
    """Return the tag Software of the first page of the TIFF `file`."""
    with tifffile.TiffFile(file) as tiff:
        return tiff.pages.first.software
