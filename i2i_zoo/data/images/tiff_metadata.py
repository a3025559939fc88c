"""The metadata of a TIFF file that its translation inherits: resolution, georeferencing and calibration."""

import math
from typing import Any, NamedTuple

import numpy as np
import tifffile

GDAL_NODATA_TAG = 42113
# The pixel scale, tie points, transformation, key directory with its parameters, and rational polynomials.
_GEO_TAGS = (33550, 33922, 34264, 34735, 34736, 34737, 50844)
_OME_KEYS = ("PhysicalSizeX", "PhysicalSizeY", "PhysicalSizeZ", "TimeIncrement")
_IMAGEJ_KEYS = ("unit", "yunit", "zunit", "tunit", "spacing", "finterval", "fps", "xorigin", "yorigin", "zorigin")
_MICROMETERS_PER_CENTIMETER = 10_000


class TiffMetadata(NamedTuple):
    """Free text, such as names and dates, and statistics of the values are not part of it.

    Attributes:
        kind: "ome" or "imagej" for those variants, and otherwise None.
        resolution: The arguments `resolution` and `resolutionunit` of tifffile's writer, if the file has them.
        geo_tags: The GeoTIFF tags, as that writer's `extratags`.
        calibration: The spacings of the axes and their units, as that writer's `metadata` for `kind`.
        is_slide: Whether it is a scanner's slide.
    """

    kind: str | None = None
    resolution: dict[str, Any] = {}  # noqa: RUF012
    geo_tags: tuple[Any, ...] = ()
    calibration: dict[str, Any] = {}  # noqa: RUF012
    is_slide: bool = False

    @property
    def is_calibrated(self) -> bool:
        """Whether it gives the pixels a position or a physical size, other than for printing."""
        return bool(self.geo_tags or self.calibration or self.is_slide)

    @property
    def suffix(self) -> str:
        """The usual suffix of such a file."""
        return ".ome.tif" if self.kind == "ome" else ".tif"


def read_metadata(series: Any) -> TiffMetadata:
    """Return the metadata of tifffile's `series`, whose file is still open."""
    file, page = series.parent, series.keyframe
    resolution: dict[str, Any] = {}
    if file.is_svs and series.mpp:
        resolution = dict(resolution=[_MICROMETERS_PER_CENTIMETER / each for each in series.mpp], resolutionunit=3)
    elif "XResolution" in page.tags and all(0 < each < math.inf for each in page.resolution):
        step = -1 if page.tags.valueof("Orientation") in range(5, 9) else 1
        resolution = dict(resolution=page.resolution[::step], resolutionunit=page.resolutionunit)
    tags = (page.tags[code] for code in _GEO_TAGS if code in page.tags)
    geo_tags = tuple((tag.code, tag.dtype, tag.count, _read_tag_value(tag), True) for tag in tags)
    kind, attributes, keys = None, {}, list[str]()
    if series.kind == "ome":
        image = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]
        kind, attributes = "ome", (image[0] if isinstance(image, list) else image)["Pixels"]
        keys = [key + suffix for key in _OME_KEYS for suffix in ("", "Unit")]
    elif series.kind == "imagej":
        kind, attributes, keys = "imagej", file.imagej_metadata, list(_IMAGEJ_KEYS)
    calibration = {key: attributes[key] for key in keys if key in attributes}
    return TiffMetadata(kind, resolution, geo_tags, calibration, file.is_svs)


def _read_tag_value(tag: Any) -> Any:
    if not isinstance(tag.value, str):
        return tag.value
    # GeoTIFF's keys hold byte offsets into the text, which tifffile strips and decodes.
    tag.parent.filehandle.seek(tag.valueoffset)
    return tag.parent.filehandle.read(tag.count)


def read_no_data_value(page: Any) -> float | None:
    """Return GDAL's no-data value of `page`, rounded to its dtype, or None if it has none that a pixel can have."""
    try:
        value = float(page.tags.valueof(GDAL_NODATA_TAG).replace(",", "."))
    except (AttributeError, ValueError):
        return None
    return convert_no_data_value(value, page.dtype)


def convert_no_data_value(value: float | None, dtype: np.dtype) -> float | None:
    """Return the no-data `value` as `dtype` stores it, or None if that cannot."""
    if value is None or dtype.kind == "b":
        return None
    if dtype.kind == "f":
        is_storable = not math.isfinite(value) or abs(value) <= float(np.finfo(dtype).max) * (1 + 1e-6)
        limit = math.inf if math.isinf(value) else float(np.finfo(dtype).max)
        return float(dtype.type(np.clip(value, -limit, limit))) if is_storable else None
    return int(value) if value % 1 == 0 and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max else None
