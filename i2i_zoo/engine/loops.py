"""The training loop."""

from collections.abc import Callable
from functools import partial
from typing import Any

from mmengine.runner import BaseLoop
from torch.utils.data import DataLoader

from i2i_zoo.data.loading import StepSampler, iterate_batches, preload_images
from i2i_zoo.engine.divergence import NonFiniteMonitor
from i2i_zoo.engine.graph_step import CUDAGraphTrainStep
from i2i_zoo.engine.optim import StepResult, run_train_step
from i2i_zoo.errors import UserError, check_count
from i2i_zoo.utils.seeding import Stream, seed_global_generators

# Takes a batch and the number of earlier steps.
StepFunction = Callable[[Any, int], StepResult]


def compute_step_count(sampler: StepSampler, max_iters: int | None = None, max_epochs: float | None = None) -> int:
    """Return the number of steps in a run: `max_iters` or, if that is None, `max_epochs` passes of `sampler`."""
    if max_iters is None:
        if not isinstance(max_epochs, int | float) or max_epochs <= 0:
            raise UserError(f"train_cfg requires max_iters, or a max_epochs above 0, not {max_epochs!r}.")
        max_iters = max(round(max_epochs * sampler.size / (sampler.batch_size * sampler.world_size)), 1)
    check_count("train_cfg.max_iters", max_iters)
    return max_iters


def is_due(step: int, step_count: int, interval: int | None, min_interval: int = 500) -> bool:
    """Return whether a periodic task runs after `step`, counted from 1. It always runs after step `step_count`.

    An `interval` of None is a tenth of `step_count`, clamped between `min_interval` and 5,000.
    """
    return step == step_count or step % (interval or min(max(step_count // 10, min_interval), 5000)) == 0


class TrainLoop(BaseLoop):
    """An iteration-based loop. Unlike mmengine's, it seeds each step, and resumes without reading earlier batches.

    Args:
        runner: The `Runner`.
        dataloader: A loader whose `batch_sampler` is a `StepSampler`.
        max_iters: The number of steps in the whole run.
        val_interval: The steps between validations, as for `is_due`.
    """

    # To mmengine's hooks, the whole run is one epoch.
    epoch, max_epochs = 0, 1

    def __init__(self, runner: Any, dataloader: DataLoader, max_iters: int, val_interval: int | None = None) -> None:
        super().__init__(runner, dataloader)
        self.max_iters = max_iters
        self.val_interval = val_interval
        self.iter = 0
        self.stop_training = False
        self.non_finite_monitor = NonFiniteMonitor(runner.log_message)

    def run(self) -> Any:
        """Train from step `iter` until `max_iters` or a request to stop, and return the model."""
        runner, sampler = self.runner, self.dataloader.batch_sampler
        sampler.start, sampler.stop = self.iter, self.max_iters
        runner.call_hook("before_train")
        runner.call_hook("before_train_epoch")
        runner.model.train()
        self.run_step = self._select_step_function()
        # A step is saved before it is validated, so the previous process may have stopped between the two.
        if self.iter > 0:
            self.validate_if_due()
        preload_images(self.dataloader, lambda: runner.signals.received_signal)
        with iterate_batches(self.dataloader) as batches:
            while not self.should_stop() and (batch := next(batches, None)) is not None:
                self.run_iter(batch)
                self.validate_if_due()
        # A CUDA graph holds memory, and prevents the destruction of a process group whose collectives it captured.
        del self.run_step
        if runner.signals.received_signal and self.iter < self.max_iters:
            runner.log_message(f"Stopping at step {self.iter}. Repeat the command with --resume to continue.")
        runner.call_hook("after_train_epoch")
        runner.call_hook("after_train")
        return runner.model

    def _select_step_function(self) -> StepFunction:
        model, optimizers, fast_path = self.runner.model, self.runner.optim_wrapper, self.runner.fast_path
        if capture_fn := fast_path.select_capture_function(model):
            return CUDAGraphTrainStep(
                model, optimizers, self.runner.log_message, capture_fn, fast_path.use_step_context
            )
        return fast_path.use_step_context()(partial(run_train_step, model, optimizers))

    def should_stop(self) -> bool:
        """Return whether a signal or a hook has requested a stop. All processes must call this together."""
        self.stop_training = self.runner.signals.is_stop_requested() or self.stop_training
        return self.stop_training

    def validate_if_due(self) -> None:
        """Run the validation loop, if there is one and `val_interval` selects the current step."""
        if self.runner.val_loop is not None and is_due(self.iter, self.max_iters, self.val_interval):
            self.runner.val_loop.run(is_cancelled=self.runner.signals.is_stop_requested)

    def run_iter(self, batch: Any) -> None:
        """Run one step on `batch`, with its hooks."""
        runner = self.runner
        seed_global_generators(runner.seed, Stream.STEP, self.iter, self.dataloader.batch_sampler.rank)
        runner.call_hook("before_train_iter", batch_idx=self.iter, data_batch=batch)
        losses, norms = self.run_step(batch, self.iter)
        self.non_finite_monitor.record_step(self.iter + 1, losses, norms)
        if self.iter + 1 == self.max_iters:
            # No later step can show that a non-finite value was transient.
            self.non_finite_monitor.check_finite(max_steps=min(2, self.max_iters))
        runner.call_hook("after_train_iter", batch_idx=self.iter, data_batch=batch, outputs=losses)
        # After the hooks, whose work on the host then overlaps with the steps that are queued on a GPU.
        self.non_finite_monitor.check_if_due()
        self.iter += 1
