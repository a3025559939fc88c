"""Choosing a domain's value range from a sample of its images: a white level for pictures, or else percentiles."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from i2i_zoo.data.domains import Domain, resolve_directory
from i2i_zoo.data.images import ImageError, Plane
from i2i_zoo.data.images.checks import BandCountError, report_read_errors
from i2i_zoo.data.images.samples import normalize_samples
from i2i_zoo.errors import UserError
from i2i_zoo.structures.domains import DomainSpec, ValueRanges, create_domain_specs, split_value_ranges
from i2i_zoo.structures.pixels import WHITE_16, PerDomain, ValueRange
from i2i_zoo.structures.sizes import Region

PERCENTILES = 0.1, 99.9
# The maximum number of images that `detect_white_level` reads, and the number that it reads if all are 8-bit.
_SAMPLE_COUNT, _SAMPLE_COUNT_8_BIT = 1000, 10
# The images that show a domain's depth and band count, and the headers that show whether it holds pictures.
_PROBE_IMAGE_COUNT, _PROBE_HEADER_COUNT = 10, 30
_PIXELS_PER_HOT_PIXEL = 10_000
# The percentiles come from this many images, and this many values of each.
_IMAGE_COUNT, _MAX_SLICES_PER_FILE, _VALUES_PER_IMAGE = 256, 16, 2**16
# A larger image is sampled by a grid of regions, if its format allows.
_MAX_WHOLE_PIXELS, _REGION_SIDE, _REGIONS_PER_AXIS = 2**22, 128, 8


def build_domains(
    data_root: str,
    directories: Sequence[str],
    channels: PerDomain,
    white_level: PerDomain | None,
    value_range: ValueRanges = None,
    open_fn: Callable[[Path, DomainSpec], Domain] = Domain,
) -> list[Domain]:
    """Return the source and the target domain of a data set.

    Args:
        data_root: The base of relative `directories`.
        directories: The source's and the target's directory.
        channels: The channel count of both, or a pair.
        white_level: The 16-bit value that is white in pictures, or a pair. None detects each domain's.
        value_range: The values that map to [-1, 1], or a pair. None detects each domain's, unless it has pictures.
        open_fn: Returns the domain of a directory and a spec.
    """
    specs = create_domain_specs(channels, WHITE_16 if white_level is None else white_level, value_range=value_range)
    domains = [open_fn(resolve_directory(data_root, name), spec) for name, spec in zip(directories, specs, strict=True)]
    for domain, setting in zip(domains, split_value_ranges(value_range), strict=True):
        calibrate_domains([domain], setting, white_level is not None)
    # Pictures otherwise get the depth of each input.
    for domain in domains if any(each.spec.has_units for each in domains) else ():
        if domain.spec.dtype is None:
            depths = Counter(
                planes[0].values.dtype == np.uint8 for planes in _iterate_sample(domain, _PROBE_IMAGE_COUNT)
            )
            domain.spec = replace(domain.spec, dtype="uint8" if depths[True] > 2 * depths[False] else "uint16")
    return domains


def calibrate_domains(domains: Sequence[Domain], setting: Any = None, has_white_level: bool = False) -> None:
    """Give the specs of `domains` one value range and dtype.

    Args:
        domains: Their specs have the values of `create_domain_specs`.
        setting: Their part of `value_range`. One with a dtype, as from a checkpoint, is kept.
        has_white_level: Whether their white level is kept, and applies to any integers from 0 to 65535.
    """
    spec = domains[0].spec
    if not (isinstance(setting, Mapping) and "dtype" in setting):
        for domain in domains:
            _check_channels(domain)
        spec = _detect_units(domains, has_white_level) or spec
    if not (spec.has_units or has_white_level):
        spec = replace(spec, value_range=ValueRange(0, max(map(detect_white_level, domains))))
    for domain in domains:
        domain.spec = replace(spec, name=domain.spec.name)


def detect_white_level(domain: Domain) -> int:
    """Return `2**n - 1` for the smallest n <= 14 that holds a sample of the 16-bit images, or else 65535.

    Cameras and scanners save 10, 12 or 14 bits unscaled, which a network would see as nearly black. Hot pixels are
    ignored, and so are 8-bit files such as previews, unless they are over two thirds of the domain.
    """

    def read_peak(index: int) -> int:
        """Return the peak of a 16-bit image, or -1 for an 8-bit one."""
        planes = _read_sample_planes(domain, index)
        arrays = [
            each.values if each.no_data is None else np.where(each.no_data[..., None], 0, each.values)
            for each in planes
        ]
        with report_read_errors(domain.paths[index]):
            arrays = [normalize_samples(values, 8 * values.itemsize) for values in arrays]
        return -1 if arrays[0].dtype == np.uint8 else max(map(_measure_peak, arrays))

    peak, count_8_bit, count_16_bit = 255, 0, 0
    for index in domain.list_shuffled_indices()[:_SAMPLE_COUNT]:
        if (image_peak := domain.try_read(index, read_peak)) is None:
            continue
        count_8_bit, count_16_bit = count_8_bit + (image_peak < 0), count_16_bit + (image_peak >= 0)
        peak = max(peak, image_peak)
        if peak >= 2**14 or (count_8_bit == _SAMPLE_COUNT_8_BIT and not count_16_bit):
            return WHITE_16
    return WHITE_16 if count_8_bit > 2 * count_16_bit else 2 ** peak.bit_length() - 1


def _check_channels(domain: Domain) -> None:
    """Raise one `UserError`, instead of a warning for every file, if no image of a sample has the spec's channels."""
    for index in domain.list_shuffled_indices()[:_PROBE_IMAGE_COUNT]:
        try:
            domain.read_plane(index, Region(0, 0, 1, 1) if domain.open_raster(index).has_regions else None)
        except BandCountError as error:
            message = str(error)
            continue
        except ImageError:
            pass
        return
    raise UserError(message)


