"""Translating a volume slice by slice, and a huge image row by row, with one noise vector and one set of statistics."""

import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from i2i_zoo.data.arrays import convert_depth
from i2i_zoo.data.images import ImageError, Plane, Raster, get_suffix
from i2i_zoo.data.images.checks import report_read_errors
from i2i_zoo.data.images.formats import TIFF_SUFFIXES
from i2i_zoo.data.images.translation_writing import write_translation
from i2i_zoo.inference.transfers import convert_to_tensor
from i2i_zoo.inference.translator import Translator
from i2i_zoo.inference.working_images import WorkingImage, compute_working_size, resolve_output_spec
from i2i_zoo.runtime import tiling
from i2i_zoo.structures.pixels import denormalize_pixels
from i2i_zoo.structures.sizes import Region
from i2i_zoo.utils.parallel import map_in_threads

# A larger slice of a TIFF is streamed, if it is not resized.
MAX_WHOLE_PIXELS = 2**22
# The mosaic of a volume has up to this many whole slices or, if fewer than the minimum would fit, patches of that many.
_MAX_MOSAIC_SLICES, _MIN_MOSAIC_SLICES = 16, 4
# Rows are converted and written in blocks of this many, to bound the temporary arrays.
_BLOCK_ROW_COUNT = 64


class FileJob(NamedTuple):
    """One file to translate, its output, and the digest of its contents."""

    raster: Raster
    output: Path
    digest: str


def is_streamed(translator: Translator, raster: Raster, output: Path) -> bool:
    """Return whether `raster` is translated into `output` without holding a whole slice in memory."""
    can_stream = raster.has_regions and translator.size is None and get_suffix(output) in TIFF_SUFFIXES
    return can_stream and math.prod(raster.size) > MAX_WHOLE_PIXELS


@torch.no_grad()
def translate_volume(translator: Translator, jobs: Sequence[FileJob], seed: int) -> dict[Path, ImageError]:
    """Translate the files `jobs`, whose slices have one size and make up one volume.

    Returns:
        The error of each input that could not be read.
    """
    width, height = jobs[0].raster.size
    slice_count = sum(job.raster.slice_count for job in jobs)
    translator.prepare_for_images(width, height, slice_count)
    working_width, working_height = compute_working_size(width, height, translator.size, translator.resize)
    tile = tiling.select_tile_side(working_height, working_width, translator.tile)
    series_uid, failures = "", {}
    if jobs[0].raster.series_id is not None:
        from i2i_zoo.data.images.dicom import create_series_uid

        series_uid = create_series_uid()
    with tqdm(total=slice_count * height, unit="row", unit_scale=True, disable=None, leave=False, delay=1) as progress:
        runner = _SliceRunner(translator, seed, tile, progress)
        mosaic = runner.create_mosaic(jobs, working_width * working_height) if slice_count > 1 or tile else None
        with tiling.share_context(runner.generator, runner.translate, mosaic):
            for raster, output, digest in jobs:
                is_by_rows = is_streamed(translator, raster, output)
                spec = resolve_output_spec(translator.specs, raster.dtype)
                try:
                    with closing((runner.stream_rows if is_by_rows else runner.translate_slices)(raster)) as planes:
                        write_translation(output, raster, planes, spec, digest, series_uid)
                except ImageError as error:
                    failures[raster.path] = ImageError(str(error))
    return failures


