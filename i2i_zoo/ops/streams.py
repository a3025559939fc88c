"""Running independent parts of a captured step concurrently."""

from collections.abc import Callable, Iterable
from functools import cache

import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode


def map_on_streams[Result](function: Callable[[int], Result], indices: Iterable[int]) -> list[Result]:
    """Return `function(index)` for each of `indices`. In a CUDA graph, each call has its own stream.

    No call may write a tensor that another uses, and tensors that they share must outlive this function.
    """
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    # `StreamScheduler` is a dispatch mode, and assigns the streams itself.
    if not is_capturing or is_in_torch_dispatch_mode():
        return list(map(function, indices))
    main_stream, results = torch.cuda.current_stream(), {}
    for index in indices:
        _get_stream(index).wait_stream(main_stream)
        with torch.cuda.stream(_get_stream(index)):
            results[index] = function(index)
    for index in results:
        main_stream.wait_stream(_get_stream(index))
    return list(results.values())


@cache
def _get_stream(index: int) -> torch.cuda.Stream:
    """Cached, since a backward pass runs on the stream of its forward pass."""
    return torch.cuda.Stream()
