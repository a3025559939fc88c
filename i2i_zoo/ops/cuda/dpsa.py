"""ITTR's dual pruned self-attention, from the projected tokens: scoring, selection and cosine attention.

`qkv` has the shape (images, height, width, 3 * heads * head_dim). Program axis 0 runs over images and heads. The few
selected keys fit in one tile, so the softmax takes a single pass.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from i2i_zoo.ops.cuda.operators import register_backward

TOKENS = tl.constexpr(64)
_MAX_KEYS, _MAX_HEAD_DIM, _MAX_SIDE, _BACKWARD_PROGRAMS = 128, 64, 256, 256


@triton.jit
def _index_head(
    tokens: tl.tensor,
    valid: tl.tensor,
    token_count: tl.tensor,
    heads: tl.tensor,
    head_dim: tl.tensor,
    parts: tl.tensor,
    DIM: tl.constexpr,
) -> Any:
    """Offsets and mask of this program's head, in the first of the `parts` that each token holds."""
    image, head, dims = (tl.program_id(0) // heads).to(tl.int64), tl.program_id(0) % heads, tl.arange(0, DIM)[None, :]
    offsets = ((image * token_count + tokens[:, None]) * parts * heads + head) * head_dim + dims
    return offsets, valid[:, None] & (dims < head_dim)


@triton.jit
def _load_unit(pointers: tl.tensor, mask: tl.tensor) -> Any:
    """Rows as unit vectors, and the inverses of their lengths."""
    x = tl.load(pointers, mask, 0.0).to(tl.float32)
    inverse_length = tl.rsqrt(tl.maximum(tl.sum(x * x, 1, keep_dims=True), 1e-24))
    return x * inverse_length, inverse_length


@triton.jit
def _differentiate_unit(grad: tl.tensor, unit: tl.tensor, inverse_length: tl.tensor) -> Any:
    return (grad - unit * tl.sum(grad * unit, 1, keep_dims=True)) * inverse_length


@triton.jit
def _multiply(a: tl.tensor, b: tl.tensor, dtype: tl.constexpr) -> Any:
    return tl.dot(a.to(dtype), b.to(dtype), input_precision="ieee")


@triton.jit(do_not_specialize=["height", "width"])
def _sum_lines(
    qkv_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    heads: tl.tensor,
    head_dim: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """Sum unit vectors along a line. The lines are the rows of the queries, then the keys' rows and columns."""
    line = tl.program_id(1)
    is_column = line >= 2 * height
    start = tl.where(is_column, line - 2 * height, line % height * width)
    stride, length = tl.where(is_column, width, 1), tl.where(is_column, height, width)
    qkv_ptr += tl.where(line < height, 0, 1) * heads * head_dim
    total = tl.zeros([DIM], tl.float32)
    for first in range(0, length, TOKENS):
        steps = first + tl.arange(0, TOKENS)
        offsets, mask = _index_head(start + steps * stride, steps < length, height * width, heads, head_dim, 3, DIM)
        unit, _ = _load_unit(qkv_ptr + offsets, mask)
        total += tl.sum(unit, 0)
    tl.store(sums_ptr + (tl.program_id(0).to(tl.int64) * tl.num_programs(1) + line) * DIM + tl.arange(0, DIM), total)


@triton.jit(do_not_specialize=["height", "width", "rows", "columns"])
def _select_lines(
    sums_ptr: tl.tensor,
    lines_ptr: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    SIDE: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """Write the indices of the best `rows` rows or, in program 1 of axis 1, of the best `columns` columns."""
    axis, lines = tl.program_id(1), tl.arange(0, SIDE)
    length, count = tl.where(axis == 0, height, width), tl.where(axis == 0, rows, columns)
    sums_ptr += (tl.program_id(0).to(tl.int64) * (2 * height + width) + lines[:, None]) * DIM + tl.arange(0, DIM)[
        None, :
    ]
    probe = tl.sum(tl.load(sums_ptr, lines[:, None] < height, 0.0), 0, keep_dims=True)
    scores = tl.sum(probe * tl.load(sums_ptr + (1 + axis) * height * DIM, lines[:, None] < length, 0.0), 1)
    # NaN has no rank, and would leave indices unwritten.
    scores = tl.where(lines < length, tl.where(tl.abs(scores) < 1e30, scores, 0.0), -1e38)
    is_tied = (scores[None, :] == scores[:, None]) & (lines[None, :] < lines[:, None])
    ranks = tl.sum(((scores[None, :] > scores[:, None]) | is_tied).to(tl.int32), 1)
    tl.store(lines_ptr + tl.program_id(0) * (rows + columns) + axis * rows + ranks, lines, ranks < count)


@triton.jit
def _locate_keys(
    lines_ptr: tl.tensor, width: tl.tensor, rows: tl.tensor, columns: tl.tensor, KEYS: tl.constexpr
) -> Any:
    keys = tl.arange(0, KEYS)
    lines_ptr += tl.program_id(0) * (rows + columns)
    valid = keys < rows * columns
    return tl.load(lines_ptr + keys // columns, valid, 0) * width + tl.load(lines_ptr + rows + keys % columns), valid


@triton.jit(do_not_specialize=["token_count", "width", "rows", "columns"])
def _attend_tiles(
    qkv_ptr: tl.tensor,
    lines_ptr: tl.tensor,
    out_ptr: tl.tensor,
    qkv_grad_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    token_count: tl.tensor,
    width: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    heads: tl.tensor,
    head_dim: tl.tensor,
    KEYS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """Write the attention's output to `out_ptr`.

    Given `qkv_grad_ptr`, read the output's gradient from there instead. Then write the queries' gradients, zeros for
    all keys and values, and this program's (2, KEYS, DIM) sums of the selected unit keys' and values' gradients.
    """
    dtype: tl.constexpr = qkv_ptr.dtype.element_ty
    part = heads * head_dim
    selected, is_key = _locate_keys(lines_ptr, width, rows, columns, KEYS)
    key_offsets, key_mask = _index_head(selected, is_key, token_count, heads, head_dim, 3, DIM)
    key, _ = _load_unit(qkv_ptr + part + key_offsets, key_mask)
    key, value = key.to(dtype), tl.load(qkv_ptr + 2 * part + key_offsets, key_mask, 0.0)
    key_grad, value_grad = tl.zeros([KEYS, DIM], tl.float32), tl.zeros([KEYS, DIM], tl.float32)
    for first in range(tl.program_id(1) * TOKENS, token_count, tl.num_programs(1) * TOKENS):
        tokens = first + tl.arange(0, TOKENS)
        offsets, mask = _index_head(tokens, tokens < token_count, token_count, heads, head_dim, 3, DIM)
        out_offsets, _mask = _index_head(tokens, tokens < token_count, token_count, heads, head_dim, 1, DIM)
        query, inverse_length = _load_unit(qkv_ptr + offsets, mask)
        # Cosines cannot overflow, so their softmax needs no maximum.
        weights = tl.where(is_key[None, :], tl.exp(_multiply(query, tl.trans(key), dtype)), 0.0)
        weights *= 1 / tl.sum(weights, 1, keep_dims=True)
        if qkv_grad_ptr is None:
            tl.store(out_ptr + out_offsets, _multiply(weights, value, dtype), mask)
        else:
            grad = tl.load(out_ptr + out_offsets, mask, 0.0)
            logit_grad = _multiply(grad, tl.trans(value), dtype)
            logit_grad = weights * (logit_grad - tl.sum(logit_grad * weights, 1, keep_dims=True))
            value_grad += _multiply(tl.trans(weights.to(dtype)), grad, dtype)
            key_grad += _multiply(tl.trans(logit_grad.to(dtype)), query, dtype)
            query_grad = _differentiate_unit(_multiply(logit_grad, key, dtype), query, inverse_length)
            tl.store(qkv_grad_ptr + offsets, query_grad, mask)
            tl.store(qkv_grad_ptr + part + offsets, tl.zeros([TOKENS, DIM], dtype), mask)
            tl.store(qkv_grad_ptr + 2 * part + offsets, tl.zeros([TOKENS, DIM], dtype), mask)
    if qkv_grad_ptr is not None:
        sums_ptr += (tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * 2 * KEYS * DIM
        sums_ptr += tl.arange(0, KEYS)[:, None] * DIM + tl.arange(0, DIM)[None, :]
        tl.store(sums_ptr, key_grad)
        tl.store(sums_ptr + KEYS * DIM, value_grad)


@triton.jit(do_not_specialize=["token_count", "width", "rows", "columns"])
def _scatter_key_gradients(
    qkv_ptr: tl.tensor,
    lines_ptr: tl.tensor,
    qkv_grad_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    token_count: tl.tensor,
    width: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    heads: tl.tensor,
    head_dim: tl.tensor,
    KEYS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """Write the gradients of the selected keys and values, from (2, KEYS, DIM) sums for each image and head."""
    part = heads * head_dim
    selected, is_key = _locate_keys(lines_ptr, width, rows, columns, KEYS)
    offsets, mask = _index_head(selected, is_key, token_count, heads, head_dim, 3, DIM)
    key, inverse_length = _load_unit(qkv_ptr + part + offsets, mask)
    sums_ptr += (tl.program_id(0).to(tl.int64) * 2 * KEYS + tl.arange(0, KEYS)[:, None]) * DIM + tl.arange(0, DIM)[
        None, :
    ]
    tl.store(qkv_grad_ptr + part + offsets, _differentiate_unit(tl.load(sums_ptr), key, inverse_length), mask)
    tl.store(qkv_grad_ptr + 2 * part + offsets, tl.load(sums_ptr + KEYS * DIM), mask)


def _pad_tile_side(size: int) -> int:
    """`tl.dot` takes sides that are powers of two, and at least 16."""
    return max(triton.next_power_of_2(size), 16)


def _list_sizes(qkv: Tensor, heads: int, rows: int, columns: int) -> tuple[int, ...]:
    """Return the attention kernels' arguments from `token_count` onwards."""
    _, height, width, channel_count = qkv.shape
    head_dim = channel_count // (3 * heads)
    return (
        height * width,
        width,
        rows,
        columns,
        heads,
        head_dim,
        _pad_tile_side(rows * columns),
        _pad_tile_side(head_dim),
    )


@torch.library.custom_op("i2i_zoo::pruned_attention", mutates_args=())
def _attend(qkv: Tensor, heads: int, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    (image_count, height, width, _), sizes = qkv.shape, _list_sizes(qkv, heads, rows, columns)
    head_dim, _, dim = sizes[-3:]
    sums = qkv.new_empty(image_count * heads, 2 * height + width, dim, dtype=torch.float32)
    lines = qkv.new_empty(len(sums), rows + columns, dtype=torch.int32)
    out = qkv.new_empty(image_count, height, width, heads * head_dim)
    _sum_lines[sums.shape[:2]](qkv, sums, height, width, heads, head_dim, dim, num_warps=2)
    side = _pad_tile_side(max(height, width))
    _select_lines[len(sums), 2](sums, lines, height, width, rows, columns, side, dim, num_warps=8)
    _attend_tiles[len(sums), triton.cdiv(height * width, 2 * TOKENS.value)](qkv, lines, out, None, None, *sizes)
    return out, lines


@torch.library.custom_op("i2i_zoo::pruned_attention_backward", mutates_args=())
def _attend_backward(grad: Tensor, qkv: Tensor, heads: int, rows: int, columns: int, lines: Tensor) -> Tensor:
    sizes, qkv_grad = _list_sizes(qkv, heads, rows, columns), torch.empty_like(qkv)
    split_count = min(triton.cdiv(sizes[0], TOKENS.value), triton.cdiv(_BACKWARD_PROGRAMS, len(lines)))
    sums = qkv.new_empty(len(lines), split_count, 2, *sizes[-2:], dtype=torch.float32)
    _attend_tiles[len(lines), split_count](qkv, lines, grad.contiguous(), qkv_grad, sums, *sizes)
    _scatter_key_gradients[(len(lines),)](qkv, lines, qkv_grad, sums.sum(1), *sizes)
    return qkv_grad


def _compute_gradients(grad: Tensor, needed: Sequence[bool], *arguments: Any) -> Sequence[Tensor | None]:
    return [_attend_backward(grad, *arguments)]


def _attend_reference(qkv: Tensor, heads: int, rows: int, columns: int) -> Tensor:
    lines = _attend(qkv.detach(), heads, rows, columns)[1].unflatten(0, (len(qkv), heads)).long()
    selected = (lines[..., :rows, None] * qkv.shape[2] + lines[..., None, rows:]).flatten(2)[..., None]
    query, key, value = qkv.float().flatten(1, 2).unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    key, value = key.take_along_dim(selected, 2), value.take_along_dim(selected, 2)
    out = (F.normalize(query, dim=3) @ F.normalize(key, dim=3).mT).softmax(3) @ value
    return out.transpose(1, 2).reshape(*qkv.shape[:3], -1).to(qkv.dtype)


register_backward(_attend, _compute_gradients, _attend_reference)


def supports_pruned_attention(head_dim: int, key_count: int, longer_side: int) -> bool:
    """Return whether `attend_pruned` handles these sizes. `key_count` is the selected rows times columns."""
    return head_dim <= _MAX_HEAD_DIM and key_count <= _MAX_KEYS and longer_side <= _MAX_SIDE


def attend_pruned(qkv: Tensor, heads: int, rows: int, columns: int) -> Tensor:
    """Return (images, height, width, heads * head_dim): attention to each head's best `rows` and `columns`."""
    return _attend(qkv.contiguous(), heads, rows, columns)[0]
