"""The command `sweep`. Tests that start processes are marked slow, and the others train in this process."""

import json
import os
import re
import signal
import string
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

from i2i_zoo.analysis import sweep_execution
from i2i_zoo.analysis.sweep import create_run_name
from i2i_zoo.checkpoint.format import list_numbered_checkpoints
from i2i_zoo.checkpoint.metadata import read_meta
from i2i_zoo.cli.sweep import parse_grid
from i2i_zoo.engine.runs import train
from tests.helpers import ROOT, has_same_weights

# Blocks the second step of the first attempt until a stop signal arrives.
WAITING_HOOK = """
import time
from pathlib import Path
from mmengine.hooks import Hook
from i2i_zoo.registry import HOOKS

@HOOKS.register_module()
class WaitingHook(Hook):
    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if batch_idx == 1 and not Path("waiting").exists():
            Path("waiting").touch()
            while not runner.signals.received_signal:
                time.sleep(0.05)
"""
WAITING_OPTIONS = ["--cfg-options", "custom_imports.imports=waiting_hook", "custom_hooks=[dict(type=WaitingHook)]"]
SLURM_SCRIPTS = dict(
    sbatch='cp "$1" submitted.sh; ulimit -d > memory_limit; echo Submitted batch job 7',
    srun='while [[ $1 == --* || $1 == *.out ]]; do shift; done; exec "$@"',
    squeue="cat queue 2> /dev/null || true",
    scontrol='echo "$@" > scontrol.log',
    sacct="true",
)


@pytest.fixture
def trained_names(monkeypatch):
    """Makes a sweep train in this process, and lists the name of each run that it starts."""
    names = []

    def train_in_process(runs, devices):
        names.extend(run.directory.name for run in runs)
        return sum(run.train(devices[0]) != 0 for run in runs)

    monkeypatch.setattr(sweep_execution, "train_locally", train_in_process)
    return names


@pytest.fixture
def fake_slurm(tmp_path, monkeypatch):
    (directory := tmp_path / "bin").mkdir()
    for name, script in SLURM_SCRIPTS.items():
        (directory / name).write_text(f"#!/bin/bash\n{script}\n")
        (directory / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{directory}{os.pathsep}{os.environ['PATH']}")


def wait_until_exists(path, process, timeout=300):
    deadline = time.monotonic() + timeout
    while not Path(path).exists():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.05)


def test_grid_values_are_split_only_at_outer_commas():
    options = ["a=(0.5,0.9), [0,1]", "b=dict(type=X, keep=[1, 2]),None", "c='x,y',it's,that's", "d=1"]
    assert parse_grid(options) == dict(
        a=["(0.5,0.9)", "[0,1]"], b=["dict(type=X, keep=[1, 2])", "None"], c=["'x,y'", "it's", "that's"], d=["1"]
    )


def test_run_names_are_safe_distinct_and_independent_of_the_order_of_keys():
    values = {"model.generator.width": 8, "model.generator.block.type": "DPSA"}
    assert (
        create_run_name(values, 1) == create_run_name(dict(reversed(values.items())), 1) == "block=DPSA,width=8,seed=1"
    )
    random = np.random.default_rng(0)
    texts = {"".join(random.choice([*string.punctuation, *"aé \n"], random.integers(0, 300))) for _ in range(300)}
    names = {create_run_name({"a.key": text, text: "../b"}, 0) for text in texts}
    assert len(names) == len(texts) and all(re.fullmatch(r"[\w.+=,-]{1,200}", name, re.ASCII) for name in names)


def test_a_sweep_equals_single_runs_and_trains_only_what_is_left(
    run_cli, run_cli_expect_error, tiny_config, trained_names
):
    command = ["sweep", tiny_config, "--work-dir", "out", "--no-validate", "--grid", "model.generator.width=4,6"]
    run_cli(*command, "--max-iters", 1, "--seeds", 3)
    overrides = {"model.generator.width": 6, "randomness.seed": 3, "train_cfg.max_iters": 1, "val_dataloader": None}
    train(tiny_config, overrides | dict(work_dir="single"))
    assert has_same_weights("single", "out/width=6,seed=3")
    assert "0 of 2 runs" in run_cli(*command, "--max-iters", 1, "--seeds", 3, "--cfg-options", "log_level=ERROR")
    listing = run_cli(*command, "--max-iters", 1, "--seeds", 3, 4, "--dry-run")
    assert listing.split()[-2:] == ["width=4,seed=4", "width=6,seed=4"]
    assert trained_names == ["width=4,seed=3", "width=6,seed=3"]
    run_cli(*command, "--max-iters", 2, "--seeds", 3)
    assert read_meta(Path("out/width=6,seed=3"))["iter"] == 2
    option = "optim_wrapper.generator.optimizer.lr=0.5"
    assert "lr was 0.0002 and is now 0.5" in run_cli_expect_error(*command, "--seeds", 3, "--cfg-options", option)
    Path("out/width=4,seed=3/sweep_run.json").unlink()
    assert "without a valid sweep_run.json" in run_cli_expect_error(*command, "--seeds", 3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--grid image_size", "KEY=A,B"),
        ("--grid image_size=16,", "no empty value"),
        ("--grid image_size=16 image_size=20", "twice"),
        ("--grid optim_wrapper.generator.optimizer.lr=1e-3,0.001", "occurs twice"),
        ("--seeds 1 1", "occurs twice"),
        ("--seeds 1 --seed 2", "not both"),
        ("--grid randomness.seed=1,2", "Use --seeds"),
        ("--grid train_cfg.max_iters=1,2 --max-iters 3", "also set by a flag"),
        ("--grid model.generator.widht=4,6", "Did you mean 'width'"),
        ("--grid model.generator.type=ITTRGenerator,Missing", "Missing"),
        ("--devices cpu cuda:1", "not available"),
        ("--devices cpu --slurm", "cannot be combined"),
        ("--launcher pytorch", "one process"),
        ("--slurm partiton=gpu", "partiton"),
        ("--slurm time=1:00:00", "in minutes"),
        ("--slurm nodes=2", "one process"),
    ],
)
def test_an_invalid_sweep_writes_nothing(run_cli_expect_error, tiny_config, fake_slurm, flags, message):
    assert message in run_cli_expect_error("sweep", tiny_config, *flags.split())
    assert not Path("work_dirs").exists()


