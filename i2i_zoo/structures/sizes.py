"""Image sizes, and rectangles within an image."""

from typing import Any, NamedTuple

from i2i_zoo.errors import UserError, check_count
from i2i_zoo.utils.limits import MAX_IMAGE_SIZE

# The side of a square, or a width followed by a height.
Size = int | list[int] | tuple[int, int]


class Region(NamedTuple):
    """A rectangle of pixels. A part that extends beyond the image's bottom or right edge is ignored."""

    top: int
    left: int
    height: int
    width: int

    @property
    def slices(self) -> tuple[slice, slice]:
        """The index of the region in an (H, W, ...) array."""
        return slice(self.top, self.top + self.height), slice(self.left, self.left + self.width)


def check_size(label: str, size: Any, maximum: int = MAX_IMAGE_SIZE) -> None:
    """Raise `UserError` unless `size` is a `Size` with sides from 1 to `maximum`. `label` names the parameter."""
    if isinstance(size, list | tuple) and len(size) != 2:
        raise UserError(f"{label} must be one integer, or a width and a height, not {size!r}.")
    for side in get_sides(size):
        check_count(label, side, maximum=maximum)


def get_sides(size: Size) -> tuple[int, int]:
    """Return the width and the height of `size`."""
    return (size[0], size[1]) if isinstance(size, list | tuple) else (size, size)


def scale_size(size: Size, ratio: float = 1) -> Size:
    """Return `size` times `ratio`, with sides of at least 1. It is one integer if it is square, and else a list."""
    width, height = (max(round(side * ratio), 1) for side in get_sides(size))
    return width if width == height else [width, height]


def compute_covering_size(width: int, height: int, size: Size) -> tuple[int, int]:
    """Return the smallest width and height, in the aspect ratio of `width` and `height`, that cover `size`."""
    min_width, min_height = get_sides(size)
    numerator, denominator = (min_width, width) if min_width * height >= min_height * width else (min_height, height)
    return width * numerator // denominator, height * numerator // denominator


def format_size(size: Any) -> Any:
    """Return a rectangular `size` as "WIDTHxHEIGHT", and any other value unchanged."""
    return "x".join(map(str, size)) if isinstance(size, list | tuple) else size