def _detect_units(domains: Sequence[Domain], has_white_level: bool) -> DomainSpec | None:
    """Return the spec of `domains` with a dtype and a range for each band, or None if they hold pictures."""
    spec = domains[0].spec
    rasters = [
        raster
        for domain in domains
        for index in domain.list_shuffled_indices()[:_PROBE_HEADER_COUNT]
        if (raster := domain.try_read(index, domain.open_raster))
    ]
    picture_count = sum(raster.is_picture for raster in rasters)
    if not spec.has_units and 3 * picture_count >= 2 * len(rasters):
        return None
    samples = [values for domain in domains for values in _sample_values(domain) if len(values)]
    # 8-bit files among others are previews.
    samples = [values for values in samples if values.dtype != np.uint8] or samples
    if not samples:
        raise domains[0].create_unreadable_error()
    dtype = np.result_type(*{values.dtype for values in samples})
    if spec.channels == 1:
        samples = [values.reshape(-1, 1) for values in samples]
    band_count = max(values.shape[1] for values in samples)
    values = np.concatenate([np.broadcast_to(each, (len(each), band_count)) for each in samples], dtype=np.float64)
    if spec.has_units:
        bounds = [np.broadcast_to(each, band_count) for each in (spec.value_range.low, spec.value_range.high)]
    else:
        is_like_pictures = all(
            each.min() >= 0 and each.max() <= (1 if each.dtype.kind == "f" else WHITE_16) for each in samples
        )
        if is_like_pictures and (picture_count or (has_white_level and dtype.kind != "f")):
            return None
        bounds = _compute_robust_bounds(values)
    value_range = ValueRange(*(tuple(each.tolist()) for each in bounds))
    return replace(spec, value_range=value_range, has_units=True, dtype=dtype.name)


def _compute_robust_bounds(values: np.ndarray) -> list[np.ndarray]:
    """Return the `PERCENTILES` of each band of (N, C) `values`, or its extremes where those coincide."""
    low, high = np.percentile(values, PERCENTILES, axis=0, method="nearest")
    low, high = np.where(low < high, [low, high], [values.min(0), values.max(0)])
    return [low, np.where(low < high, high, low + np.maximum(abs(low), 1))]


def _sample_values(domain: Domain) -> Iterator[np.ndarray]:
    """Yield (N, C) valid values from each image of a fixed sample. It has few slices of each file, read in order."""
    indices_by_file: dict[Path, list[int]] = {}
    for index in domain.list_shuffled_indices():
        indices_by_file.setdefault(domain.get_part(index).path, []).append(index)
    slice_count = max(_MAX_SLICES_PER_FILE, _IMAGE_COUNT // len(indices_by_file))
    indices = itertools.chain.from_iterable(sorted(each[:slice_count]) for each in indices_by_file.values())
    rng = np.random.RandomState(0)
    for index in itertools.islice(indices, _IMAGE_COUNT):
        for plane in (planes := domain.try_read(index, partial(_read_sample_planes, domain)) or []):
            values = plane.values.reshape(-1, plane.values.shape[2])
            values = values if plane.no_data is None else values[~plane.no_data.ravel()]
            count = _VALUES_PER_IMAGE // values.shape[1] // len(planes) + 1
            yield values[rng.randint(len(values), size=count)] if len(values) > count else values


def _iterate_sample(domain: Domain, count: int) -> Iterator[list[Plane]]:
    read_fn = partial(_read_sample_planes, domain)
    return filter(None, (domain.try_read(index, read_fn) for index in domain.list_shuffled_indices()[:count]))


def _read_sample_planes(domain: Domain, index: int) -> list[Plane]:
    """Return image `index`, or evenly spaced regions of it if it is large."""
    if not domain.open_raster(index).has_regions or domain.count_pixels(index) <= _MAX_WHOLE_PIXELS:
        return [domain.read_plane(index)]
    lefts, tops = (
        ((np.arange(_REGIONS_PER_AXIS) + 0.5) * side / _REGIONS_PER_AXIS).astype(int) for side in domain.get_size(index)
    )
    return [
        domain.read_plane(index, Region(int(top), int(left), _REGION_SIDE, _REGION_SIDE))
        for top in tops
        for left in lefts
    ]


def _measure_peak(color: np.ndarray) -> int:
    """Return the maximum of (H, W, C) `color`, ignoring hot pixels, which are both rare and isolated."""
    values = color.max(axis=2)
    # The maximum over 2x2 blocks of their minimum keeps small bright objects, such as stars and stained nuclei.
    block_peak = cv2.erode(values, np.ones((2, 2), np.uint8), borderType=cv2.BORDER_REFLECT_101).max()
    rank = max(values.size - 2 - values.size // _PIXELS_PER_HOT_PIXEL, 0)
    return int(max(block_peak, np.partition(values, rank, axis=None)[rank]))
