"""Runs that are killed or signalled, run out of disk space or memory, or compute non-finite values."""

import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.optim.scheduler import _ParamScheduler

from i2i_zoo.checkpoint.format import read_checkpoint
from i2i_zoo.engine import runs
from i2i_zoo.errors import UserError
from i2i_zoo.registry import HOOKS
from tests.helpers import METHODS, has_same_weights, load_checkpoint_weights, train_small


class SimulatedKill(BaseException):
    pass


@HOOKS.register_module(force=True)
class FaultInjectionHook(Hook):
    """Injects `fault` before each of `steps` or, if `validating`, during the validation after it."""

    def __init__(self, fault, steps=(), validating=False):
        self.fault, self.steps, self.validating = fault, steps, validating

    def before_train_iter(self, runner, **_):
        if runner.iter in self.steps and not self.validating:
            self.inject_fault(runner)

    def before_val_iter(self, runner, **_):
        if runner.iter in self.steps and self.validating:
            self.inject_fault(runner)

    def inject_fault(self, runner):
        if self.fault == "kill":
            raise SimulatedKill
        if self.fault.startswith("SIG"):
            signal.raise_signal(signal.Signals[self.fault])
            return

        def make_non_finite(layer, inputs, output):
            handle.remove()
            if self.fault == "loss":
                return output * torch.nan
            output.register_hook(lambda gradient: gradient * torch.inf)

        handle = runner.model.generator.to_image.register_forward_hook(make_non_finite)


def get_fault_overrides(fault, steps, **kwargs):
    return {"custom_hooks": [dict(type="FaultInjectionHook", fault=fault, steps=steps, **kwargs)]}


def list_checkpoint_names(directory):
    return sorted(path.name for path in Path(directory).glob("*.pth*"))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_a_killed_run_resumes_bit_for_bit(data_root, set_thread_count, method):
    set_thread_count(2)
    overrides = {"train_cfg.max_iters": 10, "train_cfg.val_interval": 2, "default_hooks.checkpoint.interval": 1}
    overrides |= {"ema": True, "resume": True, "optim_wrapper.generator.accumulative_counts": 2}
    overrides |= {
        "model.discriminator": dict(
            type="AugmentedDiscriminator", discriminator=dict(type="PatchGANDiscriminator", width=4, num_layers=2)
        )
    }
    overrides |= dict(
        cut={"model.mirror": True},
        lsesim={"model.pool_size": 2},
        cyclegan={"model.pool_size": 2},
        council={"model.council_start": 4, "model.council_loss.match_window": 3, "param_scheduler.step_size": 3},
    )[method]
    train_small(METHODS[method], data_root, **overrides, work_dir="uninterrupted")
    for worker_count, kill in [
        (0, get_fault_overrides("kill", [3])),
        (2, get_fault_overrides("kill", [6], validating=True)),
        (1, get_fault_overrides("kill", [9])),
    ]:
        with pytest.raises(SimulatedKill):
            train_small(
                METHODS[method], data_root, **overrides, **kill, **{"train_dataloader.num_workers": worker_count}
            )
    train_small(METHODS[method], data_root, **overrides)
    assert has_same_weights("run", "uninterrupted") and has_same_weights("run/best.pth", "uninterrupted/best.pth")
    logged = "".join(path.read_text() for path in Path("run").glob("*/*.log"))
    assert all(f"Scores at step {step}:" in logged for step in (2, 4, 6, 8, 10))


KILL_DURING_SAVE_SCRIPT = """
import os, signal, sys, torch
from i2i_zoo.cli import main

def save(checkpoint, file, original_save=torch.save):
    original_save(checkpoint, file)
    if checkpoint["meta"]["iter"] == 3:
        file.truncate(5000)
        os.kill(os.getpid(), signal.SIGKILL)

torch.save = save
main(sys.argv[1:])
"""