def test_a_directory_takes_one_sweep_at_a_time(run_cli_expect_error, tiny_config, fake_slurm):
    with FileLock("out/.lock"):
        assert "Another process" in run_cli_expect_error("sweep", tiny_config, "--work-dir", "out")
    Path("queue").write_text("7_1")
    assert "queue (7_1)" in run_cli_expect_error("sweep", tiny_config, "--work-dir", "out", "--slurm")
    assert not Path("submitted.sh").exists()


@pytest.mark.slow
def test_a_stopped_sweep_resumes_exactly_and_a_failed_run_stops_no_other(tiny_config):
    Path("waiting_hook.py").write_text(WAITING_HOOK)
    command = [sys.executable, ROOT / "tools/sweep.py", tiny_config, "--work-dir", "out", "--no-validate"]
    command += [*WAITING_OPTIONS, "--grid", "train_dataloader.dataset.source=trainA,missing,testA"]
    with subprocess.Popen(command) as process:
        try:
            wait_until_exists("waiting", process)
        finally:
            process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    assert [path.as_posix() for path in Path("out").glob("*/*.pth")] == ["out/source=trainA,seed=0/iter_2.pth"]
    result = subprocess.run([*command, "--devices", "cpu", "cpu"], capture_output=True, text=True)
    assert result.returncode == 1 and "1 of 3 runs failed" in result.stderr
    # Two runs start at once, and the third only after one has ended.
    assert re.search(r"\[1/3\].*\n\[2/3\].*\n.* ran for (?s:.*)\[3/3\]", result.stdout)
    assert re.search(r"source=missing,seed=0 .* failed: .*missing' does not exist", result.stdout)
    assert "Resuming from" in Path("out/source=trainA,seed=0/console.log").read_text()
    train(tiny_config, dict(work_dir="single", val_dataloader=None))
    assert has_same_weights("single", "out/source=trainA,seed=0")
    assert json.loads(Path("out/source=testA,seed=0/sweep_run.json").read_text())["is_finished"]


def test_slurm_gets_one_array_with_the_parameters(run_cli, tiny_config, fake_slurm):
    output = run_cli("sweep", tiny_config, "--seeds", 0, 1, 2, "--slurm", "partition=a,b", "time=30", "mem=32G")
    assert "Job 7_2: seed=2" in output
    flags = set(re.findall(r"#SBATCH --(.*)", Path("submitted.sh").read_text()))
    assert {"array=0-2%3", "partition=a,b", "time=30", "mem=32G", "gpus-per-node=1", "signal=USR2@120"} <= flags
    assert Path("memory_limit").read_text() == subprocess.check_output(["bash", "-c", "ulimit -d"], text=True)


@pytest.mark.slow
def test_a_slurm_job_saves_at_its_time_limit_and_resumes_when_requeued(run_cli, tiny_config, fake_slurm, monkeypatch):
    Path("waiting_hook.py").write_text(WAITING_HOOK)
    monkeypatch.setattr(sys, "path", [*sys.path])
    command = ["sweep", tiny_config, "--work-dir", "out", "--no-validate", *WAITING_OPTIONS, "--slurm"]
    run_cli(*command)
    environment = os.environ | dict(SLURM_JOB_ID="7", PYTHONPATH=str(ROOT))
    # The signal goes to every process of the job, and the trap keeps the batch script alive.
    job = ["bash", "-c", "trap : USR2; source submitted.sh"]
    with subprocess.Popen(job, env=environment, process_group=0) as process:
        try:
            wait_until_exists("waiting", process)
        finally:
            os.killpg(process.pid, signal.SIGUSR2)
    assert [path.name for path in list_numbered_checkpoints(Path("out/seed=0"))] == ["iter_2.pth"]
    subprocess.run(job, env=environment, check=True)
    assert Path("scontrol.log").read_text() == "requeue 7\n" and read_meta(Path("out/seed=0"))["iter"] == 4
    assert "0 of 1 runs" in run_cli(*command)
