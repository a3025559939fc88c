"""Collective operations between the processes of a run. With one process, they change nothing."""

import functools
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from mmengine.dist import broadcast, is_distributed
from torch import Tensor, distributed, nn

_host_timeout: timedelta | None = None


def set_host_timeout(timeout: timedelta | None) -> None:
    """Set the `timeout` of the group that `get_host_group` will create. None is torch's default."""
    global _host_timeout
    _host_timeout = timeout


@functools.cache
def get_host_group() -> Any:
    """Return a group of all processes that communicates through main memory, and so does not synchronize a GPU."""
    return distributed.new_group(backend="gloo", timeout=_host_timeout)


def all_reduce_max(value: int) -> int:
    """Return the maximum of every process's `value`, without synchronizing a GPU. All processes must call this."""
    if not is_distributed():
        return value
    tensor = torch.tensor(int(value))
    distributed.all_reduce(tensor, distributed.ReduceOp.MAX, get_host_group())
    return int(tensor)


@torch.no_grad()
def average_gradients(gradients: Sequence[Tensor]) -> None:
    """Replace `gradients` by their means over the processes, in one all-reduce that a CUDA graph can capture."""
    if not (is_distributed() and gradients):
        return
    # Views in memory order, which all ranks share, so that a channels-last gradient is not transposed.
    vectors = [gradient.as_strided((gradient.numel(),), (1,)) for gradient in gradients]
    bucket = torch.cat(vectors)
    distributed.all_reduce(bucket)
    torch._foreach_copy_(vectors, bucket.div_(distributed.get_world_size()).split([len(each) for each in vectors]))


@torch.no_grad()
def broadcast_module_state(rank: int, module: nn.Module, include_parameters: bool = True) -> None:
    """Copy the buffers of `module`, and its parameters if `include_parameters`, from `rank` to every process."""
    for tensor in [*module.buffers(), *(module.parameters() if include_parameters else ())] if is_distributed() else ():
        contiguous = tensor.detach().contiguous()
        broadcast(contiguous, rank)
        tensor.copy_(contiguous)
