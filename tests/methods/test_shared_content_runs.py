"""MUNIT, UNIT, I2ISA and DRIT++ under the engine and in inference."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from i2i_zoo import Translator
from tests.helpers import has_same_weights, make_test_image, train_small
from tests.methods.harness import ModelHarness
from tests.runtime.test_cuda_graphs import compare_with_eager  # noqa: F401

# I2ISA's networks include all layers of MUNIT's and UNIT's.
CONFIGS = dict(i2isa="i2isa/i2isa_horse2zebra", unit="unit/unit_horse2zebra", drit="dritpp/dritpp_horse2zebra")
OVERRIDES = {"ema": True, "train_cfg.max_iters": 4, "default_hooks.checkpoint.interval": 2, "val_dataloader": None}


@pytest.fixture(scope="module", params=CONFIGS)
def finished_run(request, tmp_path_factory, data_root):
    """The config, and its work directory with iter_2.pth and iter_4.pth."""
    directory = tmp_path_factory.mktemp(request.param)
    train_small(CONFIGS[request.param], data_root, **OVERRIDES, work_dir=str(directory))
    return CONFIGS[request.param], directory


def test_resuming_is_exact(finished_run, data_root):
    config, directory = finished_run
    Path("run").mkdir()
    shutil.copy(directory / "iter_2.pth", "run")
    assert train_small(config, data_root, **OVERRIDES, resume=True).iter == 4
    assert has_same_weights("run/iter_4.pth", directory / "iter_4.pth")


def test_safetensors_translates_as_the_run_does(finished_run, run_cli):
    make_test_image(23, 18).save("in.png")
    run_cli("export", finished_run[1], "model.safetensors", "--direction", "BtoA")
    run_cli("translate", finished_run[1], "in.png", "expected.png", "--direction", "BtoA")
    run_cli("translate", "model.safetensors", "in.png", "actual.png")
    assert np.array_equal(Image.open("actual.png"), Image.open("expected.png"))


def test_tiles_share_the_statistics_of_the_whole_image(finished_run):
    generator = Translator.from_checkpoint(finished_run[1]).members[0]
    with torch.no_grad():
        # The initial output of DRIT++ is nearly constant.
        generator.to_image.conv.weight.normal_(std=0.1)
    image = np.array(make_test_image(128, 96))
    whole, tiled = (Translator(generator, tile=tile)(image).astype(float) for tile in (None, 80))
    separate = Translator(generator)(image[:48, :48])
    assert abs(tiled - whole).mean() < abs(separate - whole[:48, :48]).mean() / 4


@pytest.mark.slow
def test_onnx_matches_pytorch(finished_run, run_cli):
    # The command fails unless onnxruntime's outputs match PyTorch's at several sizes.
    run_cli("export", finished_run[1], "model.onnx")
    assert Path("model.onnx").stat().st_size


@pytest.mark.slow
@pytest.mark.parametrize("config", CONFIGS.values())
def test_a_replayed_step_equals_an_eager_one(compare_with_eager, config):  # noqa: F811
    replay_count, log = compare_with_eager(config, **{"train_cfg.max_iters": 10 if "drit" in config else 5})
    assert replay_count > 0 and log == []


@pytest.mark.parametrize("method", ["MUNIT", "UNIT", "DRIT"])
def test_the_losses_in_bfloat16_are_close_to_those_in_float32(method):
    harness = ModelHarness(method)
    harness.model.float()
    harness.batch = {key: images.float() for key, images in harness.batch.items()}
    expected = harness.run_step()
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        actual = harness.run_step()
    assert all(loss.dtype == torch.float32 for loss in actual.values())
    torch.testing.assert_close(actual, expected, rtol=0.05, atol=0)
