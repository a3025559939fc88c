"""Training runs: their files, schedules, averages and logs."""

import json
import multiprocessing
import os
import shutil
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest import mock

import pytest
import torch
from filelock import FileLock
from mmengine.hooks import Hook
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from i2i_zoo.analysis.comparison import Run
from i2i_zoo.checkpoint.format import read_checkpoint, write_checkpoint
from i2i_zoo.checkpoint.restoring import build_method
from i2i_zoo.engine import runs
from i2i_zoo.engine.hooks.ema import GeneratorEMAHook
from i2i_zoo.errors import UserError
from i2i_zoo.evaluation import Metric
from i2i_zoo.models.methods.generators_only import GeneratorsOnly
from i2i_zoo.registry import HOOKS, METRICS
from tests.helpers import (
    METHODS,
    has_same_weights,
    load_checkpoint_weights,
    make_image_directories,
    make_test_image,
    train_small,
)


@HOOKS.register_module(force=True)
class StepRecorder(Hook):
    """Records each step's learning rate and one weight, and interrupts the run at step `fail_at`."""

    def __init__(self, fail_at=None):
        self.fail_at, self.learning_rates, self.weights = fail_at, [], []

    def before_train_iter(self, runner, **_):
        if runner.iter == self.fail_at:
            raise KeyboardInterrupt
        self.learning_rates.append(runner.optim_wrapper["discriminator"].get_lr()["lr"][0])

    def after_train_iter(self, runner, **_):
        self.weights.append(runner.model.generator.stem.conv.weight.detach().clone())


@METRICS.register_module(force=True)
class ScriptedMetric(Metric):
    """Reports the next of `scores` at each validation."""

    names = ("scripted",)

    def __init__(self, scores, greater=False):
        super().__init__()
        self.scores, self.greater_is_better = iter(scores), greater

    def measure(self, output, batch):
        return output[:, 0, 0, 0]

    def reduce(self, measures):
        return [next(self.scores)]


def train_with_recorder(config, overrides, **hook_arguments):
    runner = runs.train(config, {**overrides, "custom_hooks": [dict(type="StepRecorder", **hook_arguments)]})
    return next(hook for hook in runner.hooks if isinstance(hook, StepRecorder))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_the_quick_start_learns_to_stain(run_cli, device):
    printed = run_cli("train", "quickstart/ittr", "--max-iters", 600)
    scores = runs.test("quickstart/ittr", "work_dirs/ittr")
    assert f"Running on {device}" in printed
    assert scores["mae"] < 0.7 * scores["mae_input"]
    assert Path(printed.split()[-1]).samefile("work_dirs/ittr/samples/iter_600.png")


def test_a_work_directory_has_the_documented_files(trained_run):
    assert Path((trained_run / "last_checkpoint").read_text()) == trained_run / "iter_4.pth"
    assert {"best.pth", "tiny.py", "samples"} <= {path.name for path in trained_run.iterdir()}
    logged = [json.loads(line) for line in next(trained_run.glob("*/vis_data/scalars.json")).read_text().splitlines()]
    assert {"loss/nce", "lr/generator", "val/swd"} <= {key for line in logged for key in line}


def test_the_resolved_config_repeats_the_run(trained_run):
    runs.train(trained_run / "tiny.py", dict(work_dir="again"))
    assert has_same_weights("again", trained_run)


def test_validation_samples_large_directories_and_a_test_does_not(monkeypatch, run_cli, tiny_config):
    monkeypatch.setattr("i2i_zoo.engine.runs.training._MAX_VALIDATION_IMAGES", 3)
    assert "omits 4 held-out images" in run_cli("train", tiny_config)
    assert Run(Path("work_dirs/tiny"), "").counts == dict(outputs=3, real=3)
    assert " on 6 images " in run_cli("test", tiny_config, "work_dirs/tiny")
    no_limit = "val_dataloader.dataset.max_images=None"
    assert "omits" not in run_cli("train", tiny_config, "--work-dir", "all", "--cfg-options", no_limit)


