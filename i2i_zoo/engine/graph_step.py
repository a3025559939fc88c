"""Running a whole training step, with its optimizers, as a CUDA graph."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

from i2i_zoo.engine.optim import StepResult, run_train_step, stack_scalars
from i2i_zoo.models import Method
from i2i_zoo.runtime.change_tracking import Snapshot
from i2i_zoo.runtime.cuda_graphs import CaptureFunction, GraphCache
from i2i_zoo.runtime.iteration import Condition, ObservedIteration, SymbolicIteration, can_recur

_MAX_CHANGES = 20
# Each graph has its own activation memory.
_MAX_BRANCHES = 16
# torch's own attributes of a module, apart from the two that a step might set.
_TORCH_ATTRIBUTES = vars(torch.nn.Module()).keys() - {"training", "_buffers"}


class CUDAGraphTrainStep:
    """Runs steps as `run_train_step` does, by replaying graphs. If it cannot, it logs why and runs them eagerly.

    There is a graph for each set of branches that the step takes on its `iteration`. All are freed when an attribute
    of a module or an optimizer changes, or the shape of the batch does.

    Args:
        model, optimizers: As for `run_train_step`.
        log_fn, capture_fn: As for `GraphCache`.
        create_context: Returns the context, such as autocast, in which a step runs or is captured.
    """

    def __init__(
        self,
        model: Method,
        optimizers: Any,
        log_fn: Callable[[str], None],
        capture_fn: CaptureFunction,
        create_context: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.model, self.optimizers, self.create_context = model, optimizers, create_context
        self.cache, self.device = GraphCache(capture_fn, log_fn), next(model.parameters()).device
        self.groups = [group for wrapper in optimizers.values() for group in wrapper.optimizer.param_groups]
        # The graphs read each group's learning rate from the device.
        self.lr_tensors = [torch.zeros((), dtype=torch.float32, device=self.device) for _ in self.groups]
        self.lr_values = [0.0] * len(self.groups)
        self.snapshot, self.change_count = self._take_snapshot(), 0
        self.batch_layout: list[Any] = []
        if not all(wrapper.is_capturable for wrapper in optimizers.values()):
            self.cache.disable_capture("an optimizer is not a fused Adam, or accumulates gradients")

    def __call__(self, batch: Mapping[str, Any], iteration: int) -> StepResult:
        tensors = {name: x for name, x in batch.items() if isinstance(x, Tensor)}
        key = self._find_key(tensors, iteration) if self.cache.is_enabled else None
        if key is not None and self.cache.should_capture(key):
            self._capture_step(key, tensors, iteration)
        if key in self.cache.graphs:
            return self._replay_step(key, tensors)
        conditions: list[Condition] = []
        result = self.cache.run_eagerly(self._run_step, batch, ObservedIteration(iteration, conditions))
        if self.cache.is_enabled:
            self.cache.eager_counts[tuple(conditions)] += 1
        return result

    def _run_step(self, batch: Mapping[str, Any], iteration: Any) -> StepResult:
        with self.create_context():
            return run_train_step(self.model, self.optimizers, batch, iteration)

    def _take_snapshot(self) -> Snapshot:
        roots = [(vars(module), _TORCH_ATTRIBUTES) for module in self.model.modules()]
        return Snapshot(roots + [(group, {"lr", "params"}) for group in self.groups])

    def _find_key(self, tensors: Mapping[str, Tensor], iteration: int) -> tuple[Condition, ...] | None:
        """Remove outdated graphs, and return the conditions of an earlier step that `iteration` meets, if any."""
        layout = [(name, x.shape, x.dtype) for name, x in tensors.items()]
        if has_changed := layout != self.batch_layout or self.snapshot.has_changed():
            self.snapshot, self.batch_layout = self._take_snapshot(), layout
            self.change_count += 1
        keys: list[Any] = list(self.cache.eager_counts)
        if self.change_count > _MAX_CHANGES or len(keys) > _MAX_BRANCHES:
            self.cache.disable_capture("the step keeps changing")
            return None
        matching_key = None
        for key in keys:
            if has_changed or not can_recur(key, iteration):
                self.cache.remove_key(key)
            elif all(condition.holds_for(iteration) for condition in key):
                matching_key = key
        return matching_key

    def _capture_step(self, key: tuple[Condition, ...], tensors: Mapping[str, Tensor], iteration: int) -> None:
        def run_step(*inputs: Tensor) -> tuple[StepResult, Tensor]:
            result = self._run_step(dict(zip(tensors, inputs, strict=True)), SymbolicIteration(iteration, []))
            return result, stack_scalars([*result.losses.values(), *result.norms.values()])

        with self._use_lr_tensors():
            self.cache.capture_graph(key, run_step, list(tensors.values()), self.device)
        # A capture that failed may have left gradients that were never computed.
        for wrapper in self.optimizers.values() if key not in self.cache.graphs else ():
            wrapper.zero_grad()

    @contextmanager
    def _use_lr_tensors(self) -> Iterator[None]:
        """Give the optimizers `lr_tensors` inside this context. The schedulers need floats outside it."""
        originals = [{name: group[name] for name in ("lr", "capturable")} for group in self.groups]
        for group, lr in zip(self.groups, self.lr_tensors, strict=True):
            group.update(lr=lr, capturable=True)
        try:
            yield
        finally:
            for group, original in zip(self.groups, originals, strict=True):
                group.update(original)

    def _replay_step(self, key: Any, tensors: Mapping[str, Tensor]) -> StepResult:
        if (lr_values := [group["lr"] for group in self.groups]) != self.lr_values:
            self.lr_values = lr_values
            for tensor, value in zip(self.lr_tensors, lr_values, strict=True):
                tensor.fill_(value)
        result, stacked_values = self.cache.replay_graph(key, list(tensors.values()))
        # A copy, since the log and the non-finite monitor keep the values over the next replays.
        values = iter(stacked_values.clone().unbind())
        return StepResult(*({name: next(values) for name in names} for names in result))
