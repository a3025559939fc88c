"""Saving checkpoints periodically, and deleting old ones."""

import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from i2i_zoo.checkpoint.format import (
    BEST,
    CorruptCheckpointError,
    list_numbered_checkpoints,
    read_checkpoint,
    rename_corrupt_checkpoint,
)
from i2i_zoo.engine.distributed import all_reduce_max
from i2i_zoo.engine.hooks.base import PeriodicHook
from i2i_zoo.engine.work_dir import write_pointer
from i2i_zoo.errors import check_choice, check_count
from i2i_zoo.evaluation import Metric
from i2i_zoo.evaluation.structure import RETENTION_SCORE
from i2i_zoo.registry import HOOKS


@HOOKS.register_module()
class CheckpointHook(PeriodicHook):
    """Keeps the latest `iter_N.pth` files and `best.pth`. An old file is deleted only after the new one is on disk.

    Args:
        interval: The steps between checkpoints. None is a tenth of the run, clamped between 500 and 5,000.
        minutes: The longest time between checkpoints.
        max_keep_ckpts: The number of latest checkpoints to keep, besides `load_from`. None or -1 keeps all.
        save_best: The score that selects `best.pth`. None saves none. "auto" is the first that validation reports. If
            that is a distance and validation has `structure_retained`, they are divided, so that a checkpoint which
            loses a tenth of the retained structure must also lower the distance by a tenth.
    """

    priority = "VERY_LOW"

    def __init__(
        self,
        interval: int | None = None,
        minutes: float = 15,
        max_keep_ckpts: int | None = 2,
        save_best: str | None = "auto",
    ) -> None:
        super().__init__(interval)
        max_keep_ckpts = None if max_keep_ckpts == -1 else max_keep_ckpts
        if max_keep_ckpts is not None:
            check_count("CheckpointHook's max_keep_ckpts", max_keep_ckpts)
        self.minutes = minutes
        self.max_keep_ckpts = max_keep_ckpts
        self.save_best = save_best
        self.best: dict[str, Any] | None = None
        self.score_name: str | None = None

    def select_best_metric(self, metrics: Sequence[Metric]) -> None:
        """Resolve `save_best` to one of the scores of the validation `metrics`."""
        signs = {name: -1 if metric.is_greater_better(name) else 1 for metric in metrics for name in metric.names}
        if signs and self.save_best is not None:
            check_choice("score for save_best", self.save_best, ["auto", *signs])
            self.score_name = next(iter(signs)) if self.save_best == "auto" else self.save_best
            self.sign = signs[self.score_name]

    def before_train(self, runner: Any) -> None:
        self.saved_time, self.is_postponed = time.monotonic(), False
        # A run that resumes from another directory has no checkpoint of its own yet.
        self.saved_step = runner.iter if all_reduce_max(bool(list_numbered_checkpoints(runner.work_directory))) else 0
        if runner.rank == 0 and (path := runner.work_directory / BEST).exists():
            try:
                meta = read_checkpoint(path)["meta"]
                self.best = dict(step=meta["iter"], scores=meta["scores"])
            except CorruptCheckpointError:
                runner.log_message(f"'{path}' is corrupt, so the best score is reset.")
                rename_corrupt_checkpoint(path)

    def after_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        # All ranks save together, as soon as `minutes` have passed on any of them.
        is_overdue = all_reduce_max(time.monotonic() - self.saved_time > 60 * self.minutes)
        if self.is_due(runner) or is_overdue or self.is_postponed:
            # Finite weights can still give non-finite losses, so saving waits for a finite step.
            self.is_postponed = not runner.train_loop.non_finite_monitor.check_finite()
            if not self.is_postponed:
                self._save_latest(runner, runner.iter + 1)

    def before_val(self, runner: Any) -> None:
        # A directory with only best.pth could be neither resumed nor started again.
        if self.saved_step == 0:
            self._save_latest(runner, runner.iter)

    def _save_latest(self, runner: Any, step: int, delete_old: bool = True) -> None:
        path = runner.work_directory / f"iter_{step}.pth"
        runner.save_state(path, step, resumable=True)
        self.saved_time, self.saved_step = time.monotonic(), step
        if runner.rank > 0:
            return
        write_pointer(runner.work_directory, path)
        if delete_old and self.max_keep_ckpts is not None:
            initial_path = Path(runner.cfg.get("load_from") or path).expanduser().resolve()
            for old_path in list_numbered_checkpoints(runner.work_directory)[: -self.max_keep_ckpts]:
                if old_path.resolve() != initial_path:
                    old_path.unlink()

    def after_val_epoch(self, runner: Any, metrics: Any = None) -> None:
        if runner.rank > 0 or self.score_name is None or not math.isfinite(metrics[self.score_name]):
            return
        best_scores = self.best["scores"] if self.best else {}
        if self.score_name not in best_scores or self._is_better(metrics, best_scores):
            self.best = dict(step=runner.iter, scores={name: float(score) for name, score in metrics.items()})
            runner.save_state(runner.work_directory / BEST, runner.iter, scores=self.best["scores"])

    def _is_better(self, scores: Any, best_scores: Any) -> bool:
        score, best_score = scores[self.score_name], best_scores[self.score_name]
        is_distance = self.save_best == "auto" and self.sign > 0 and min(score, best_score) > 0
        if is_distance and RETENTION_SCORE in scores and RETENTION_SCORE in best_scores:
            # The quotients are cross-multiplied, because a retention can be 0.
            return score * best_scores[RETENTION_SCORE] < best_score * scores[RETENTION_SCORE]
        return self.sign * (score - best_score) < 0

    def after_train_epoch(self, runner: Any) -> None:
        if runner.iter > self.saved_step:
            self._save_latest(runner, runner.iter, delete_old=runner.train_loop.non_finite_monitor.check_finite())
        if self.best and self.score_name in self.best["scores"]:
            score = self.best["scores"][self.score_name]
            runner.log_message(
                f"Best {self.score_name}: {score:.4g} at step {self.best['step']}, in {runner.work_directory / BEST}"
            )
        for path in list_numbered_checkpoints(runner.work_directory)[-1:]:
            runner.log_message(f"Latest checkpoint: {path}")