def test_the_learning_rate_is_constant_and_then_decays_linearly(tiny_config):
    learning_rates = train_with_recorder(tiny_config, {"train_cfg.max_iters": 8}).learning_rates
    assert learning_rates == pytest.approx([2e-4] * 5 + [1.5e-4, 1e-4, 0.5e-4])


def test_mmengines_schedulers_count_in_steps(tiny_config):
    learning_rates = train_with_recorder(
        tiny_config, dict(param_scheduler=dict(type="StepLR", step_size=2, gamma=0.5))
    ).learning_rates
    assert learning_rates == pytest.approx([2e-4, 2e-4, 1e-4, 1e-4])


def test_epochs_follow_the_larger_domain_and_the_batch(tiny_config):
    assert runs.train(tiny_config, {"train_cfg": dict(max_epochs=2), "train_dataloader.batch_size": 2}).iter == 5


def test_a_length_in_epochs_replaces_an_inherited_one_in_steps(tiny_config):
    Path("child.py").write_text(f"_base_ = {str(tiny_config)!r}\ntrain_cfg = dict(max_epochs=1)")
    assert runs.train("child.py").iter == 5
    assert runs.train(tiny_config, {"train_cfg.max_epochs": 0.6}).iter == 3
    assert runs.train(tiny_config, {"train_cfg.max_epochs": 1, "train_cfg.max_iters": 2, "work_dir": "both"}).iter == 2


def test_the_average_warms_up_and_covers_the_generator_alone(tiny_config):
    weights = train_with_recorder(tiny_config, {"ema.decay": 0.55}).weights
    expected = weights[0]
    for step, weight in enumerate(weights[1:], 2):
        decay = min(1 - step ** (-2 / 3), 0.55)
        expected = decay * expected + (1 - decay) * weight
    state = load_checkpoint_weights("work_dirs/tiny")
    torch.testing.assert_close(state["generators_ema.0.stem.conv.weight"], expected, rtol=0, atol=1e-7)
    assert {name.split(".")[0] for name in state} == {"generators", "generators_ema", "discriminator", "contrast"}


WEIGHT_EDITS = dict(
    in_place=lambda weight: weight.add_(1),
    # Like a replayed graph, a write through `data` leaves the version counter unchanged.
    unfreeze=lambda weight: weight.requires_grad_().data.add_(1),
    through_data=lambda weight: weight.data.add_(1),
)


@HOOKS.register_module(force=True)
class FrozenWeightEditor(Hook):
    """Calls `WEIGHT_EDITS[edit]` on the stem's weight before the third step."""

    def __init__(self, edit):
        self.edit = edit

    def before_train_iter(self, runner, **_):
        if runner.iter == 2:
            WEIGHT_EDITS[self.edit](runner.model.generator.stem.conv.weight)


@pytest.mark.parametrize(("edit", "interval"), [("in_place", 500), ("unfreeze", 500), ("through_data", 2)])
def test_the_average_skips_a_frozen_weight_until_a_hook_changes_it(tiny_config, monkeypatch, edit, interval):
    monkeypatch.setattr("i2i_zoo.engine.hooks.ema._COMPARISON_INTERVAL", interval)
    hooks, name = [dict(type="FrozenWeightEditor", edit=edit)], "0.stem.conv.weight"
    overrides = {"ema.decay": 0.5, "freeze": ["generators.0.stem", "generators.0.to_image"], "custom_hooks": hooks}
    runner = runs.train(tiny_config, overrides)
    state = load_checkpoint_weights("work_dirs/tiny")
    lag = state[f"generators.{name}"] - state[f"generators_ema.{name}"]
    torch.testing.assert_close(lag, torch.full_like(lag, 0.25))
    (hook,) = (each for each in runner.hooks if isinstance(each, GeneratorEMAHook))
    assert runner.model.generator.to_image.conv.weight in set(hook.constants)


