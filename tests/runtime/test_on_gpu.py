"""Real CUDA graphs, and the commands on a GPU."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import distributed

from i2i_zoo import Translator
from i2i_zoo.engine import distributed as processes
from i2i_zoo.engine.config import load_config
from i2i_zoo.engine.runs import train
from tests.helpers import METHODS, load_checkpoint_weights, make_test_image, train_small
from tests.runtime.quirks import quirk

pytestmark = pytest.mark.gpu
ITTR = "ittr/ittr-cut_horse2zebra"


@pytest.fixture
def replays(monkeypatch):
    """A list that grows by one entry for each replay of a CUDA graph."""
    entries, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: entries.append(replay(graph)))
    return entries


@pytest.fixture
def compare_with_eager(data_root, capsys, replays):
    """Trains with and without graphs, requires the same weights, and gives the replays and the log."""

    def run(config, **overrides):
        torch.compiler.reset()
        for role in load_config(config).optim_wrapper:
            # A learning rate that float32 holds, and an epsilon that keeps Adam from making a step of a rounding error.
            overrides |= {f"optim_wrapper.{role}.optimizer.lr": 2**-13, f"optim_wrapper.{role}.optimizer.eps": 1e-3}
        overrides |= {"train_cfg.max_iters": 12, "val_dataloader": None, "env_cfg.cudnn_benchmark": False}
        overrides["param_scheduler"] = dict(_delete_=True, type="StepLR", step_size=6, gamma=0.25)
        for name, graphs in dict(eager=False, replayed=True).items():
            train_small(config, data_root, **overrides, **{"work_dir": name, "fast_path.cuda_graphs": graphs})
        torch.testing.assert_close(
            load_checkpoint_weights("replayed"), load_checkpoint_weights("eager"), rtol=0, atol=1e-7
        )
        return len(replays), capsys.readouterr().out

    # A GPU sums some gradients in no fixed order. In float32, such rounding grows to several steps' worth.
    torch.set_default_dtype(torch.float64)
    yield run
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("config", "compile", "replay_count"),
    [
        (ITTR, False, 9),
        (ITTR, True, 9),
        ("cut/fastcut_horse2zebra", False, 9),
        # A pool is allocated in the first step, and the council's losses start in the second.
        (METHODS["cyclegan"], False, 8),
        (METHODS["lsesim"], False, 8),
        (METHODS["council"], False, 8),
        (METHODS["council"], True, 8),
    ],
)
def test_graphs_give_the_weights_of_eager_steps(compare_with_eager, config, compile, replay_count):
    count, log = compare_with_eager(config, **{"fast_path.compile": compile})
    assert count == replay_count and "CUDA graphs" not in log


@pytest.fixture
def train_full_width(data_root, monkeypatch):
    """Trains full-width networks in the default precision, with deterministic convolutions, and returns the weights."""
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)

    def run(config, name, **overrides):
        overrides |= {f"optim_wrapper.{role}.optimizer.lr": 2**-13 for role in load_config(config).optim_wrapper}
        overrides |= {"train_cfg.max_iters": 10, "train_dataloader.num_workers": 0, "randomness.seed": 0}
        overrides |= {"env_cfg.cudnn_benchmark": False, "default_hooks": dict(checkpoint=None, samples=None)}
        overrides |= dict(data_root=str(data_root), image_size=128, val_dataloader=None, param_scheduler=None)
        return train(config, overrides | dict(work_dir=name)).model.state_dict()

    return run


@pytest.mark.parametrize(
    ("config", "overrides"),
    [
        (ITTR, {}),
        (METHODS["cut"], {}),
        (METHODS["cyclegan"], {}),
        (METHODS["lsesim"], {"model.backbone.pretrained": False}),
        (METHODS["council"], {"model.num_members": 2, "model.council_start": 0, "model.focus_start": 0}),
    ],
    ids=["ittr", "cut", "cyclegan", "lsesim", "council"],
)
@pytest.mark.parametrize(("kernels", "stream_count"), [(False, 1), (True, 8)], ids=["default", "kernels"])
def test_replays_equal_eager_steps_in_the_default_precision(
    train_full_width, replays, config, overrides, kernels, stream_count
):
    overrides = overrides | {"fast_path.kernels": kernels, "fast_path.streams": stream_count}
    expected = train_full_width(config, "eager", **overrides, **{"fast_path.cuda_graphs": False})
    torch.testing.assert_close(train_full_width(config, "replayed", **overrides), expected, rtol=0, atol=0)
    assert len(replays) >= 6


def test_a_graph_holds_the_all_reduce_of_an_nccl_group(train_full_width, replays, monkeypatch, tmp_path):
    expected, captured, all_reduce = train_full_width(METHODS["cut"], "single"), [], distributed.all_reduce

    def record_all_reduce(*args, **kwargs):
        captured.append(torch.cuda.is_current_stream_capturing())
        return all_reduce(*args, **kwargs)

    monkeypatch.setattr(distributed, "all_reduce", record_all_reduce)
    monkeypatch.setenv("RANK", "0")
    distributed.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        actual = train_full_width(METHODS["cut"], "grouped", launcher="pytorch")
    finally:
        distributed.destroy_process_group()
        processes.get_host_group.cache_clear()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    # One bucket for each of the two optimizers.
    assert (sum(captured), len(replays)) == (2, 14)


def test_float16_replays_adjust_the_loss_scale_as_eager_steps_do(train_full_width, replays):
    overrides = {"fast_path.precision": "float16", "model.generator.num_blocks": 1}
    expected = train_full_width(METHODS["council"], "eager", **overrides, **{"fast_path.cuda_graphs": False})
    torch.testing.assert_close(train_full_width(METHODS["council"], "replayed", **overrides), expected, rtol=0, atol=0)
    assert len(replays) == 7


def test_a_late_start_is_captured_again(compare_with_eager):
    assert compare_with_eager(METHODS["council"], **{"model.council_start": 5, "model.focus_start": 5})[0] == 6


def test_a_replay_skips_an_update_that_is_not_finite(compare_with_eager):
    replays, log = compare_with_eager(METHODS["cut"], **quirk("spoils"))
    assert replays == 9 and "is not finite" in log


@pytest.mark.parametrize("name", ["reads", "scales"])
def test_training_continues_after_a_capture_fails(compare_with_eager, name):
    replays, log = compare_with_eager(METHODS["cut"], **quirk(name))
    assert replays == 0 and "capture failed" in log


def test_a_run_resumes_on_a_gpu_and_on_a_cpu(data_root, monkeypatch):
    overrides = {"train_cfg.max_iters": 12, "default_hooks.checkpoint.interval": 6, "fast_path.tf32": False}
    overrides |= {f"optim_wrapper.{role}.optimizer.eps": 1e-3 for role in ("generator", "discriminator")}

    def resume_run():
        Path("run/iter_12.pth").unlink()
        Path("run/last_checkpoint").write_text(str(Path("run/iter_6.pth").resolve()))
        return train_small(METHODS["cyclegan"], data_root, **overrides, resume=True)

    train_small(METHODS["cyclegan"], data_root, **overrides)
    expected = load_checkpoint_weights("run")
    resume_run()
    torch.testing.assert_close(load_checkpoint_weights("run"), expected, rtol=0, atol=1e-4)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert resume_run().fast_path.device.type == "cpu"
    # A CPU draws other random numbers.
    torch.testing.assert_close(load_checkpoint_weights("run"), expected, rtol=0, atol=5e-3)


@pytest.mark.parametrize(("tile", "fast", "levels"), [(None, None, 1), (32, None, 1), (None, True, 8)])
def test_translations_equal_those_on_a_cpu(trained_run, tile, fast, levels):
    gpu = Translator.from_checkpoint(trained_run, "native", tile, fast=fast)
    cpu = Translator.from_checkpoint(trained_run, "native", tile, device="cpu")
    gpu.prepare_for_images(50, 41, 20)
    assert gpu.device.type == "cuda"
    for seed, size in enumerate([(50, 41)] * 4 + [(36, 44), (50, 41)]):
        for scale, dtype in ((1, np.uint8), (257, np.uint16)):
            image = np.array(make_test_image(*size, seed), dtype) * scale
            assert np.abs(gpu(image) / scale - cpu(image) / scale).mean() < levels / 4
    assert len(gpu._replays.cache.graphs) == (tile is None)
