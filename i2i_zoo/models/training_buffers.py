"""The state that a method keeps between steps, apart from its weights."""

from typing import Any

import torch
from torch import Tensor, nn

from i2i_zoo.errors import check_count


class Memory(nn.Module):
    """Per-process training state. Resuming restores it, but it is not part of the `state_dict`.

    Args:
        tensors: The initial value of each buffer, by attribute name.
    """

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor, persistent=False)


def get_memory_state(model: nn.Module) -> dict[str, Tensor]:
    """Return the buffers of every `Memory` in `model`, on the CPU, by dotted name."""
    memories = [(name, module) for name, module in model.named_modules() if isinstance(module, Memory)]
    return {key: value.cpu() for name, memory in memories for key, value in memory.named_buffers(name)}


def load_memory_state(model: nn.Module, state: dict[str, Any]) -> None:
    """Copy `state`, which `get_memory_state` returned, into `model`. A buffer takes the stored shape."""
    for key, value in state.items():
        owner, _, name = key.rpartition(".")
        setattr(model.get_submodule(owner), name, value.to(model.get_buffer(key), copy=True))


class ImagePool(Memory):
    """A history of generated images for a discriminator (Shrivastava et al., 2017).

    Once the pool is full, each new image is swapped for a stored one with probability 0.5.

    Args:
        size: The number of stored images. 0 disables the pool.
    """

    images: Tensor
    seen: Tensor

    def __init__(self, size: int = 50) -> None:
        super().__init__(images=torch.empty(0), seen=torch.zeros(1, dtype=torch.long))
        check_count("pool_size", size, minimum=0)
        self.size = size

    def forward(self, fakes: Tensor) -> Tensor:
        """Return `fakes` (N, C, H, W) detached, with some replaced by stored images."""
        fakes = fakes.detach()
        if not self.size:
            return fakes
        if self.images.shape[1:] != fakes.shape[1:]:
            self.images, self.seen = fakes.new_zeros(self.size, *fakes.shape[1:]), torch.zeros_like(self.seen)
        selected = []
        # Every choice is a tensor operation, so that the host never synchronizes with the device.
        for fake, draw in zip(
            fakes.split(1), torch.randint(2 * self.size, (len(fakes), 1), device=fakes.device), strict=True
        ):
            is_filling, should_swap = self.seen < self.size, draw < self.size
            slot = torch.where(is_filling, self.seen, draw % self.size)
            stored = self.images.index_select(0, slot)
            selected.append(torch.where(should_swap & ~is_filling, stored, fake))
            self.images.index_copy_(0, slot, torch.where(should_swap | is_filling, fake, stored))
            self.seen += 1
        return torch.cat(selected)


class RecentMean(Memory):
    """The mean of the last `window` values, where values before the first count as 1."""

    values: Tensor

    def __init__(self, window: int) -> None:
        super().__init__(values=torch.ones(window))

    def forward(self, value: Tensor) -> Tensor:
        """Append the scalar `value`, and return the new mean."""
        # A non-finite value is skipped, since it would make the mean non-finite for `window` steps.
        self.values.copy_(
            torch.where(value.isfinite(), torch.cat([self.values[1:], value.detach()[None]]), self.values)
        )
        return self.values.mean()