def test_resuming_in_another_layout_keeps_the_moments_aligned(tiny_config):
    overrides = {"default_hooks.checkpoint.interval": 2, "resume": True, "fast_path.precision": "float32"}
    runs.train(tiny_config, {**overrides, "work_dir": "uninterrupted"})
    with pytest.raises(KeyboardInterrupt):
        train_with_recorder(tiny_config, {**overrides, "work_dir": "mixed", "fast_path": False}, fail_at=2)
    runs.train(tiny_config, {**overrides, "work_dir": "mixed"})
    name = "generators.0.up.0.conv.weight"
    torch.testing.assert_close(
        load_checkpoint_weights("mixed")[name], load_checkpoint_weights("uninterrupted")[name], atol=2e-5, rtol=0
    )


def test_another_seed_gives_other_weights(tiny_config, trained_run):
    runs.train(tiny_config, {"ema": True, "randomness.seed": 1})
    assert not has_same_weights("work_dirs/tiny", trained_run)


@pytest.mark.parametrize(("greater", "step"), [(False, 2), (True, 3)])
def test_the_best_checkpoint_is_the_best_even_across_a_resume(tiny_config, greater, step):
    metric = dict(type="ScriptedMetric", scores=[2.0, 1.0, 3.0, 2.5], greater=greater)
    runs.train(tiny_config, {"val_evaluator": metric, "train_cfg.val_interval": 1})
    runs.train(tiny_config, {"val_evaluator": {**metric, "scores": [2.0]}, "train_cfg.max_iters": 5, "resume": True})
    assert read_checkpoint(Path("work_dirs/tiny/best.pth"))["meta"]["iter"] == step


def test_another_run_is_left_untouched(run_cli_expect_error, tiny_config, trained_run):
    shutil.copytree(trained_run, "run")
    before = {path: path.stat().st_mtime_ns for path in Path("run").rglob("*")}
    assert "--resume" in run_cli_expect_error("train", tiny_config, "--work-dir", "run")
    changed = ["--resume", "--cfg-options", "ema=True", "model.generator.width=8"]
    assert "model.generator.width was 4 and is now 8" in run_cli_expect_error(
        "train", tiny_config, "--work-dir", "run", *changed
    )
    assert before == {path: path.stat().st_mtime_ns for path in Path("run").rglob("*")}


def test_resuming_without_an_earlier_override_is_refused(run_cli, run_cli_expect_error, tiny_config):
    run_cli("train", tiny_config, "--max-iters", 2, "--tensorboard")
    assert "train_cfg.max_iters was 2 and is now 4" in run_cli_expect_error("train", tiny_config, "--resume")
    assert "for 3 steps" in run_cli("train", tiny_config, "--resume", "--max-iters", 3)


def test_the_users_config_is_never_overwritten(run_cli, tiny_config):
    shutil.copy(tiny_config, "mine.py")
    run_cli("train", "mine.py", "--work-dir", ".")
    assert Path("mine.py").read_text() == tiny_config.read_text()


def test_a_directory_in_use_is_refused(run_cli_expect_error, tiny_config):
    with FileLock("run/.lock"):
        assert "Another process" in run_cli_expect_error("train", tiny_config, "--work-dir", "run")


def test_load_from_starts_at_the_weights(tiny_config, trained_run):
    runs.train(tiny_config, {"load_from": str(trained_run), "optim_wrapper.generator.optimizer.lr": 0.0})
    assert load_checkpoint_weights("work_dirs/tiny")["generators.0.stem.conv.weight"].equal(
        load_checkpoint_weights(trained_run)["generators.0.stem.conv.weight"]
    )


def test_trains_without_test_directories(run_cli, tiny_config, tmp_path):
    printed = run_cli(
        "train",
        tiny_config,
        "--data-root",
        make_image_directories(tmp_path / "my data", trainA=1, trainB=3),
        "--channels",
        1,
    )
    assert "Not validating" in printed and "testA" in printed
    assert load_checkpoint_weights("work_dirs/tiny")["generators.0.to_image.conv.bias"].shape == (1,)
    assert Path("work_dirs/tiny/samples/iter_4.png").exists()