@pytest.mark.slow
def test_sigkill_in_the_middle_of_a_save_loses_one_interval(run_cli, tiny_config, trained_run):
    command = ["train", tiny_config, "--work-dir", "run", "--resume", "--cfg-options", "ema=True"]
    command += ["default_hooks.checkpoint=dict(interval=1,max_keep_ckpts=1)"]
    killed = subprocess.run([sys.executable, "-c", KILL_DURING_SAVE_SCRIPT, *command], capture_output=True)
    assert killed.returncode == -signal.SIGKILL and list_checkpoint_names("run") == ["iter_2.pth"]
    assert len(list(Path("run").glob(".*.partial"))) == 1
    assert "Resuming from run/iter_2.pth" in run_cli(*command)
    assert has_same_weights("run", trained_run) and not list(Path("run").glob(".*.partial"))


@pytest.mark.parametrize(("name", "exception_type"), [("SIGTERM", SystemExit), ("SIGINT", KeyboardInterrupt)])
@pytest.mark.parametrize(("validating", "saved"), [(False, "iter_3.pth"), (True, "iter_2.pth")])
def test_a_signal_saves_and_exits(tiny_config, trained_run, name, exception_type, validating, saved):
    overrides, previous_handler = {"ema": True, "resume": True, "work_dir": "run"}, signal.getsignal(signal.SIGTERM)
    with pytest.raises(exception_type):
        runs.train(
            tiny_config,
            overrides
            | get_fault_overrides(name, [2], validating=validating)
            | {"train_cfg.val_interval": 2 + 2 * (not validating)},
        )
    assert list_checkpoint_names("run") == [saved] and signal.getsignal(signal.SIGTERM) == previous_handler
    runs.train(tiny_config, overrides)
    assert has_same_weights("run", trained_run)


@pytest.mark.slow
def test_sigterm_to_the_whole_job_does_not_kill_the_loader_workers(tiny_config):
    options = ["--max-iters=100000", "--cfg-options", "train_dataloader.num_workers=2", "fast_path.compile=False"]
    command = [sys.executable, "-u", "-m", "i2i_zoo", "train", tiny_config, *options]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    ) as job:
        next(line for line in job.stdout if " 50/100000" in line)
        os.killpg(job.pid, signal.SIGTERM)
        remaining_output = job.communicate(timeout=100)[0]
    assert job.returncode == 143 and "Traceback" not in remaining_output
    assert (
        f"Stopping at step {read_checkpoint(next(Path('work_dirs/tiny').glob('iter_*')))['meta']['iter']}."
        in remaining_output
    )


@pytest.mark.parametrize(
    "schedule",
    [
        dict(type="FlatThenLinearLR", flat=0.1),
        dict(type="OneCycleLR", eta_max=1e-3),
        [
            dict(type="LinearLR", end=2),
            dict(type="MultiStepLR", milestones=[1, 3]),
            dict(type="CosineAnnealingMomentum", eta_min=0.1),
        ],
    ],
)
def test_resuming_restores_any_scheduler_without_replaying_it(tiny_config, monkeypatch, schedule):
    overrides = {"param_scheduler": schedule, "train_cfg.max_iters": 6, "resume": True, "val_dataloader": None}
    runs.train(tiny_config, {**overrides, "work_dir": "uninterrupted"})
    with pytest.raises(SystemExit):
        runs.train(tiny_config, overrides | get_fault_overrides("SIGTERM", [3]))
    steps, step = [], _ParamScheduler.step
    monkeypatch.setattr(_ParamScheduler, "step", lambda self: (steps.append(self._global_step), step(self)))
    runs.train(tiny_config, overrides)
    assert has_same_weights("uninterrupted", "work_dirs/tiny") and set(steps) == {-1, 4, 5}


