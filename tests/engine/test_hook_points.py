"""mmengine's hooks and schedulers inside a run."""

import io
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.hooks import Hook
from tqdm import tqdm

from i2i_zoo.checkpoint.format import read_checkpoint
from i2i_zoo.engine import runs
from i2i_zoo.engine.hooks import progress
from i2i_zoo.errors import UserError
from i2i_zoo.evaluation import Metric
from i2i_zoo.registry import HOOKS, METRICS
from tests.helpers import has_same_weights, load_checkpoint_weights, read_image

WEIGHT_NAME = "generators.0.stem.conv.weight"


@HOOKS.register_module(force=True)
class StageRecorder(Hook):
    """Records the hook points that are called and each step's learning rate. Sends SIGTERM during `stop_step`."""

    def __init__(self, stop_step=None, stop_stage="before_train_iter"):
        self.called_stages, self.learning_rates, self.stop = set(), [], (stop_step, stop_stage)
        for stage in Hook.stages:
            setattr(self, stage, lambda runner, stage=stage, **_: self.record_stage(runner, stage))

    def record_stage(self, runner, stage):
        self.called_stages.add(stage)
        if stage == "before_train_iter":
            self.learning_rates.append(runner.optim_wrapper["generator"].get_lr()["lr"][0])
        if (runner.iter, stage) == self.stop:
            signal.raise_signal(signal.SIGTERM)


def train_with_recorder(config, overrides, **arguments):
    runner = runs.train(config, {**overrides, "custom_hooks": [dict(type="StageRecorder", **arguments)]})
    return next(hook for hook in runner.hooks if isinstance(hook, StageRecorder))


def test_training_calls_every_hook_point_but_those_of_a_test(tiny_config, trained_run):
    recorder = train_with_recorder(
        tiny_config, {"resume": True, "ema": True, "load_from": str(trained_run), "train_cfg.max_iters": 5}
    )
    assert recorder.called_stages == {stage for stage in Hook.stages if "test" not in stage}


@HOOKS.register_module(force=True)
class StepCounter(Hook):
    def __init__(self, as_numpy=False):
        self.count = np.int64(0) if as_numpy else 0

    def after_train_iter(self, runner, **_):
        self.count += 1

    def before_save_checkpoint(self, runner, checkpoint):
        checkpoint["step_count"] = self.count

    def after_load_checkpoint(self, runner, checkpoint):
        self.count = checkpoint.get("step_count", 0)
        checkpoint["state_dict"][WEIGHT_NAME].fill_(0.25)


def test_a_hook_keeps_its_state_in_checkpoints(tiny_config):
    for step_count in (2, 3):
        runs.train(
            tiny_config, {"custom_hooks": [dict(type="StepCounter")], "resume": True, "train_cfg.max_iters": step_count}
        )
    assert read_checkpoint(Path("work_dirs/tiny/iter_3.pth"))["step_count"] == 3


def test_a_hook_can_edit_the_weights_of_load_from(tiny_config, trained_run):
    overrides = {"load_from": str(trained_run), "optim_wrapper.generator.optimizer.lr": 0.0, "ema": True}
    runs.train(tiny_config, {**overrides, "custom_hooks": [dict(type="StepCounter")]})
    assert load_checkpoint_weights("work_dirs/tiny")[WEIGHT_NAME].unique().tolist() == [0.25]


def test_a_hook_can_edit_the_weights_that_are_tested(tiny_config, trained_run):
    @HOOKS.register_module(force=True)
    class ZeroGenerators(Hook):
        def after_load_checkpoint(self, runner, checkpoint):
            for value in checkpoint["state_dict"].values():
                value.zero_()

    runs.test(tiny_config, trained_run, {"custom_hooks": [dict(type="ZeroGenerators")], "work_dir": "scored"})
    assert np.ptp(read_image(next(Path("scored").glob("*/output/0.png")))) == 0


