"""Stride-1 convolutions between an image's few channels and a feature map, for which cuDNN's tiles are mostly padding.

`taps` has the shape (size, size, narrow channels, wide channels). Widening is a matrix product over gathered patches.
Narrowing is one for each kernel row, with a column for each kernel column and channel, and then a shifted sum.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from i2i_zoo.ops.cuda.operators import allocate_map, convert_to_channels_last, get_autocast_dtype, register_backward

PIXELS, ENTRIES, MAX_SIZE, MAX_NARROW = tl.constexpr(128), tl.constexpr(32), tl.constexpr(8), tl.constexpr(4)
_MIN_WIDE, _MAX_WIDE, _GRADIENT_SPLITS = 16, 64, 256
# With more stages, float32 tiles would nearly fill the shared memory of a consumer GPU.
_STAGE_COUNT = 2
_SIDES = ["height", "width", "wide_height", "wide_width", "padding"]


@triton.jit
def _gather_patches(
    narrow_ptr: tl.tensor,
    pixels: tl.tensor,
    entries: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    wide_height: tl.tensor,
    wide_width: tl.tensor,
    padding: tl.tensor,
    SIZE: tl.constexpr,
    NARROW: tl.constexpr,
) -> Any:
    """(pixels, entries) values of the flattened patches under the wide map's `pixels`, which run over all images."""
    top, left = pixels // wide_width % wide_height - padding, pixels % wide_width - padding
    corners = (pixels // (wide_width * wide_height) * height + top) * width + left
    down, across = entries // (SIZE * NARROW), entries // NARROW % SIZE
    rows, columns = top[:, None] + down[None, :], left[:, None] + across[None, :]
    mask = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width) & (down < SIZE)[None, :]
    offsets = (corners * NARROW)[:, None] + ((down * width + across) * NARROW + entries % NARROW)[None, :]
    return tl.load(narrow_ptr + offsets, mask, 0.0)


@triton.jit(do_not_specialize=[*_SIDES, "pixel_count"])
def _widen_tile(
    narrow_ptr: tl.tensor,
    taps_ptr: tl.tensor,
    wide_ptr: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    wide_height: tl.tensor,
    wide_width: tl.tensor,
    padding: tl.tensor,
    pixel_count: tl.tensor,
    channel_count: tl.tensor,
    SIZE: tl.constexpr,
    NARROW: tl.constexpr,
    WIDE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    pixels, channels = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS), tl.arange(0, WIDE)[None, :]
    clamped, total = tl.minimum(pixels, pixel_count - 1), tl.zeros([PIXELS, WIDE], tl.float32)
    for first in range(0, SIZE * SIZE * NARROW, ENTRIES):
        entries = first + tl.arange(0, ENTRIES)
        patches = _gather_patches(
            narrow_ptr, clamped, entries, height, width, wide_height, wide_width, padding, SIZE, NARROW
        )
        mask = (entries < SIZE * SIZE * NARROW)[:, None] & (channels < channel_count)
        taps = tl.load(taps_ptr + entries[:, None] * channel_count + channels, mask, 0.0)
        total = tl.dot(patches.to(taps.dtype), taps, total, input_precision=PRECISION)
    mask = (pixels < pixel_count)[:, None] & (channels < channel_count)
    tl.store(wide_ptr + pixels.to(tl.int64)[:, None] * channel_count + channels, total, mask)


