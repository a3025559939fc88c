"""The description of an image domain."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from i2i_zoo.errors import UserError
from i2i_zoo.structures.pixels import (
    FULL_RANGE,
    WHITE_16,
    PerDomain,
    ValueRange,
    parse_channel_pair,
    parse_white_level_pair,
)

DEFAULT_DOMAIN_NAMES = ("A", "B")
# The config key `value_range`: one setting for both domains, or a pair. A setting is None for detection, [low, high],
# or a result of `DomainSpec.describe_values`.
ValueRanges = Sequence[Any] | Mapping[str, Any] | None
_INTEGER_DTYPE_NAMES = "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"
_DTYPE_NAMES = *_INTEGER_DTYPE_NAMES, "float16", "float32", "float64"


@dataclass(frozen=True)
class DomainSpec:
    """What models, data sets and checkpoints know about one domain.

    Args:
        name: Identifies the domain. The defaults are "A" and "B", as in the direction "AtoB".
        channels: The channel count of its images.
        value_range: The file values that map to [-1, 1].
        has_units: Whether its files hold measurements, such as Hounsfield units. Otherwise they are pictures, and
            `value_range` runs from 0 to the white level of the 16-bit ones.
        dtype: The name of its files' dtype, if it is known.
    """

    name: str
    channels: int = 3
    value_range: ValueRange = FULL_RANGE
    has_units: bool = False
    dtype: str | None = None

    @property
    def white_level(self) -> int:
        """The 16-bit file value that is white in pictures, as configs and checkpoints store it."""
        return WHITE_16 if self.has_units else round(np.max(self.value_range.high))

    @property
    def band_count(self) -> int:
        """The bands of its files: `channels`, or 1 if `value_range` shows that the channels repeat a single band."""
        return len(self.value_range.low) if isinstance(self.value_range.low, tuple) else self.channels

    @property
    def is_8_bit_picture(self) -> bool:
        """Whether its files are uint8 pictures, whose values are the pixels themselves."""
        return self.dtype == "uint8" and not self.has_units

    def describe_values(self) -> dict[str, Any]:
        """Return `dtype` and, with `has_units`, the bounds `low` and `high`, as plain data for a checkpoint."""
        bounds = {key: np.array(getattr(self.value_range, key)).tolist() for key in ("low", "high")}
        return dict(dtype=self.dtype, **(bounds if self.has_units else {}))


def create_domain_specs(
    channels: PerDomain = 3,
    white_level: PerDomain = WHITE_16,
    names: Sequence[str] = DEFAULT_DOMAIN_NAMES,
    value_range: ValueRanges = None,
) -> list[DomainSpec]:
    """Validate a config's per-domain parameters, and return the specs of the source and the target.

    Args:
        channels: The channel count of both domains, or a pair.
        white_level: The 16-bit value that is white in both domains, or a pair.
        names: The names of the two domains.
        value_range: The values that map to [-1, 1], which replace `white_level`.
    """
    parameters = zip(names, parse_channel_pair(channels), parse_white_level_pair(white_level), strict=True)
    specs = [DomainSpec(name, count, ValueRange(0, white)) for name, count, white in parameters]
    return list(map(_apply_value_range, specs, split_value_ranges(value_range)))


def split_value_ranges(value_range: ValueRanges) -> list[Any]:
    """Return the source's and the target's setting in `value_range`."""
    match value_range:
        case [None | [*_] | {}, None | [*_] | {}]:
            return list(value_range)
    return [value_range, value_range]


def _apply_value_range(spec: DomainSpec, setting: Any) -> DomainSpec:
    match setting:
        case None:
            return spec
        case [int() | float() as low, int() | float() as high]:
            return replace(spec, value_range=ValueRange(low, high), has_units=True)
        case {} if {*setting} <= {"dtype"} and setting.get("dtype") in (None, "uint8", "uint16"):
            return replace(spec, dtype=setting.get("dtype"))
        case {"low": low, "high": high, **rest} if {*rest} <= {"dtype"} and rest.get("dtype") in (None, *_DTYPE_NAMES):
            low, high = (tuple(each) if isinstance(each, list) else each for each in (low, high))
            spec = replace(spec, value_range=ValueRange(low, high), has_units=True, dtype=setting.get("dtype"))
            if spec.band_count == spec.channels or (spec.band_count, spec.channels) == (1, 3):
                return spec
    raise UserError(
        f"value_range must be [low, high], or dict(low=..., high=...) with a number for each of the {spec.channels} "
        f"channels, or a pair of those for the two domains, not {setting!r}."
    )


def derive_domain_names(directories: Sequence[str | Path]) -> list[str]:
    """Return the last part of each path, ignoring the parts that all end with: `cat/train` and `dog/train` are named
    `cat` and `dog`. The names are not necessarily distinct.
    """
    paths = [Path(os.path.abspath(os.path.expanduser(each))) for each in directories]
    while len({path.name for path in paths}) == 1 and paths[0].name:
        paths = [path.parent for path in paths]
    return [path.name for path in paths]