def test_the_scoring_progress_bar_ends_at_its_total_with_mixed_sizes(tiny_config, trained_run, monkeypatch):
    bars, create_bar = [], progress._create_bar

    def create_visible_bar(*args, **kwargs):
        bars.append(tqdm(total=create_bar(*args, **kwargs).total, file=io.StringIO()))
        return bars[-1]

    monkeypatch.setattr(progress, "_create_bar", create_visible_bar)
    # Every test image has a different width.
    overrides = {"val_dataloader.dataset.pipeline": [], "val_evaluator.swd": None, "work_dir": "scored"}
    runs.test(tiny_config, trained_run, overrides, batch_size=4)
    assert [(bar.n, bar.total) for bar in bars] == [(6, 6)]


def test_a_hook_cannot_make_a_checkpoint_unloadable(tiny_config):
    with pytest.raises(UserError, match=r"checkpoint\['step_count'\].*numpy"):
        runs.train(tiny_config, {"custom_hooks": [dict(type="StepCounter", as_numpy=True)]})
    assert not list(Path("work_dirs/tiny").glob("*.pth"))


@pytest.mark.slow
def test_mmengines_ema_hook_resumes_exactly(tiny_config):
    overrides = {"resume": True, "custom_hooks": [dict(type="EMAHook", momentum=0.3)]}
    runs.train(tiny_config, {**overrides, "work_dir": "uninterrupted"})
    with pytest.raises(SystemExit):
        runs.train(
            tiny_config,
            {**overrides, "custom_hooks": [*overrides["custom_hooks"], dict(type="StageRecorder", stop_step=1)]},
        )
    runs.train(tiny_config, overrides)
    assert has_same_weights("uninterrupted", "work_dirs/tiny")


@METRICS.register_module(force=True)
class ConstantScore(Metric):
    names, greater_is_better = ("constant",), True

    def measure(self, output, batch):
        return torch.zeros(len(output))

    def reduce(self, measures):
        return [np.float64(1)]


PLATEAU = dict(type="ReduceOnPlateauLR", factor=0.5, patience=1)
VALIDATION_OVERRIDES = {
    "val_evaluator": dict(type="ConstantScore"),
    "train_cfg.val_interval": 1,
    "train_cfg.max_iters": 7,
}
VALIDATION_OVERRIDES |= {"default_hooks.samples": None, "val_dataloader.dataset.max_images": 1}
# The first validation sets the best score, and every second one after it exceeds the patience.
EXPECTED_LEARNING_RATES = [2e-4] * 3 + [1e-4] * 2 + [0.5e-4] * 2


@pytest.mark.parametrize("schedule", [PLATEAU, [dict(type="FlatThenLinearLR", flat=1), PLATEAU]])
def test_a_plateau_reduces_the_learning_rate(tiny_config, schedule):
    assert train_with_recorder(
        tiny_config, {**VALIDATION_OVERRIDES, "param_scheduler": schedule}
    ).learning_rates == pytest.approx(EXPECTED_LEARNING_RATES)


@pytest.mark.parametrize(
    ("stage", "max_iters"), [pytest.param("before_val", 7, marks=pytest.mark.slow), ("after_val", 7), ("after_val", 6)]
)
def test_a_plateau_scheduler_resumes_exactly(tiny_config, stage, max_iters):
    overrides = {**VALIDATION_OVERRIDES, "param_scheduler": PLATEAU, "resume": True}
    with pytest.raises(SystemExit):
        train_with_recorder(tiny_config, {**overrides, "train_cfg.max_iters": max_iters}, stop_step=4, stop_stage=stage)
    assert train_with_recorder(tiny_config, overrides).learning_rates == pytest.approx(EXPECTED_LEARNING_RATES[4:])


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"param_scheduler": {**PLATEAU, "monitor": "val/swd"}}, "Did you mean 'swd'"),
        ({"param_scheduler": PLATEAU, "val_dataloader": None}, "not validated"),
        ({"param_scheduler": [dict(type="OneCycleLR", eta_max=1e-3), PLATEAU]}, "would undo"),
    ],
)
def test_a_plateau_scheduler_that_cannot_act_is_refused(tiny_config, overrides, expected):
    with pytest.raises(UserError, match=expected):
        runs.train(tiny_config, overrides)
