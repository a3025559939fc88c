"""Replaying translations as CUDA graphs. Launching a generator's kernels takes longer than running them."""

import threading
import warnings
from collections.abc import Callable, Hashable

from torch import Tensor

from i2i_zoo.runtime.cuda_graphs import CaptureFunction, GraphCache
from i2i_zoo.utils.devices import get_default_device

# Each graph has its own activation memory, so their number and their total pixels are limited.
_MAX_GRAPHS, _MAX_CAPTURED_PIXELS = 8, 3 * 1024 * 1024


class CUDAGraphCalls:
    """Calls functions of NCHW images and other tensors, and replays those that recur with the same shapes.

    Args:
        capture_fn: Captures one call.
    """

    def __init__(self, capture_fn: CaptureFunction) -> None:
        self.cache = GraphCache(capture_fn, warnings.warn)
        self.lock = threading.Lock()

    def __call__(self, name: Hashable, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Return `function(*inputs)`. Functions with the same `name` must be equivalent."""
        key = name, *((x.shape, x.dtype) for x in inputs)
        with self.lock:
            if self.cache.should_capture(key) and self._can_add_graph(inputs[0]):
                self.cache.capture_graph(key, function, inputs, inputs[0].device)
            if key in self.cache.graphs:
                return self.cache.replay_graph(key, inputs).clone()
            self.cache.eager_counts[key] += 1
            return self.cache.run_eagerly(function, *inputs)

    def _can_add_graph(self, images: Tensor) -> bool:
        batches = [images, *(graph.inputs[0] for graph in self.cache.graphs.values())]
        pixel_count = sum(batch.numel() // batch.shape[1] for batch in batches)
        # A graph captures only the kernels of the current device.
        is_current_device = images.device == get_default_device()
        return pixel_count <= _MAX_CAPTURED_PIXELS and len(batches) <= _MAX_GRAPHS and is_current_device
