"""Conversions between file values, pixels (uint8 or uint16) and the [-1, 1] signal that networks take."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from i2i_zoo.errors import UserError

# One value for both domains, or the source's followed by the target's.
PerDomain = int | list[int] | tuple[int, int]
WHITE_16 = 65535
MAX_CHANNEL_COUNT = 1024


@dataclass(frozen=True)
class ValueRange:
    """The interval of file values that maps linearly to the signal range [-1, 1].

    Data sets and `Translator` apply the map in two stages, so that caches and batches hold integers:
    `convert_to_pixels` on the host, and then `normalize_pixels` on the device.

    Args:
        low: The file value that maps to -1 (black), or a tuple with one for each band on the last axis.
        high: Likewise for 1 (white). `white_level=4095` is `ValueRange(0, 4095)`.
    """

    low: Any = 0
    high: Any = WHITE_16

    def __post_init__(self) -> None:
        low, high = np.array(self.low), np.array(self.high)
        is_numeric = low.shape == high.shape and low.ndim < 2 and {low.dtype.kind, high.dtype.kind} <= {*"iuf"}
        if not (is_numeric and np.all((-math.inf < low) & (low < high) & (high < math.inf))):
            raise UserError(f"A value range needs finite bounds with low < high, not {self.low} and {self.high}.")

    def normalize(self, values: Tensor) -> Tensor:
        """Map floating-point `values` of any shape to the signal, with scalar bounds. No value is clamped."""
        half_width = (self.high - self.low) / 2
        return values / half_width - (1 + self.low / half_width)

    def denormalize(self, signal: Tensor) -> Tensor:
        """Invert `normalize`. The result is neither rounded nor clamped."""
        half_width = (self.high - self.low) / 2
        return (signal + (1 + self.low / half_width)) * half_width

    def convert_to_pixels(self, values: np.ndarray) -> np.ndarray:
        """Map file `values` to uint16 pixels, with `low` at 0 and `high` at 65535, clamping the rest.

        uint8 arrays are returned unchanged, because 8-bit pictures always span their full range.
        """
        if values.dtype == np.uint8 or (values.dtype == np.uint16 and self == FULL_RANGE):
            return values
        precision = np.result_type(values.dtype, np.float32)
        scale = np.array(WHITE_16 / np.subtract(self.high, self.low), precision)
        return np.rint((values - np.array(self.low, precision)) * scale).clip(0, WHITE_16).astype(np.uint16)

    def convert_to_values(self, pixels: np.ndarray, dtype: Any = np.uint16) -> np.ndarray:
        """Invert `convert_to_pixels`: map uint16 `pixels` to file values of `dtype`. uint8 arrays are unchanged."""
        if pixels.dtype == np.uint8 or (np.dtype(dtype) == np.uint16 and self == FULL_RANGE):
            return pixels
        precision = np.result_type(dtype, np.float32)
        scale = np.array(np.subtract(self.high, self.low) / WHITE_16, precision)
        values = pixels * scale + np.array(self.low, precision)
        if np.issubdtype(dtype, np.integer):
            values = np.rint(values).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
        return values.astype(dtype)


FULL_RANGE = ValueRange()
_PIXEL_RANGES = {torch.uint8: ValueRange(0, 255), torch.uint16: FULL_RANGE}


def normalize_pixels(pixels: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Map uint8 or uint16 `pixels` of any shape to a signal of `dtype` in [-1, 1]."""
    # Divide by 257 first, so that an image gives exactly the same signal at either bit depth.
    levels = pixels.to(dtype) / 257 if pixels.dtype == torch.uint16 else pixels.to(dtype)
    return _PIXEL_RANGES[torch.uint8].normalize(levels)


def denormalize_pixels(signal: Tensor, dtype: torch.dtype = torch.uint8) -> Tensor:
    """Map a `signal` of any shape to pixels of `dtype` (uint8 or uint16), rounding and clamping."""
    pixel_range = _PIXEL_RANGES[dtype]
    return pixel_range.denormalize(signal).round().clamp(0, pixel_range.high).to(dtype)


def convert_to_uint8(pixels: Tensor) -> Tensor:
    """Reduce uint16 `pixels` of any shape to 8 bits. Other dtypes are returned unchanged."""
    return denormalize_pixels(normalize_pixels(pixels)) if pixels.dtype == torch.uint16 else pixels


def convert_channels(images: Tensor, channels: int) -> Tensor:
    """Convert floating-point `images` (N, C, H, W) to (N, `channels`, H, W).

    One channel is repeated, and RGB becomes luma with Pillow's weights. In every other case, each output channel is
    the mean of the input channels that it overlaps, as in adaptive average pooling, so every input channel contributes.
    """
    count = images.shape[1]
    if count == channels:
        return images
    if count == 1:
        return images.expand(-1, channels, -1, -1)
    if (count, channels) == (3, 1):
        red, green, blue = images.split(1, dim=1)
        return 0.299 * red + 0.587 * green + 0.114 * blue
    bounds = [(index * count // channels, -(-(index + 1) * count // channels)) for index in range(channels)]
    return torch.stack([images[:, start:stop].mean(1) for start, stop in bounds], dim=1)


def parse_channel_pair(channels: PerDomain) -> tuple[int, int]:
    """Validate `channels` and return the channel counts of the source and the target."""
    return _parse_pair("channels", channels, MAX_CHANNEL_COUNT)


def parse_white_level_pair(white_level: PerDomain) -> tuple[int, int]:
    """Validate `white_level` and return the white levels of the source and the target."""
    return _parse_pair("white_level", white_level, WHITE_16)


def _parse_pair(parameter: str, value: PerDomain, maximum: int) -> tuple[int, int]:
    pair = tuple(value) if isinstance(value, list | tuple) else (value, value)
    if len(pair) != 2 or any(type(number) is not int or not 1 <= number <= maximum for number in pair):
        raise UserError(f"{parameter} must be from 1 to {maximum}, as one integer or a pair of them, not {value!r}.")
    return pair[0], pair[1]
