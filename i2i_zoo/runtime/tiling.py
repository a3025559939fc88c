"""Translating a large image in overlapping tiles."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from i2i_zoo.models import Generator, InstanceNorm
from i2i_zoo.ops.norm import compute_instance_statistics
from i2i_zoo.structures.foreground import is_blank
from i2i_zoo.structures.pixels import denormalize_pixels
from i2i_zoo.structures.sizes import Region
from i2i_zoo.utils.attributes import override_attribute

# Above this many pixels an image is translated in tiles by default, to bound the memory.
WHOLE_IMAGE_PIXELS = 1024 * 1024
DEFAULT_TILE = 512
# The shared norm statistics and attention keys come from a mosaic of square patches, evenly spaced over the image.
_PATCH_SIDE, MAX_PATCHES_PER_AXIS = 128, 6
# If some patches are unusable, their replacements come from a grid that is this many times as dense.
_SEARCH_DENSITY = 3

# From (C, H, W) pixels to a (C', H, W) signal in [-1, 1].
Translate = Callable[[Tensor], Tensor]


def select_tile_side(height: int, width: int, tile: int | None = None) -> int | None:
    """Return `tile`, or by default DEFAULT_TILE for a large image. None means that the image needs no tiles."""
    tile = tile or (DEFAULT_TILE if height * width > WHOLE_IMAGE_PIXELS else None)
    return tile if tile is not None and max(height, width) > tile else None


def translate_in_tiles(
    generator: Generator, translate: Translate, pixels: Tensor, tile: int, skips_blank: bool = False
) -> Tensor:
    """Translate an image tile by tile, and blend the overlaps.

    Args:
        generator: The network whose instance norms and attention layers share their context between tiles.
        translate: Runs `generator` on one tile.
        pixels: The image, (C, H, W) integers on the CPU.
        tile: As for `blend_tiles`.
        skips_blank: As for `create_mosaic`.

    Returns:
        The translation, (C', H, W) on the CPU, in the dtype of `pixels`.
    """
    array, (height, width) = pixels.permute(1, 2, 0).numpy(), pixels.shape[1:]
    mosaic = create_mosaic(lambda region: array[region.slices], height, width, skips_blank)
    with share_context(generator, translate, mosaic):
        return blend_image(translate, pixels, tile, generator.size_multiple)


def blend_image(translate: Translate, pixels: Tensor, tile: int, size_multiple: int) -> Tensor:
    """Return the rows of `blend_tiles` for the image `pixels` as one tensor."""
    height, width = pixels.shape[1:]
    result = torch.empty(0)
    for top, rows in blend_tiles(
        lambda region: translate(pixels[:, *region.slices]), height, width, tile, size_multiple
    ):
        result = result if top else pixels.new_empty(len(rows), height, width)
        result[:, top : top + rows.shape[1]] = denormalize_pixels(rows, pixels.dtype).cpu()
    return result


def blend_tiles(
    translate_region: Callable[[Region], Tensor], height: int, width: int, tile: int, size_multiple: int
) -> Iterator[tuple[int, Tensor]]:
    """Translate overlapping tiles in row-major order. Only one row of tiles is held.

    Args:
        translate_region: Returns the (C', h, w) signal of a tile.
        height, width: The size of the image.
        tile: The side of a tile. It is rounded down to a multiple of `size_multiple`, and to at least two.
        size_multiple: Tiles start at multiples of this.

    Yields:
        After each row of tiles, its top and the (C', rows, width) signal that is complete, until the next is computed.
    """
    tile = max(tile // size_multiple, 2) * size_multiple
    overlap = max(tile // 4 // size_multiple, 1) * size_multiple
    tops, lefts = (range(0, max(side - overlap, 1), tile - overlap) for side in (height, width))
    # The weighted sums of a row of tiles, with the sum of the weights as the last channel.
    row_sums = torch.empty(0)
    for top in tops:
        for left in lefts:
            output = translate_region(Region(top, left, tile, tile))
            if top == left == 0:
                row_sums = output.new_zeros(len(output) + 1, output.shape[1], width)
            weight = torch.outer(*(_compute_blend_weights(side, overlap).to(output) for side in output.shape[1:]))
            row_sums[:, : output.shape[1], left : left + tile] += torch.cat([output * weight, weight[None]])
        finished_rows = height - top if top == tops[-1] else tops.step
        yield top, row_sums[:-1, :finished_rows].div_(row_sums[-1, :finished_rows])
        if top != tops[-1]:
            row_sums[:, :overlap] = row_sums[:, finished_rows:].clone()
            row_sums[:, overlap:] = 0


def _compute_blend_weights(side: int, overlap: int) -> Tensor:
    """Return `side` weights that decrease towards both edges, where padding affects a tile's output."""
    distance = torch.arange(1, side + 1)
    return torch.minimum(distance, distance.flip(0)).clamp(max=overlap + 1).square()


def create_mosaic(
    read_patch: Callable[[Region], np.ndarray | None],
    height: int,
    width: int,
    skips_blank: bool,
    patches_per_axis: int = MAX_PATCHES_PER_AXIS,
) -> np.ndarray | None:
    """Return (h, w, C) pixels that represent an image, or None if no valid patch was found.

    Args:
        read_patch: Returns the (h, w, C) pixels of a region, or None if it is mostly no-data.
        height, width: The size of the image.
        skips_blank: Also avoid blank patches, as training on crops did.
        patches_per_axis: The maximum number of rows, and of columns.
    """

    def list_starts(side: int, max_count: int) -> list[int]:
        count = min(max(side // _PATCH_SIDE, 1), max_count)
        return torch.linspace(0, max(side - _PATCH_SIDE, 0), count).long().tolist()

    def read_grid(max_count: int) -> list[Any]:
        starts = itertools.product(list_starts(height, max_count), list_starts(width, max_count))
        return [read_patch(Region(top, left, _PATCH_SIDE, _PATCH_SIDE)) for top, left in starts]

    def is_usable(patch: np.ndarray | None) -> bool:
        return patch is not None and not (skips_blank and is_blank(patch))

    patches, column_count = read_grid(patches_per_axis), len(list_starts(width, patches_per_axis))
    if not all(map(is_usable, patches)):
        patches = [patch for patch in read_grid(_SEARCH_DENSITY * patches_per_axis) if patch is not None]
        if not (patches := list(filter(is_usable, patches)) or patches):
            return None
        column_count = min(math.isqrt(len(patches)), patches_per_axis)
        patches = [patches[index] for index in np.linspace(0, len(patches) - 1, column_count**2).round().astype(int)]
    return np.vstack([np.hstack(row) for row in itertools.batched(patches, column_count)])


@contextmanager
def share_context(generator: Any, translate: Translate, mosaic: np.ndarray | None) -> Iterator[None]:
    """Fix the statistics of each InstanceNorm, and each layer's `context`, to those of (h, w, C) `mosaic`, if any.

    A layer opts in with the attribute `context_fn`, as Attention does for its keys and values. With its own statistics
    and context, each tile or slice would get different colors.
    """
    with ExitStack() as stack:
        if mosaic is not None:
            for layer in generator.modules():
                if isinstance(layer, InstanceNorm):
                    statistics_fn = _cache_first_result(compute_instance_statistics)
                    stack.enter_context(override_attribute(layer, "statistics_fn", statistics_fn))
                elif hasattr(layer, "context_fn"):
                    stack.enter_context(override_attribute(layer, "context_fn", _cache_first_result(layer.context)))
            with torch.compiler.set_stance("force_eager"):
                translate(torch.from_numpy(mosaic).permute(2, 0, 1))
        yield


def _cache_first_result(function: Callable[..., Any]) -> Callable[..., Any]:
    results: list[Any] = []

    def get_first_result(*args: Any) -> Any:
        if not results:
            results.append(function(*args))
        return results[0]

    return get_first_result
