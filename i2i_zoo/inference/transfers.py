"""Moving batches to a device and back, without waiting for a GPU."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def convert_to_tensor(pixels: np.ndarray) -> Tensor:
    """Return (H, W, C) `pixels` as a (C, H, W) tensor, which shares their memory if it is contiguous and writable."""
    return torch.from_numpy(np.require(pixels, requirements=["C", "W"])).permute(2, 0, 1)


def upload_batch(arrays: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """Return `arrays`, which have one shape and dtype, stacked along a new first axis on `device`."""
    is_cuda = device.type == "cuda"
    dtype = getattr(torch, arrays[0].dtype.name)
    batch = torch.empty(len(arrays), *arrays[0].shape, dtype=dtype, pin_memory=is_cuda)
    np.stack(arrays, out=batch.numpy())
    return batch.to(device, non_blocking=is_cuda)


class Download:
    """An asynchronous copy to the host. Any thread may wait for it.

    Args:
        batch: The tensor to copy, with the images along its first axis.
    """

    def __init__(self, batch: Tensor) -> None:
        self._values = batch.to("cpu", non_blocking=batch.is_cuda).numpy()
        # A blocking event makes the waiting threads sleep. By default they would spin.
        self._event = torch.cuda.Event(blocking=True) if batch.is_cuda else None
        if self._event is not None:
            self._event.record(torch.cuda.current_stream(batch.device))

    def wait_for_item(self, index: int) -> np.ndarray:
        """Block until the copy is complete, and return `batch[index]`."""
        if self._event is None:
            return self._values[index]
        self._event.synchronize()
        # A view would keep the whole batch's pinned memory.
        return self._values[index].copy()
