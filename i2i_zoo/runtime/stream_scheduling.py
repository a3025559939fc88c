"""Spreading the operators of a CUDA graph over streams, by their data dependencies.

A step on one stream is a chain of small kernels, each of which leaves part of the GPU idle. Weight gradients, casts,
optimizers, the terms of a loss and a council's members do not depend on each other, and so can overlap.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# The cost model, which only has to rank the streams: microseconds for each kernel, and bytes in a microsecond.
_KERNEL_TIME, _BANDWIDTH = 3.0, 1.5e6
# These libraries launch every kernel through torch's dispatcher, where its dependencies can be seen.
_DISPATCHING_PACKAGES = ("i2i_zoo", "torch", "timm", "mmcv")


class _Operation(NamedTuple):
    """A scheduled operator. `clock` counts, for each lane, the operators that are complete once this one is."""

    lane: int
    clock: tuple[int, ...]
    end_time: float
    event: Any

    def precedes(self, clock: Sequence[int]) -> bool:
        return self.clock[self.lane] <= clock[self.lane]


@dataclass
class _Buffer:
    """One storage: the lane whose stream allocated it, its last writer, and each lane's last access since."""

    owner: int | None = None
    writer: _Operation | None = None
    accesses: dict[int, _Operation] = field(default_factory=dict)


@dataclass
class _Lane:
    """A stream. It retains its storages while other lanes may use them, or the allocator would reuse them at once."""

    stream: Any
    clock: tuple[int, ...]
    end_time: float = 0.0
    retained: dict[int, Any] = field(default_factory=dict)


class StreamScheduler(TorchDispatchMode):
    """Runs each operator on the stream where it can start first, after those whose memory it reads or overwrites.

    Args:
        streams: The current stream, followed by the others.
    """

    def __init__(self, streams: Sequence[Any]) -> None:
        super().__init__()
        self.lanes = [_Lane(stream, (0,) * len(streams)) for stream in streams]
        self.buffers: dict[int, _Buffer] = {}
        self.is_forked = False

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        self._join_streams()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator.is_view or operator.namespace == "profiler":
            return operator(*args, **kwargs)
        if operator.namespace not in ("aten", "i2i_zoo"):
            # A collective, for one, has an order and streams of its own.
            self._join_streams()
            return operator(*args, **kwargs)
        if operator is torch.ops.aten.convolution_backward.default and all(args[-1][:2]):
            # The rest of the backward pass waits for the input's gradient alone.
            input_grad = self._run_operator(operator, (*args[:-1], [True, False, False]), kwargs)[0]
            return input_grad, *self._run_operator(operator, (*args[:-1], [False, *args[-1][1:]]), kwargs)[1:]
        return self._run_operator(operator, args, kwargs)

    def _run_operator(self, operator: Any, args: Any, kwargs: Any) -> Any:
        self._fork_streams()
        inputs, mutated = _find_storages((args, kwargs)), _find_storages(_list_mutated(operator, args, kwargs))
        buffers = {address: self.buffers.setdefault(address, _Buffer()) for address in inputs}
        dependencies = [buffer.writer for buffer in buffers.values() if buffer.writer is not None]
        dependencies += [access for address in mutated for access in buffers[address].accesses.values()]
        index, start_time = self._select_lane(dependencies)
        lane = self.lanes[index]
        for dependency in sorted(dependencies, key=lambda each: -each.end_time):
            if not dependency.precedes(lane.clock):
                lane.stream.wait_event(dependency.event)
                lane.clock = tuple(map(max, lane.clock, dependency.clock))
        for address in list(lane.retained):
            if all(access.precedes(lane.clock) for access in self.buffers[address].accesses.values()):
                del lane.retained[address]

        with torch.cuda.stream(lane.stream):
            result = operator(*args, **kwargs)

        created = {address: storage for address, storage in _find_storages(result).items() if address not in inputs}
        byte_count = sum(storage.nbytes() for storage in (inputs | created).values())
        lane.end_time = start_time + _KERNEL_TIME + byte_count / _BANDWIDTH
        lane.clock = tuple(count + (other == index) for other, count in enumerate(lane.clock))
        operation = _Operation(index, lane.clock, lane.end_time, lane.stream.record_event())
        for address, buffer in buffers.items():
            if address in mutated:
                buffer.writer, buffer.accesses = operation, {}
            buffer.accesses[index] = operation
            if buffer.owner is not None and buffer.owner != index:
                self.lanes[buffer.owner].retained[address] = inputs[address]
        self.buffers |= {address: _Buffer(index, operation, {index: operation}) for address in created}
        return result

    def _select_lane(self, dependencies: Sequence[_Operation]) -> tuple[int, float]:
        """Return the lane on which an operator starts first, and when. A tie goes to the busiest lane."""
        ready_time = max((dependency.end_time for dependency in dependencies), default=0.0)
        ranks = [(max(lane.end_time, ready_time), -lane.end_time, index) for index, lane in enumerate(self.lanes)]
        start_time, _, index = min(ranks)
        return index, start_time

    def _fork_streams(self) -> None:
        if not self.is_forked:
            event, self.is_forked = self.lanes[0].stream.record_event(), True
            for lane in self.lanes[1:]:
                lane.stream.wait_event(event)

    def _join_streams(self) -> None:
        """Make the first stream wait for all others. Nothing earlier is then a dependency."""
        if self.is_forked:
            for lane in self.lanes[1:]:
                self.lanes[0].stream.wait_event(lane.stream.record_event())
        self.is_forked = False
        clock = tuple(lane.clock[index] for index, lane in enumerate(self.lanes))
        end_time = max(lane.end_time for lane in self.lanes)
        for lane in self.lanes:
            lane.clock, lane.end_time, lane.retained = clock, end_time, {}


def _find_storages(values: Any) -> dict[int, Any]:
    storages = (value.untyped_storage() for value in tree_leaves(values) if isinstance(value, Tensor))
    return {storage.data_ptr(): storage for storage in storages if storage.nbytes()}


def _list_mutated(operator: Any, args: Any, kwargs: Any) -> list[Any]:
    parameters = operator._schema.arguments
    arguments = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    # The schemas of the batch norms do not declare that they update their running statistics.
    return [
        arguments.get(parameter.name)
        for parameter in parameters
        if parameter.is_write or parameter.name in ("running_mean", "running_var")
    ]


def is_schedulable(model: nn.Module) -> bool:
    """Whether every kernel of `model` is visible. Another package's module may launch its own, as Triton code does."""
    return all(
        type(module).__module__.partition(".")[0] in _DISPATCHING_PACKAGES
        and not (module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)
        for module in model.modules()
    )
