"""Image I/O for training, testing and translation. A file is a `Raster`, whose slices are read as a `Plane`.

Every function is thread-safe. The library of a format other than Pillow's is imported only when a file needs it.
"""

from i2i_zoo.data.images.checks import MAX_PIXELS, ImageError, check_pixel_count
from i2i_zoo.data.images.formats import WRITABLE_SUFFIXES, get_suffix, is_supported, replace_suffix
from i2i_zoo.data.images.pillow import convert_from_pil
from i2i_zoo.data.images.raster import Plane, Raster
from i2i_zoo.data.images.reading import open_raster
from i2i_zoo.data.images.writing import read_provenance, write_image

__all__ = [
    "MAX_PIXELS",
    "WRITABLE_SUFFIXES",
    "ImageError",
    "Plane",
    "Raster",
    "check_pixel_count",
    "convert_from_pil",
    "get_suffix",
    "is_supported",
    "open_raster",
    "read_provenance",
    "replace_suffix",
    "write_image",
]
