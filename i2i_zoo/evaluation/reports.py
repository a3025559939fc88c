"""Sample grids and tables of results."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from i2i_zoo.data.arrays import IMAGE_CHANNEL_COUNTS, convert_to_pil
from i2i_zoo.errors import UserError
from i2i_zoo.structures.pixels import convert_channels, convert_to_uint8, denormalize_pixels, normalize_pixels

_GAP, _LABEL_WIDTH, _MIN_CELL_SIZE, _MAX_CELL_SIZE = 4, 88, 128, 512


def check_rgb_bands(rgb_bands: Any, channels: int) -> list[int]:
    """Return `rgb_bands` as a list, or raise `UserError` unless it has three indices below `channels`."""
    if len(rgb_bands) != 3 or any(type(index) is not int or not 0 <= index < channels for index in rgb_bands):
        raise UserError(f"rgb_bands must be three band indices from 0 to {channels - 1}, not {rgb_bands!r}.")
    return list(rgb_bands)


def convert_to_array(pixels: Tensor, rgb_bands: Sequence[int] | None = None) -> np.ndarray:
    """Convert (C, H, W) `pixels` to a uint8 (H, W, 1 or 3) array for display.

    Other channel counts become RGB: from the indices `rgb_bands` if they exist, and otherwise by `convert_channels`.
    """
    if len(pixels) not in IMAGE_CHANNEL_COUNTS and rgb_bands and max(rgb_bands) < len(pixels):
        pixels = convert_to_uint8(pixels)[list(rgb_bands)]
    elif len(pixels) not in IMAGE_CHANNEL_COUNTS:
        pixels = denormalize_pixels(convert_channels(normalize_pixels(pixels)[None], 3)[0])
    return convert_to_uint8(pixels).permute(1, 2, 0).cpu().numpy()


def select_evenly_spaced(count: int, total: int) -> list[int]:
    """Return at most `count` evenly spaced indices from `range(total)`."""
    return np.linspace(0, total - 1, min(count, total)).round().astype(int).tolist()


def render_sample_grid(rows: Mapping[str, Sequence[Tensor]], rgb_bands: Sequence[int] | None = None) -> np.ndarray:
    """Render labeled `rows` of (C, H, W) pixels as a uint8 (H, W, 3) array, in cells of 128 to 512 pixels."""
    side = max(max(pixels.shape[1:]) for row in rows.values() for pixels in row)
    cell = min(side * -(-_MIN_CELL_SIZE // side), _MAX_CELL_SIZE)
    pitch = cell + _GAP
    lines = (line for label in rows for line in label.split("\n"))
    margin = max(_LABEL_WIDTH, round(max(map(ImageFont.load_default(16).getlength, lines))) + 4 * _GAP)
    grid = Image.new("RGB", (margin + pitch * max(map(len, rows.values())), _GAP + pitch * len(rows)), "white")
    for y, (label, row) in enumerate(rows.items()):
        ImageDraw.Draw(grid).text((_GAP * 2, y * pitch + cell // 2), label, "black", font_size=16, anchor="lm")
        for x, pixels in enumerate(row):
            image = convert_to_pil(convert_to_array(pixels, rgb_bands))
            size = (max(image.width * cell // side, 1), max(image.height * cell // side, 1))
            grid.paste(image.resize(size), (margin + x * pitch, _GAP + y * pitch))
    return np.asarray(grid)


def format_markdown_table(rows: Sequence[Mapping[str, object]]) -> str:
    """Return a Markdown table with a column for each key of any of `rows`, padded to align in a terminal."""
    keys = list(dict.fromkeys(key for row in rows for key in row))
    cells = [
        [_escape_markdown(key) for key in keys],
        *([_escape_markdown(format_value(row.get(key, ""))) for key in keys] for row in rows),
    ]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells)


def _escape_markdown(cell: str) -> str:
    # An underscore inside a word is not markup, so it is not escaped.
    printable = "".join(character if character.isprintable() else " " for character in cell)
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable)


def format_value(value: object) -> str:
    """Format a float with 4 significant digits, and any other `value` with `str`."""
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def format_scores(scores: Mapping[str, object]) -> str:
    """Format `scores` as one line of names and values."""
    return "  ".join(f"{name} {format_value(value)}" for name, value in scores.items())