class _SliceRunner:
    """Runs the member and the noise of `seed` on slices, in tiles of side `tile` unless that is None."""

    def __init__(self, translator: Translator, seed: int, tile: int | None, progress: tqdm) -> None:
        self.translator, self.tile, self.progress = translator, tile, progress
        member = translator.select_member(seed)
        self.generator = translator.members[member]
        self.translate = translator.create_tile_function(member, seed, False, translator.conditions[member])

    def create_mosaic(self, jobs: Sequence[FileJob], working_pixel_count: int) -> np.ndarray | None:
        """Return (h, w, C) pixels from evenly spaced slices of `jobs`, or None if none has valid pixels."""
        slices = [(job, index) for job in jobs for index in range(job.raster.slice_count)]
        whole_count = min(tiling.WHOLE_IMAGE_PIXELS // working_pixel_count, _MAX_MOSAIC_SLICES)
        is_whole = len(slices) > 1 and whole_count >= _MIN_MOSAIC_SLICES
        count = min(whole_count if is_whole else _MIN_MOSAIC_SLICES, len(slices))
        patches_per_axis = tiling.MAX_PATCHES_PER_AXIS // (1 if count == 1 else 2)
        parts = []
        for job, index in (slices[int((position + 0.5) * len(slices) / count)] for position in range(count)):
            # An unreadable file is reported when it is translated.
            with suppress(ImageError):
                parts.append(self._sample_slice(job, index, None if is_whole else patches_per_axis))
        if not (arrays := [part for part in parts if part is not None]):
            return None
        width = min(array.shape[1] for array in arrays)
        return np.vstack([convert_depth(array[:, :width], np.uint16) for array in arrays])

    def translate_slices(self, raster: Raster) -> Generator[Plane, None, None]:
        """Yield the output's pixels for each slice of `raster`."""
        images = map_in_threads(partial(self._read_image, raster), range(raster.slice_count), WorkingImage.count_bytes)
        with closing(images):
            for image in images:
                pixels = convert_to_tensor(image.pixels)
                if self.tile is None:
                    output = denormalize_pixels(self.translate(pixels), pixels.dtype).cpu()
                else:
                    output = tiling.blend_image(self.translate, pixels, self.tile, self.generator.size_multiple)
                self.progress.update(image.size[1])
                yield image.restore_output(output.permute(1, 2, 0).numpy())

    def stream_rows(self, raster: Raster) -> Generator[Plane, None, None]:
        """Yield the output's pixels for consecutive rows of each slice of `raster`."""
        for index in range(raster.slice_count):
            yield from self._stream_slice(raster, index)

    def _stream_slice(self, raster: Raster, index: int) -> Iterator[Plane]:
        (width, height), spec = raster.size, resolve_output_spec(self.translator.specs, raster.dtype)
        dtype = torch.uint8 if spec.is_8_bit_picture else torch.uint16
        tile_height = 0

        @lru_cache(maxsize=1)
        def read_rows(top: int) -> Plane:
            return raster.read_plane(index, Region(top, 0, tile_height, width))

        def translate_region(region: Region) -> Tensor:
            nonlocal tile_height
            tile_height = region.height
            plane = read_rows(region.top).crop_region(region._replace(top=0))
            if plane.valid_fraction == 0:
                return torch.zeros(self.generator.out_channels, *plane.values.shape[:2], device=self.translator.device)
            return self.translate(convert_to_tensor(self._preprocess_plane(raster, plane).pixels))

        tile = self.tile or max(width, height)
        for top, signal in tiling.blend_tiles(translate_region, height, width, tile, self.generator.size_multiple):
            for start in range(0, signal.shape[1], _BLOCK_ROW_COUNT):
                pixels = denormalize_pixels(signal[:, start : start + _BLOCK_ROW_COUNT], dtype).cpu()
                original = read_rows(top).crop_region(Region(start, 0, pixels.shape[1], width))
                self.progress.update(pixels.shape[1])
                yield original._replace(values=pixels.permute(1, 2, 0).contiguous().numpy())
            read_rows.cache_clear()

    def _sample_slice(self, job: FileJob, index: int, patches_per_axis: int | None) -> np.ndarray | None:
        """Return a mosaic of the slice `index`, or with None for `patches_per_axis` the whole slice."""
        raster, skips_blank = job.raster, self.translator.skips_blank

        def read_pixels(region: Region | None) -> np.ndarray | None:
            plane = raster.read_plane(index, region)
            is_valid = plane.valid_fraction > (0 if region is None else 0.5)
            return self._preprocess_plane(raster, plane).pixels if is_valid else None

        if patches_per_axis and is_streamed(self.translator, raster, job.output):
            return tiling.create_mosaic(read_pixels, *raster.size[::-1], skips_blank, patches_per_axis)
        if (pixels := read_pixels(None)) is None or patches_per_axis is None:
            return pixels
        height, width, _ = pixels.shape
        return tiling.create_mosaic(lambda region: pixels[region.slices], height, width, skips_blank, patches_per_axis)

    def _read_image(self, raster: Raster, index: int) -> WorkingImage:
        return self._preprocess_plane(raster, raster.read_plane(index))

    def _preprocess_plane(self, raster: Raster, plane: Plane) -> WorkingImage:
        with report_read_errors(raster.path):
            return self.translator.preprocess_image(plane)
