"""Replayed training steps, with a stand-in for CUDA graphs."""

from types import SimpleNamespace

import pytest
import torch

from i2i_zoo.engine import graph_step
from i2i_zoo.engine.config import load_config
from i2i_zoo.runtime import cuda_graphs
from tests.helpers import METHODS, MethodHarness, load_checkpoint_weights, train_small
from tests.runtime.quirks import quirk
from tests.runtime.tape import Tape


@pytest.fixture
def compare_with_eager(data_root, monkeypatch, capsys):
    """Trains with and without replays, requires the same weights and log, and gives the replays and the log."""
    monkeypatch.setitem(cuda_graphs.CAPTURE_FUNCTIONS, "cpu", Tape.record)
    monkeypatch.setattr(Tape, "replays", 0)

    def run(config, on_host=False, **overrides):
        if not on_host:
            # The CPU stands in for the device, so its random numbers are not the host's.
            monkeypatch.setattr(cuda_graphs, "get_host_rng_state", tuple)
        # Learning rates that float32 holds exactly, so that the weights must be equal to the bit.
        overrides |= {f"optim_wrapper.{role}.optimizer.lr": 2**-12 for role in load_config(config).optim_wrapper}
        overrides["param_scheduler"] = dict(_delete_=True, type="StepLR", step_size=2, gamma=0.5)
        logs = []
        for name, graphs in dict(eager=False, replayed=True).items():
            run = {"work_dir": name, "fast_path.cuda_graphs": graphs, "train_cfg.max_iters": 12, "val_dataloader": None}
            runner = train_small(config, data_root, **run | overrides)
            lines = next(runner.work_directory.glob("*/vis_data/scalars.json")).read_text().splitlines()
            logs.append([line for line in lines if "time/" not in line])
        torch.testing.assert_close(
            load_checkpoint_weights("replayed"), load_checkpoint_weights("eager"), rtol=0, atol=0
        )
        assert logs[1] == logs[0]
        return Tape.replays, [line for line in capsys.readouterr().out.splitlines() if "CUDA graphs" in line]

    return run


@pytest.mark.parametrize(
    ("config", "overrides", "replays"),
    [
        ("ittr/ittr-cut_horse2zebra", {"ema": True, "optim_wrapper.generator.clip_grad": dict(max_norm=0.1)}, 9),
        # A pool is allocated in the first step.
        (METHODS["cyclegan"], {"model.pool_size": 5}, 8),
        (METHODS["lsesim"], {}, 8),
        # Steps 3 and 4, and 8 to 11.
        (METHODS["council"], {"model.council_start": 5, "model.focus_start": 5}, 6),
        (METHODS["cut"], quirk("starts"), 6),
        # A graph for the even steps, and one for the odd.
        (METHODS["cut"], quirk("alternates"), 6),
    ],
)
def test_replays_follow_the_data_the_schedules_and_the_loss_starts(compare_with_eager, config, overrides, replays):
    assert compare_with_eager(config, **overrides) == (replays, [])


@pytest.mark.parametrize(
    ("config", "overrides", "reason"),
    [
        (METHODS["cut"], quirk("draws") | {"on_host": True}, "on the CPU"),
        (METHODS["cut"], {"optim_wrapper.generator.accumulative_counts": 2}, "accumulates"),
        (METHODS["cut"], quirk("scales"), "capture failed"),
        (METHODS["cut"], quirk("reads"), "the host waited"),
    ],
)
def test_a_step_that_a_replay_would_get_wrong_runs_eagerly_and_logs_why(compare_with_eager, config, overrides, reason):
    replays, (log,) = compare_with_eager(config, **overrides)
    assert replays == 0 and reason in log


@pytest.mark.parametrize(
    "config",
    [
        *METHODS.values(),
        "cut/fastcut_horse2zebra",
        "mixed/ittr-council_glasses",
        "recipes/small",
        "recipes/recommended",
        "recipes/council",
    ],
)
def test_no_step_reads_from_its_device_or_draws_on_the_host(config):
    # The meta device holds no values, so any attempt to read one fails.
    model, images = (
        MethodHarness(config).model.to("meta"),
        torch.empty(2, 2, 3, 16, 16, dtype=torch.float64, device="meta"),
    )
    optimizers = dict.fromkeys(model.optimized(), SimpleNamespace(update_params=torch.Tensor.backward))
    before = cuda_graphs.get_host_rng_state()
    model.step(*images, optimizers, 10**6)
    assert cuda_graphs.get_host_rng_state() == before


@pytest.mark.parametrize("name", ["counts", "remembers"])
def test_a_step_that_changes_its_own_attributes_is_never_captured(compare_with_eager, monkeypatch, name):
    monkeypatch.setattr(graph_step, "_MAX_CHANGES", 8)
    replays, (log,) = compare_with_eager(METHODS["cut"], **quirk(name))
    assert replays == 0 and "keeps changing" in log


def test_a_replay_skips_an_update_that_is_not_finite(compare_with_eager, monkeypatch):
    def run_with_nan(self, batch, iteration, call=graph_step.CUDAGraphTrainStep.__call__):
        if iteration != 6:
            return call(self, batch, iteration)
        before = {name: x.clone() for name, x in self.model.state_dict().items()}
        self.model.generator.stem.conv.bias.data.fill_(torch.nan)
        with torch.random.fork_rng():
            result = call(self, batch, iteration)
        self.model.generator.stem.conv.bias.data.copy_(before["generators.0.stem.conv.bias"])
        torch.testing.assert_close(self.model.state_dict(), before, rtol=0, atol=0)
        assert not result.norms["generator"].isfinite()
        return call(self, batch, iteration)

    monkeypatch.setattr(graph_step.CUDAGraphTrainStep, "__call__", run_with_nan)
    assert compare_with_eager(METHODS["cut"])[0] == 10
