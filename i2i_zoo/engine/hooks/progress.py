"""The progress bar and the logs."""

import logging
import math
import sys
import time
from typing import Any

import torch
from mmengine.dist import all_reduce
from torch import Tensor
from tqdm import tqdm

from i2i_zoo.engine.hooks.base import PeriodicHook
from i2i_zoo.engine.optim import get_optimizer_role
from i2i_zoo.evaluation.base import count_real_images
from i2i_zoo.evaluation.reports import format_scores
from i2i_zoo.registry import HOOKS

_BAR_FORMAT = "{desc} {percentage:3.0f}% |{bar:12}| {n_fmt}/{total_fmt}, {remaining} left, {rate_fmt}{postfix}"


@HOOKS.register_module()
class ProgressHook(PeriodicHook):
    """Shows a progress bar, and logs the scores, the learning rates and the means of the finite losses.

    Losses stay on their device between log entries. Without a terminal, each entry is printed instead of the bar.

    Args:
        interval: The steps between log entries. `default_hooks.logger.interval` also sets it.
    """

    priority = "BELOW_NORMAL"

    def __init__(self, interval: int = 50) -> None:
        super().__init__(interval)
        self.losses: dict[str, list[Tensor]] = {}

    def before_train(self, runner: Any) -> None:
        self.bar = _create_bar(runner, "train", runner.max_iters, runner.iter)
        self.start_time = self.logged_time = time.monotonic()
        # The number and the end time of the first step, after which the speed is measured: it includes compilation.
        self.first_step: tuple[int, float] | None = None

    def after_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        self.bar.update()
        for name, loss in outputs.items():
            self.losses.setdefault(name, []).append(loss)
        if self.is_due(runner):
            self._log_losses(runner, runner.iter + 1)
        self.first_step = self.first_step or (runner.iter + 1, time.monotonic())

    def _log_losses(self, runner: Any, step: int) -> None:
        finite = [torch.stack(values).float().nan_to_num(*[math.nan] * 3) for values in self.losses.values()]
        means = torch.stack([values.nanmean() for values in finite])
        all_reduce(means, "mean")
        losses = dict(zip(self.losses, means.tolist(), strict=True))
        self.losses = {}
        now = time.monotonic()
        steps_per_second = (step - self.first_step[0]) / (now - self.first_step[1]) if self.first_step else None
        scalars = {f"loss/{name}": loss for name, loss in losses.items() if math.isfinite(loss)}
        for name, wrapper in runner.optim_wrapper.items():
            for index, lr in enumerate(wrapper.get_lr()["lr"]):
                scalars[f"lr/{get_optimizer_role(name)}" + f"/group{index}" * (index > 0)] = lr
        runner.visualizer.add_scalars(scalars, step=step)
        self._log_time(runner, step)
        line = tqdm.format_meter(
            step,
            runner.max_iters,
            now - self.start_time,
            None,
            "train",
            rate=steps_per_second,
            bar_format=_BAR_FORMAT,
            postfix=format_scores(losses),
        )
        self.bar.set_postfix_str(format_scores(losses), refresh=False)
        (runner.log_message if self.bar.disable else runner.logger.info)(line)

    def _log_time(self, runner: Any, step: int) -> None:
        """Log the training seconds since the previous entry, without validation. The entries sum over restarts."""
        previous_time, self.logged_time = self.logged_time, time.monotonic()
        runner.visualizer.add_scalars({"time/training": self.logged_time - previous_time}, step=step)

    def after_train(self, runner: Any) -> None:
        self._log_time(runner, runner.iter)
        self.bar.close()

    def before_val(self, runner: Any) -> None:
        self._log_time(runner, runner.iter)
        self.scoring_bar = _create_bar(runner, "validate", len(runner.val_loop.indices), leave=False)

    def before_test(self, runner: Any) -> None:
        self.scoring_bar = _create_bar(runner, "test", len(runner.test_loop.indices), leave=False)

    def after_val_iter(self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        # In images: the number of batches depends on their sizes, and is not known in advance.
        self.scoring_bar.update(len(data_batch["source"]))

    after_test_iter = after_val_iter

    def after_val_epoch(self, runner: Any, metrics: Any = None) -> None:
        self.scoring_bar.close()
        runner.log_message(f"Scores at step {runner.iter}: {format_scores(metrics)}")
        scalars = {f"val/{name}": score for name, score in metrics.items()}
        scalars["count/outputs"] = len(runner.val_dataloader.dataset)
        if real_count := count_real_images(runner.val_evaluator.metrics):
            scalars["count/real"] = real_count
        runner.visualizer.add_scalars(scalars, step=runner.iter)
        self.logged_time = time.monotonic()

    def after_test_epoch(self, runner: Any, metrics: Any = None) -> None:
        self.scoring_bar.close()
        lines: dict[str, dict[str, float]] = {}
        for key, score in metrics.items():
            name, _, member = key.partition("/member")
            lines.setdefault(f"  member {member}" if member else "Scores", {})[name] = score
        runner.log_message("\n".join(f"{label}: {format_scores(scores)}" for label, scores in lines.items()))

    def after_run(self, runner: Any) -> None:
        runner.visualizer.close()


def _create_bar(runner: Any, name: str, total: int, initial: int = 0, leave: bool = True) -> tqdm:
    is_hidden = runner.rank > 0 or runner.console_level > logging.INFO or not sys.stdout.isatty()
    return tqdm(
        desc=name,
        total=total,
        initial=initial,
        leave=leave,
        disable=is_hidden,
        file=sys.stdout,
        bar_format=_BAR_FORMAT,
        dynamic_ncols=True,
    )