@triton.jit(do_not_specialize=[*_SIDES, "pixel_count"])
def _correlate_tiles(
    narrow_ptr: tl.tensor,
    wide_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    wide_height: tl.tensor,
    wide_width: tl.tensor,
    padding: tl.tensor,
    pixel_count: tl.tensor,
    channel_count: tl.tensor,
    SIZE: tl.constexpr,
    NARROW: tl.constexpr,
    WIDE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Write each split's sums of the patches times the wide map: the gradient of a widening's taps."""
    entries, channels = tl.program_id(0) * ENTRIES + tl.arange(0, ENTRIES), tl.arange(0, WIDE)
    total = tl.zeros([WIDE, ENTRIES], tl.float32)
    for first in range(tl.program_id(1) * PIXELS, pixel_count, tl.num_programs(1) * PIXELS):
        pixels = first + tl.arange(0, PIXELS)
        clamped = tl.minimum(pixels, pixel_count - 1)
        patches = _gather_patches(
            narrow_ptr, clamped, entries, height, width, wide_height, wide_width, padding, SIZE, NARROW
        )
        mask = (pixels < pixel_count)[:, None] & (channels < channel_count)[None, :]
        wide = tl.load(wide_ptr + pixels.to(tl.int64)[:, None] * channel_count + channels[None, :], mask, 0.0)
        total = tl.dot(tl.trans(wide), patches.to(wide.dtype), total, input_precision=PRECISION)
    offsets = (tl.program_id(1) * SIZE * SIZE * NARROW + entries[None, :]) * channel_count + channels[:, None]
    tl.store(sums_ptr + offsets, total, (entries < SIZE * SIZE * NARROW)[None, :] & (channels < channel_count)[:, None])


@triton.jit(do_not_specialize=[*_SIDES, "pixel_count"])
def _narrow_tile(
    wide_ptr: tl.tensor,
    taps_ptr: tl.tensor,
    narrow_ptr: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    wide_height: tl.tensor,
    wide_width: tl.tensor,
    padding: tl.tensor,
    pixel_count: tl.tensor,
    channel_count: tl.tensor,
    SIZE: tl.constexpr,
    NARROW: tl.constexpr,
    WIDE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """The pixels run over the output's rows, each extended by SIZE - 1. Tiles overlap by as much."""
    steps, slots, channels = tl.arange(0, PIXELS), tl.arange(0, MAX_SIZE * MAX_NARROW), tl.arange(0, WIDE)[None, :]
    pixels = tl.program_id(0) * (PIXELS - SIZE + 1) + steps
    line, column = pixels // (width + SIZE - 1), pixels % (width + SIZE - 1)
    top, left = line % height - padding, column - padding
    is_inside = (pixels < pixel_count) & (left >= 0) & (left < wide_width)
    wide_ptr += (((line // height).to(tl.int64) * wide_height + top) * wide_width + left)[:, None] * channel_count
    taps_ptr += (slots // MAX_NARROW * NARROW + slots % MAX_NARROW)[:, None] * channel_count + channels
    tap_mask = ((slots // MAX_NARROW < SIZE) & (slots % MAX_NARROW < NARROW))[:, None] & (channels < channel_count)
    total = tl.zeros([PIXELS, MAX_SIZE * MAX_NARROW], tl.float32)
    for down in range(SIZE):
        mask = (is_inside & (top + down >= 0) & (top + down < wide_height))[:, None] & (channels < channel_count)
        wide = tl.load(wide_ptr + down * wide_width * channel_count + channels, mask, 0.0)
        taps = tl.load(taps_ptr + down * SIZE * NARROW * channel_count, tap_mask, 0.0)
        total = tl.dot(wide.to(taps.dtype), tl.trans(taps), total, input_precision=PRECISION)
    total = tl.gather(total, tl.minimum(steps[:, None] + slots[None, :] // MAX_NARROW, PIXELS - 1), 0)
    outputs = tl.arange(0, MAX_NARROW)[None, :]
    mask = ((pixels < pixel_count) & (column < width) & (steps <= PIXELS - SIZE))[:, None] & (outputs < NARROW)
    pointers = narrow_ptr + (line * width + column)[:, None] * NARROW + outputs
    tl.store(pointers, tl.sum(tl.reshape(total, [PIXELS, MAX_SIZE, MAX_NARROW]), 1), mask)


def _list_sizes(narrow: Tensor, wide: Tensor, size: int, padding: int, pixel_count: int) -> tuple[Any, ...]:
    """Return the kernels' arguments from `height` onwards."""
    precision = "tf32" if torch.backends.cudnn.allow_tf32 else "ieee"
    constants = size, narrow.shape[1], triton.next_power_of_2(wide.shape[1]), precision
    return *narrow.shape[2:], *wide.shape[2:], padding, pixel_count, wide.shape[1], *constants


@torch.library.custom_op("i2i_zoo::image_conv", mutates_args=())
def _convolve(x: Tensor, taps: Tensor, padding: int, dtype: torch.dtype) -> Tensor:
    """The products are in the dtype of `taps`, and the result in `dtype`."""
    x, taps, size, is_widening = convert_to_channels_last(x), taps.contiguous(), len(taps), x.shape[1] == taps.shape[2]
    height, width = (side + 2 * padding - size + 1 for side in x.shape[2:])
    y = allocate_map(x, dtype, (len(x), taps.shape[3 if is_widening else 2], height, width))
    if is_widening:
        pixel_count = len(x) * height * width
        grid = (triton.cdiv(pixel_count, PIXELS.value),)
        _widen_tile[grid](x, taps, y, *_list_sizes(x, y, size, padding, pixel_count), num_stages=_STAGE_COUNT)
    else:
        pixel_count = len(x) * height * (width + size - 1)
        grid = (triton.cdiv(pixel_count, PIXELS.value - size + 1),)
        _narrow_tile[grid](x, taps, y, *_list_sizes(y, x, size, padding, pixel_count), num_stages=_STAGE_COUNT)
    return y


@torch.library.custom_op("i2i_zoo::image_conv_weight_gradient", mutates_args=())
def _correlate(narrow: Tensor, wide: Tensor, size: int, padding: int) -> Tensor:
    pixel_count = wide.numel() // wide.shape[1]
    split_count = min(triton.cdiv(pixel_count, PIXELS.value), _GRADIENT_SPLITS)
    sums = wide.new_empty(split_count, size, size, narrow.shape[1], wide.shape[1], dtype=torch.float32)
    grid = triton.cdiv(size * size * narrow.shape[1], ENTRIES.value), split_count
    sizes = _list_sizes(narrow, wide, size, padding, pixel_count)
    _correlate_tiles[grid](
        convert_to_channels_last(narrow), convert_to_channels_last(wide), sums, *sizes, num_stages=_STAGE_COUNT
    )
    return sums.sum(0)


def _compute_gradients(grad: Tensor, needed: Sequence[bool], *arguments: Any) -> Sequence[Tensor | None]:
    x, taps, padding, _ = arguments
    size, grad = len(taps), convert_to_channels_last(grad)
    x_grad = _convolve(grad, taps.flip(0, 1), size - 1 - padding, x.dtype) if needed[0] else None
    if not needed[1]:
        return [x_grad]
    if x.shape[1] == taps.shape[2]:
        return x_grad, _correlate(x, grad, size, padding)
    return x_grad, _correlate(grad, x, size, size - 1 - padding).flip(0, 1)


def _convolve_reference(x: Tensor, taps: Tensor, padding: int, dtype: torch.dtype) -> Tensor:
    weight = taps.permute(3, 2, 0, 1) if x.shape[1] == taps.shape[2] else taps.permute(2, 3, 0, 1)
    return F.conv2d(x.to(taps.dtype), weight, padding=padding).to(dtype)


register_backward(_convolve, _compute_gradients, _convolve_reference)


def supports_image_conv(x: Tensor, weight: Tensor) -> bool:
    """Whether `convolve_image` takes NCHW `x` and `weight`. It indexes the pixels of a whole batch with 32 bits."""
    narrow, wide = sorted(weight.shape[:2])
    fits = narrow <= MAX_NARROW.value and _MIN_WIDE <= wide <= _MAX_WIDE and weight.shape[2] <= MAX_SIZE.value
    return fits and x.numel() // x.shape[1] <= 2**27


def convolve_image(x: Tensor, weight: Tensor, padding: int) -> Tensor:
    """Return `F.conv2d` with no bias, in autocast's dtype or else that of `weight`. `x` may have a narrower dtype."""
    dtype = get_autocast_dtype(weight)
    taps = weight.permute(2, 3, 1, 0) if weight.shape[0] > weight.shape[1] else weight.permute(2, 3, 0, 1)
    return _convolve(x, taps.to(dtype, memory_format=torch.contiguous_format), padding, dtype)