@pytest.mark.parametrize("corruption", ["truncated", "one byte"])
def test_a_corrupt_latest_checkpoint_falls_back(
    run_cli, run_cli_expect_error, tiny_config, trained_run, data_root, corruption
):
    command = [
        "train",
        tiny_config,
        "--work-dir",
        "run",
        "--resume",
        "--cfg-options",
        "ema=True",
        "default_hooks.checkpoint.interval=2",
    ]
    run_cli(*command)
    weight = load_checkpoint_weights("run")["generators.0.stem.conv.weight"].numpy().tobytes()
    for path in (Path("run/iter_4.pth"), Path("run/best.pth")):
        data = bytearray(path.read_bytes())
        data[data.index(weight)] ^= 1
        path.write_bytes(data if corruption == "one byte" else data[:9000])
    with pytest.warns(match="iter_4.pth' is corrupt"):
        assert "iter_2.pth" in run_cli("translate", "run", data_root / "testA/0.png", "out.png")
    assert "iter_4.pth' is corrupt" in run_cli(*command)
    assert has_same_weights("run", trained_run) and has_same_weights("run/best.pth", trained_run)
    assert list_checkpoint_names("run") == [
        "best.pth",
        "best.pth.damaged",
        "iter_2.pth",
        "iter_4.pth",
        "iter_4.pth.damaged",
    ]
    for path in Path("run").glob("iter_*.pth"):
        path.write_bytes(b"")
    assert "iter_2.pth' is corrupt" in run_cli_expect_error(*command)


def test_a_write_that_fails_midway_keeps_the_earlier_checkpoints(run_cli_expect_error, tiny_config, trained_run):
    shutil.copytree(trained_run, "run")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (Path("run/iter_4.pth").stat().st_size // 2, limits[1]))
    try:
        options = ["ema=True", "default_hooks.samples=None", "default_hooks.checkpoint.max_keep_ckpts=1"]
        message = run_cli_expect_error(
            "train", tiny_config, "--work-dir", "run", "--resume", "--max-iters", 5, "--cfg-options", *options
        )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Cannot write 'run/iter_5.pth' (File too large)" in message
    assert list_checkpoint_names("run") == ["best.pth", "iter_4.pth"] and has_same_weights("run", trained_run)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("method", METHODS)
def test_one_non_finite_step_is_skipped(capsys, data_root, method, fused):
    overrides = {"default_hooks.checkpoint": dict(interval=1, max_keep_ckpts=None), "fast_path.fused_optimizer": fused}
    overrides |= {"train_cfg.max_iters": 4, **({} if method in ("cut", "council") else {"model.pool_size": 0})}
    train_small(METHODS[method], data_root, **overrides, **get_fault_overrides("loss", [1]))
    assert "Warning: at step 2, the loss '" in capsys.readouterr().out
    assert list_checkpoint_names("run") == ["best.pth", "iter_1.pth", "iter_3.pth", "iter_4.pth"]
    name = "generators.0.stem.conv.weight"
    assert not load_checkpoint_weights("run/iter_4.pth")[name].equal(load_checkpoint_weights("run/iter_3.pth")[name])


@pytest.mark.parametrize(
    ("fault", "expected"), [("loss", "the loss 'discriminator'"), ("gradient", "the gradient for 'generator'")]
)
@pytest.mark.parametrize(("length", "interval"), [(1000, 1), (1000, 500), (5, 1)])
def test_persistent_divergence_stops_the_run_and_keeps_the_checkpoints(tiny_config, fault, expected, length, interval):
    overrides = {"default_hooks.checkpoint.interval": interval, "train_cfg.max_iters": length}
    with pytest.raises(UserError, match=f"{expected} has not been finite for [1-5]?[0-9] steps"):
        runs.train(tiny_config, overrides | get_fault_overrides(fault, list(range(2, length))))
    assert list_checkpoint_names("work_dirs/tiny") == (["iter_1.pth", "iter_2.pth"] if interval == 1 else [])


def test_running_out_of_memory_names_the_flags(run_cli_expect_error, tiny_config):
    # A single weight of more than a hundred terabytes.
    option = "model.generator.block=dict(type=DepthwiseConv,kernel_size=2000001)"
    assert "Out of memory. Try a smaller --batch-size" in run_cli_expect_error(
        "train", tiny_config, "--cfg-options", option
    )


def test_a_run_that_finished_meanwhile_is_not_overwritten(tiny_config, trained_run, monkeypatch):
    def copy_finished_run(*args):
        shutil.copytree(trained_run, "run")
        return {}

    monkeypatch.setattr(runs.training, "_build_validation", copy_finished_run)
    with pytest.raises(UserError, match="Another process"):
        runs.train(tiny_config, {"work_dir": "run", "randomness.seed": 1})
    assert has_same_weights("run", trained_run)
