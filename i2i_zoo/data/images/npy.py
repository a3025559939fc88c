"""NumPy arrays, whose axes have no labels."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from i2i_zoo.data.images.checks import ImageError
from i2i_zoo.data.images.raster import ArrayRaster, is_band_last


class UnlabeledRaster(ArrayRaster):
    """An array whose last two axes, apart from the bands, are rows and columns. Any others enumerate slices.

    The bands are last if `is_band_last`, or else before the rows if that axis has the length `channels`.

    Args:
        path, channels: As for `Raster`.
        shape, dtype: Those of the stored array.
        load_fn: Returns the stored array, given `path`.
        suffix: That of the format.
    """

    def __init__(
        self,
        path: Path,
        channels: int,
        shape: Sequence[int],
        dtype: Any,
        load_fn: Callable[[Path], np.ndarray],
        suffix: str,
    ) -> None:
        super().__init__(path, channels)
        if len(shape) < 2:
            raise ImageError(f"an image needs at least two axes, not the shape {tuple(shape)}.")
        is_band_first = len(shape) > 2 and shape[-3] == channels > 1
        self.band_axis = -1 if is_band_last(shape, channels) else -3 if is_band_first else None
        self.load_fn, self.own_suffix = load_fn, suffix
        self.set_shape(self._arrange_axes(np.broadcast_to(0, tuple(shape))).shape, dtype)

    def load_array(self) -> np.ndarray:
        return self._arrange_axes(self.load_fn(self.path))

    def restore_axes(self, array: np.ndarray) -> np.ndarray:
        """Return the (*slice_shape, H, W, C) `array` with its bands where the file has them."""
        if self.band_axis is None:
            return array[..., 0] if array.shape[-1] == 1 else array
        return np.moveaxis(array, -1, self.band_axis)

    def _arrange_axes(self, array: np.ndarray) -> np.ndarray:
        return array[..., None] if self.band_axis is None else np.moveaxis(array, self.band_axis, -1)


def open_npy(path: Path, channels: int) -> UnlabeledRaster:
    """Open the .npy file `path`. It is memory-mapped, and never unpickled."""
    array = _map_array(path)
    return UnlabeledRaster(path, channels, array.shape, array.dtype, _map_array, ".npy")


def _map_array(path: Path) -> np.ndarray:
    return np.load(path, mmap_mode="r", allow_pickle=False)
