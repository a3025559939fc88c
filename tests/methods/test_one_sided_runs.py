"""Complete runs of pix2pix, GcGAN, DistanceGAN, and of CUT with a few pairs."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from i2i_zoo.runtime import cuda_graphs
from tests.helpers import METHODS, has_same_weights, make_test_image, train_small
from tests.runtime.tape import Tape

FEW_PAIRS = {
    "train_dataloader.dataset.truth": "few",
    "model.losses.paired": dict(type="L1Loss", inputs=["output", "truth"]),
}
CASES = dict(
    pix2pix=("pix2pix/pix2pix_facades", {}),
    gcgan=("gcgan/gcgan_horse2zebra", {"model.pool_size": 2}),
    distancegan=("distancegan/distancegan_horse2zebra", {"model.pool_size": 2}),
    few_pairs=(METHODS["cut"], FEW_PAIRS),
)


def train_case(name, data_root, **overrides):
    """Train `name` in the directory `data`. pix2pix gets side-by-side files, and the others `data_root` and `few`."""
    for split in ("train", "test") if name == "pix2pix" else ():
        Path("data", split).mkdir(parents=True, exist_ok=True)
        for index in range(3):
            label = make_test_image(20, 18, index)
            Image.fromarray(np.hstack([ImageOps.invert(label), label])).save(f"data/{split}/{index}.png")
    if name != "pix2pix":
        shutil.copytree(data_root, "data", dirs_exist_ok=True)
        shutil.copytree(data_root / "trainB", "data/few", dirs_exist_ok=True)
    return train_small(CASES[name][0], "data", **CASES[name][1] | overrides)


@pytest.mark.parametrize("name", CASES)
def test_resuming_and_replaying_are_exact(name, data_root, monkeypatch):
    monkeypatch.setitem(cuda_graphs.CAPTURE_FUNCTIONS, "cpu", Tape.record)
    monkeypatch.setattr(Tape, "replays", 0)
    # The CPU stands in for the device, so its random numbers do not count as the host's.
    monkeypatch.setattr(cuda_graphs, "get_host_rng_state", tuple)
    # The graphs read the learning rate as float32, which holds this one exactly.
    overrides = {f"optim_wrapper.{role}.optimizer.lr": 2**-12 for role in ("generator", "discriminator")}
    overrides |= {"param_scheduler": None, "train_cfg.max_iters": 7, "val_dataloader": None, "ema": True}
    overrides |= {"default_hooks.checkpoint.interval": 5}
    train_case(name, data_root, **overrides, **{"fast_path.cuda_graphs": True})
    assert Tape.replays >= 3
    Path("run/iter_7.pth").rename("expected.pth")
    # The last two steps were replays, and now run eagerly.
    train_case(name, data_root, **overrides, **{"fast_path.cuda_graphs": False, "resume": True})
    assert has_same_weights("run/iter_7.pth", "expected.pth")


@pytest.mark.parametrize("name", ["pix2pix", "gcgan", "distancegan"])
def test_a_run_is_tested_exported_and_translated_in_tiles(name, data_root, run_cli):
    train_case(name, data_root, **{"train_cfg.max_iters": 1})
    assert ("mae" in run_cli("test", CASES[name][0], "run")) == (name == "pix2pix")
    run_cli("export", "run", "model.safetensors")
    make_test_image(40, 28).save("photo.png")
    for index, checkpoint in enumerate(["run", "model.safetensors"]):
        run_cli("translate", checkpoint, "photo.png", f"{index}.png", "--size", "native", "--tile", 32)
    assert np.array_equal(Image.open("0.png"), Image.open("1.png")) and Image.open("0.png").size == (40, 28)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pix2pix", "distancegan"])
def test_affine_instance_norms_export_to_onnx(name, data_root, run_cli):
    train_case(name, data_root, **{"train_cfg.max_iters": 1, "val_dataloader": None})
    # The command compares the exported model with the generator.
    assert "within" in run_cli("export", "run", "model.onnx")
