"""Random numbers as a function of the seed and a position in the run, so that resuming needs no generator state."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from numbers import Integral

import numpy as np
import torch

from i2i_zoo.errors import UserError
from i2i_zoo.utils.devices import get_selected_device


class Stream(IntEnum):
    """The independent random streams that are derived from one seed."""

    WEIGHTS = 0
    ORDER = 1
    ITEM = 2
    STEP = 3
    EVALUATION = 4


def derive_seed(seed: int, stream: Stream, *position: int) -> list[int]:
    """Return two 32-bit integers determined by `seed`, `stream` and a `position` such as the step and the rank."""
    return np.random.SeedSequence([seed, stream, *position]).generate_state(2).tolist()


def seed_global_generators(seed: int, stream: Stream, *position: int) -> None:
    """Seed the global generators of Python, NumPy and torch, on the CPU and the device in use, from `derive_seed`."""
    high, low = derive_seed(seed, stream, *position)
    combined = high << 32 | low
    random.seed(combined)
    np.random.seed([high, low])
    torch.default_generator.manual_seed(combined)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(combined)
    # Items are computed on the CPU, often in worker processes that must not initialize Metal.
    if stream != Stream.ITEM and (device := get_selected_device()) is not None and device.type == "mps":
        torch.mps.manual_seed(combined)


@contextmanager
def restore_random_state() -> Iterator[None]:
    """Restore the global CPU generators of Python, NumPy and torch on exit, so that the same draws follow again."""
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)


def check_seed(seed: int) -> None:
    """Raise `UserError` unless `seed` fits in 32 bits. torch's CPU generator ignores any higher bits."""
    if not isinstance(seed, Integral) or not 0 <= seed < 2**32:
        raise UserError(f"The seed must be an integer from 0 to 2**32 - 1, not {seed!r}.")
