"""Capturing calls as CUDA graphs and replaying them, for training and inference.

A replay runs no Python. A call is therefore captured only after it has run eagerly without drawing random numbers on
the host. The caller chooses keys that differ whenever anything else that Python could read differs.
"""

import random
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from i2i_zoo.errors import get_first_line
from i2i_zoo.runtime.stream_scheduling import StreamScheduler

# Eager calls before each capture. They compile kernels, tune cuDNN and create the optimizers' state.
WARM_UP_CALLS = 3
# A step whose tensors take more of the GPU's memory than this is captured on one stream.
_MAX_MEMORY_FRACTION = 0.2
# Takes a function and runs none of its kernels. Returns its result, and a function that runs the kernels to fill it.
CaptureFunction = Callable[[Callable[[], Any]], tuple[Any, Callable[[], None]]]


class CapturedCall(NamedTuple):
    """A graph: `launch` reads `inputs` and writes the tensors in `output`."""

    inputs: list[Tensor]
    output: Any
    launch: Callable[[], None]


class GraphCache:
    """The graphs of some calls, by key.

    Args:
        capture_fn: Captures one call.
        log_fn: Receives one line if the cache disables itself, after which no further call is captured.
    """

    def __init__(self, capture_fn: CaptureFunction, log_fn: Callable[[str], None]) -> None:
        self.capture_fn, self.log_fn = capture_fn, log_fn
        self.graphs: dict[Hashable, CapturedCall] = {}
        self.eager_counts: Counter[Hashable] = Counter()
        self.is_enabled = True

    def run_eagerly[Output](self, function: Callable[..., Output], *arguments: Any) -> Output:
        """Return `function(*arguments)`, and disable the cache if that draws random numbers on the host."""
        if not self.is_enabled:
            return function(*arguments)
        rng_state = get_host_rng_state()
        output = function(*arguments)
        if get_host_rng_state() != rng_state:
            self.disable_capture("random numbers are drawn on the CPU")
        return output

    def should_capture(self, key: Hashable) -> bool:
        """Return whether `key` has no graph, and `eager_counts` shows that its warm-up is complete."""
        return self.is_enabled and key not in self.graphs and self.eager_counts[key] >= WARM_UP_CALLS

    def capture_graph(
        self, key: Hashable, function: Callable[..., Any], inputs: Sequence[Tensor], device: torch.device
    ) -> None:
        """Store a graph of `function`, called on copies of `inputs` on `device`. A failure disables the cache."""
        static_inputs = [x.to(device, copy=True) for x in inputs]
        try:
            self.graphs[key] = CapturedCall(static_inputs, *self.capture_fn(lambda: function(*static_inputs)))
        except Exception as error:  # Any error from a user's step, from CUDA or from the allocator.
            self.disable_capture(f"capture failed: {get_first_line(error)}")

    def replay_graph(self, key: Hashable, inputs: Sequence[Tensor]) -> Any:
        """Run the graph of `key` on `inputs`, and return its output, which the next replay overwrites."""
        graph = self.graphs[key]
        for static_input, x in zip(graph.inputs, inputs, strict=True):
            static_input.copy_(x, non_blocking=True)
        graph.launch()
        return graph.output

    def remove_key(self, key: Hashable) -> None:
        """Free the graph of `key`, if there is one, and forget its warm-up."""
        self.graphs.pop(key, None)
        del self.eager_counts[key]

    def disable_capture(self, reason: str) -> None:
        """Free all graphs, capture no more, and log `reason`."""
        self.is_enabled = False
        self.graphs.clear()
        self.eager_counts.clear()
        self.log_fn(f"Not using CUDA graphs, as {reason}.")


def get_host_rng_state() -> tuple[Any, ...]:
    """Return the states of Python's, NumPy's and torch's global CPU generators, in a form that `==` compares."""
    _, words, *position = np.random.get_state()
    return random.getstate(), bytes(words), position, torch.get_rng_state().numpy().tobytes()  # type: ignore[arg-type]


def capture_cuda_graph(function: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
    """The `CaptureFunction` of the current GPU."""
    graph, generator = torch.cuda.CUDAGraph(), torch.cuda.default_generators[torch.cuda.current_device()]
    generator_state = generator.clone_state()
    # The loader's thread continues to pin memory. torch's default capture stream stays on the first device it ran on.
    capture = torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local")
    try:
        # A failed capture restores neither the current stream nor the generator.
        with torch.cuda.stream(torch.cuda.current_stream()), capture:
            result = function()
    except Exception:
        generator.graphsafe_set_state(generator_state)
        raise
    return result, graph.replay


def schedule_streams(capture_fn: CaptureFunction, stream_count: int) -> CaptureFunction:
    """Return a `CaptureFunction` whose graphs run independent operators on up to `stream_count` streams."""

    def run_scheduled(function: Callable[[], Any]) -> Any:
        # Each stream has its own memory pool. A step as large as this keeps the GPU busy on one stream anyway.
        if torch.cuda.max_memory_allocated() > _MAX_MEMORY_FRACTION * torch.cuda.get_device_properties().total_memory:
            return function()
        # torch returns streams in rotation from a pool of 32, so the capturing stream may be returned again.
        current = torch.cuda.current_stream()
        others = [stream for stream in (torch.cuda.Stream() for _ in range(stream_count)) if stream != current]
        with StreamScheduler([current, *others][:stream_count]):
            return function()

    return lambda function: capture_fn(lambda: run_scheduled(function))


# By device type.
CAPTURE_FUNCTIONS: dict[str, CaptureFunction] = dict(cuda=capture_cuda_graph)