def test_tensorboard_gets_losses_scores_and_samples(run_cli, tiny_config):
    run_cli("train", tiny_config, "--tensorboard")
    tags = EventAccumulator(str(next(Path("work_dirs/tiny").rglob("events.*")))).Reload().Tags()
    assert {"loss/gan", "val/edge_correlation"} <= set(tags["scalars"])
    assert tags["images"] == ["samples"]


def test_mlflow_gets_a_png_file_for_each_sample_grid(tiny_config, monkeypatch):
    # MLflow is not a dependency. It selects an image format by suffix, and needs the variable to use a file store.
    monkeypatch.setitem(sys.modules, "mlflow", mlflow := mock.Mock(__spec__=ModuleSpec("mlflow", None)))
    overrides = {"visualizer.vis_backends": [dict(type="MLflowVisBackend")], "default_hooks.samples.interval": 2}
    with mock.patch.dict(os.environ):
        runs.train(tiny_config, overrides)
        assert os.environ["MLFLOW_ALLOW_FILE_STORE"] == "true"
    assert [call.args[1] for call in mlflow.log_image.call_args_list] == ["samples/iter_2.png", "samples/iter_4.png"]
    mlflow.log_artifact.assert_not_called()


def test_a_logging_backend_without_its_package_is_refused(tiny_config, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match="pip install wandb"):
        runs.train(tiny_config, {"visualizer.vis_backends": [dict(type="WandbVisBackend")]})
    assert not Path("work_dirs").exists()


def test_one_generator_starts_a_cyclegan_run(capsys, data_root):
    blueprint = dict(generator=dict(type="CycleGANGenerator", width=4, num_blocks=1), channels=[3, 3], num_members=1)
    blueprint |= dict(directions=["AtoB"], focused=False)
    source = build_method({**blueprint, "type": GeneratorsOnly})
    images = dict(size=16, resize="square", image_size=16, crop_size=None, white_level=[65535, 65535])
    write_checkpoint(Path("one.pth"), source.state_dict(), dict(blueprint=blueprint, images=images, iter=0))
    overrides = {"load_from": "one.pth", "optim_wrapper.generator.optimizer.lr": 0.0, "train_cfg.max_iters": 1}
    model = train_small(METHODS["cyclegan"], data_root, **overrides).model
    assert [each.stem.conv.weight.equal(source.generator.stem.conv.weight) for each in model.generators] == [
        True,
        False,
    ]
    assert "(generators.1, discriminators" in capsys.readouterr().out


def test_mixed_sizes_train_in_pairs_and_are_otherwise_refused_before_the_first_step(tiny_config):
    for domain in ("trainA", "trainB"):
        Path("data", domain).mkdir(parents=True)
        for index, size in enumerate([(16, 16), (24, 16), (16, 20)]):
            make_test_image(*size, index).save(f"data/{domain}/{index}.png")
    overrides = {"data_root": "data", "train_dataloader.dataset": dict(type="PairedImages", pipeline=[])}
    overrides["model.losses"] = dict(paired=dict(type="L1Loss", inputs=["output", "target"]))
    for change in ({"train_dataloader.dataset.type": "UnpairedImages"}, {"train_dataloader.batch_size": 2}):
        with pytest.raises(UserError, match=r"differ in size \(\d+x\d+ and \d+x\d+\)"):
            runs.train(tiny_config, overrides | change)
    assert not Path("work_dirs").exists()
    assert runs.train(tiny_config, overrides).iter == 4


def test_the_default_start_method_causes_no_warning(tiny_config, recwarn):
    multiprocessing.set_start_method(multiprocessing.get_all_start_methods()[0], force=True)
    runs.train(tiny_config, {"train_cfg.max_iters": 1, "val_dataloader": None})
    assert not [warning for warning in recwarn if "start method" in str(warning.message)]
