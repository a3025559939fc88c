"""Separable linear resampling: reflection padding, antialiased halving and bilinear doubling, and their adjoints.

Each output row or column is a weighted sum of a few input rows or columns. One kernel reads those from tables.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from i2i_zoo.ops.cuda.operators import allocate_map, convert_to_channels_last, get_autocast_dtype

_TILE_SIZE = 2048


@triton.jit(do_not_specialize=["height", "width", "output_height", "output_width"])
def _gather_taps(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    columns_ptr: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    output_height: tl.tensor,
    output_width: tl.tensor,
    channel_count: tl.tensor,
    TAPS: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """A table has the shape (output side, TAPS, 2), and holds each tap's input index and weight."""
    block_count = tl.cdiv(output_height * output_width, PIXELS)
    image = (tl.program_id(0) // block_count).to(tl.int64)
    pixels = tl.program_id(0) % block_count * PIXELS + tl.arange(0, PIXELS)[:, None]
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    inside = pixels < output_height * output_width
    mask = inside & (channels < channel_count)
    rows_ptr += pixels // output_width * 2 * TAPS
    columns_ptr += pixels % output_width * 2 * TAPS
    x_ptr += image * height * width * channel_count
    total = tl.zeros([PIXELS, CHANNELS], tl.float32)
    for i in tl.static_range(TAPS):
        row, row_weight = tl.load(rows_ptr + 2 * i, inside, 0.0), tl.load(rows_ptr + 2 * i + 1, inside, 0.0)
        for j in tl.static_range(TAPS):
            column = tl.load(columns_ptr + 2 * j, inside, 0.0)
            weight = row_weight * tl.load(columns_ptr + 2 * j + 1, inside, 0.0)
            offsets = (row.to(tl.int32) * width + column.to(tl.int32)) * channel_count + channels
            total += weight * tl.load(x_ptr + offsets, mask & (weight != 0), 0.0).to(tl.float32)
    tl.store(y_ptr + (image * output_height * output_width + pixels) * channel_count + channels, total, mask)


def _list_taps(mode: str, side: int, padding: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the input index and the weight of each output position's taps, both (output side, taps)."""
    if mode == "bilinear":
        positions = np.arange(2 * side)[:, None]
        indices, weights = (positions + np.array([0, 2]) * (positions % 2 * 2 - 1)) // 2, [0.75, 0.25]
        indices = indices.clip(0, side - 1)
    elif mode == "blur":
        padded, weights = np.pad(np.arange(side), 1, "reflect"), [0.25, 0.5, 0.25]
        indices = padded[np.arange(0, side, 2)[:, None] + np.arange(3)]
    else:
        indices, weights = np.pad(np.arange(side), padding, "reflect")[:, None], [1.0]
    return indices, np.broadcast_to(weights, indices.shape)


def _build_table(mode: str, side: int, padding: int, adjoint: bool) -> list[dict[int, float]]:
    indices, weights = _list_taps(mode, side, padding)
    table: list[dict[int, float]] = [{} for _ in range(side if adjoint else len(indices))]
    for (position, _), index, weight in zip(np.ndindex(indices.shape), indices.flat, weights.flat, strict=True):
        taps, key = (table[index], position) if adjoint else (table[position], index)
        taps[key] = taps.get(key, 0) + weight
    return table


# Never evicted, since a CUDA graph keeps the tables' addresses.
@cache
def _get_table(mode: str, side: int, padding: int, adjoint: bool, tap_count: int, device: torch.device) -> Tensor:
    rows = [[*taps.items(), *[(0, 0)] * (tap_count - len(taps))] for taps in _build_table(mode, side, padding, adjoint)]
    return torch.from_numpy(np.array(rows, np.float32)).to(device)


@cache
def _count_taps(mode: str, side: int, padding: int, adjoint: bool) -> int:
    return max(map(len, _build_table(mode, side, padding, adjoint)))


@torch.library.custom_op("i2i_zoo::resample", mutates_args=())
def _resample(x: Tensor, mode: str, padding: int, sides: list[int], adjoint: bool, dtype: torch.dtype) -> Tensor:
    """`sides` are the height and width before the forward resampling, also for the adjoint."""
    tap_count = max(_count_taps(mode, side, padding, adjoint) for side in sides)
    rows, columns = (_get_table(mode, side, padding, adjoint, tap_count, x.device) for side in sides)
    y = allocate_map(x, dtype, (*x.shape[:2], len(rows), len(columns)))
    channels = min(triton.next_power_of_2(x.shape[1]), 64)
    pixels = _TILE_SIZE // max(channels, 16)
    grid = len(x) * triton.cdiv(len(rows) * len(columns), pixels), triton.cdiv(x.shape[1], channels)
    sizes = *x.shape[2:], *y.shape[2:], x.shape[1]
    _gather_taps[grid](convert_to_channels_last(x), y, rows, columns, *sizes, tap_count, pixels, channels)
    return y


def _save_adjoint(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, mode, padding, sides, adjoint, _ = inputs
    ctx.arguments = mode, padding, sides, not adjoint, x.dtype


def _apply_adjoint(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _resample(grad, *ctx.arguments), *[None] * len(ctx.arguments)


_resample.register_autograd(_apply_adjoint, setup_context=_save_adjoint)


def resample_map(x: Tensor, mode: str, padding: int = 0) -> Tensor:
    """Resample NCHW `x`, into autocast's dtype.

    Args:
        mode: "reflect" pads by `padding`; "blur" halves with the filter [1, 2, 1] / 4; "bilinear" doubles.
    """
    return _resample(x, mode, padding, list(x.shape[2:]), False, get_autocast_dtype(x))
