"""Two CPU processes, on loopback."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.distributed.launcher import LaunchConfig

from i2i_zoo.checkpoint.format import read_checkpoint
from i2i_zoo.engine import runs, training_state
from i2i_zoo.engine.config import flatten_config
from i2i_zoo.errors import UserError
from tests.engine.on_two_ranks import CASES
from tests.helpers import METHODS, ROOT, has_same_weights, load_checkpoint_weights, make_image_directories, train_small

LOOPBACK_FLAGS = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(ROOT), "PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(scope="module")
def runs_directory(tmp_path_factory):
    """The directory with the runs of on_two_ranks.py. The test images do not divide evenly."""
    runs_directory = make_image_directories(tmp_path_factory.mktemp("ranks"), trainA=5, trainB=3, testA=7, testB=4)
    for name, (config, overrides) in CASES.items():
        train_small(
            config,
            runs_directory,
            **overrides | {"train_cfg.max_iters": 2},
            work_dir=str(runs_directory / name / "moved"),
        )
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *LOOPBACK_FLAGS]
    subprocess.run(
        [*launch, "-m", "tests.engine.on_two_ranks", runs_directory],
        cwd=runs_directory,
        env=ENVIRONMENT,
        check=True,
        timeout=400,
    )
    return runs_directory


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_signal_to_one_rank_stops_both_and_they_resume_exactly(runs_directory, name):
    assert sorted(path.name for path in (runs_directory / name).glob("interrupted/iter_*")) == [
        "iter_4.pth",
        "iter_6.pth",
    ]
    assert has_same_weights(runs_directory / name / "uninterrupted", runs_directory / name / "interrupted")


@pytest.mark.slow
def test_replayed_steps_average_gradients_as_eager_steps_do(runs_directory):
    assert [torch.load(runs_directory / f"replay_count{rank}.pt") for rank in (0, 1)] == [3, 3]
    assert has_same_weights(runs_directory / "replayed", runs_directory / "eager")


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_ranks_get_their_own_data_and_noise_unless_members_are_sharded(runs_directory, name):
    first, second = (torch.load(runs_directory / name / f"interrupted/rank{rank}.pt") for rank in (0, 1))
    assert [first[key].equal(second[key]) for key in first] == [name == "spread"] * 2


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_scores_equal_those_of_a_single_process(runs_directory, name):
    config, run = CASES[name][0], runs_directory / name / "uninterrupted"
    assert torch.load(run.parent / "scores0.pt") == pytest.approx(
        runs.test(config, run, dict(work_dir="scored")), abs=2e-3
    )
    validated, tested = read_checkpoint(run / "best.pth")["meta"]["scores"], runs.test(config, run / "best.pth")
    assert validated == pytest.approx({key: tested[key] for key in validated}, abs=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_checkpoints_move_between_one_process_and_two(runs_directory, name):
    (config, overrides), latest = CASES[name], runs_directory / name / "moved/iter_6.pth"
    assert len(read_checkpoint(latest)["ranks"]) == 2
    shutil.copytree(latest.parent, "run")
    train_small(config, runs_directory, **overrides | {"train_cfg.max_iters": 7})
    saved = read_checkpoint(Path("run/iter_7.pth"))
    assert {int(each["state"][0]["step"]) for key, each in saved["optimizer"].items() if "generator" in key} == {7}


@pytest.mark.slow
def test_a_sharded_council_trains_as_it_does_in_one_process(runs_directory, set_thread_count):
    set_thread_count(
        int(os.environ.get("OMP_NUM_THREADS", "1"))
    )  # As torchrun does, so that sums have the same rounding.
    train_small(METHODS["council"], runs_directory, **CASES["council"][1])
    torch.testing.assert_close(
        load_checkpoint_weights(runs_directory / "spread/uninterrupted"), load_checkpoint_weights("run"), rtol=0, atol=0
    )


def test_only_a_council_can_be_sharded(data_root):
    with pytest.raises(UserError, match="CycleGAN is not"):
        train_small(METHODS["cyclegan"], data_root, spread_members=True)


class DeviceTensor(torch.Tensor):
    """Stands in for a tensor on a GPU."""

    def cpu(self):
        with torch._C.DisableTorchFunctionSubclass():
            return self.clone()


def test_a_sharded_councils_optimizer_state_is_sent_from_the_cpu(data_root, monkeypatch):
    runner, payloads = train_small(METHODS["council"], data_root, **{"train_cfg.max_iters": 1}, val_dataloader=None), []
    runner._rank, runner.model.member_hosts = 1, 2
    for wrapper in runner.optim_wrapper.values():
        for moments in wrapper.optimizer.state.values():
            moments.update({name: value.as_subclass(DeviceTensor) for name, value in moments.items()})
    monkeypatch.setattr(training_state, "gather_object", lambda payload, group: payloads.append(payload))
    training_state.gather_training_state(runner)
    tensors = [value for _, value in flatten_config(payloads[0]["optimizer"]) if isinstance(value, torch.Tensor)]
    assert {type(tensor) for tensor in tensors} == {torch.Tensor}


def test_the_launch_script_extends_torchruns_shutdown_timeout(monkeypatch):
    Path("python").write_text("#!/bin/sh\nenv | grep ^TORCH_ELASTIC\n")
    Path("python").chmod(0o755)
    command = ["bash", ROOT / "tools/dist_train.sh", "config", "2"]
    for line in subprocess.check_output(command, env={**ENVIRONMENT, "PYTHON": "./python"}, text=True).splitlines():
        monkeypatch.setenv(*line.split("="))
    assert LaunchConfig(min_nodes=1, max_nodes=1, nproc_per_node=2).shutdown_timeout == 1800


@pytest.mark.slow
def test_the_slurm_script_trains_two_processes_as_one_with_twice_the_batch(run_cli, tiny_config, tmp_path):
    # With every position sampled, a step draws nothing at random. SGD keeps rounding errors small.
    options = ["--cfg-options", "model.head.num_patches=256", "fast_path.precision=float32", "train_cfg.max_iters=3"]
    options += [f"optim_wrapper.{name}.optimizer=dict(type=SGD,lr=0.00001)" for name in ("generator", "discriminator")]
    # Stand-ins for Slurm's commands, on a cluster of one node.
    for name, body in dict(srun='exec "$@"', scontrol="echo 127.0.0.1").items():
        Path(name).write_text(f"#!/bin/sh\n{body}\n")
        Path(name).chmod(0o755)
    slurm = dict(SLURM_JOB_NUM_NODES="1", SLURM_JOB_NODELIST="node", SLURM_NODEID="0", SLURM_GPUS_ON_NODE="2")
    command = ["bash", "tools/slurm_train.sh", tiny_config, "--work-dir", tmp_path / "two runs", *options]
    path = f"{tmp_path}:{os.environ['PATH']}"
    subprocess.run(command, cwd=ROOT, env={**ENVIRONMENT, **slurm, "PATH": path}, check=True, timeout=200)
    run_cli("train", tiny_config, "--batch-size=2", "--work-dir=one", *options)
    one, two = (read_checkpoint(Path(name, "best.pth")) for name in ("one", "two runs"))
    torch.testing.assert_close(two["state_dict"], one["state_dict"], atol=2e-6, rtol=0)
    assert two["meta"]["scores"] == pytest.approx(one["meta"]["scores"], abs=0.01)
