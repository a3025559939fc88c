"""Checkpoints of every released format, which every later release must open.

Never regenerate them. Each is two steps of a shipped config with tiny networks, on generated images. Beside it is
its translation, with seed 1, of `make_test_image(16, 16)` in format 1 and of `make_test_image(24, 16)` in format 2.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.config import Config
from PIL import Image

from i2i_zoo import Translator
from i2i_zoo.checkpoint.format import read_checkpoint
from i2i_zoo.data.images import Plane
from tests.helpers import METHODS, make_image_directories, make_test_image

FORMAT_1 = Path(__file__).parent / "format_1"
FORMAT_2 = Path(__file__).parent / "format_2"


@pytest.mark.parametrize("method", METHODS)
def test_format_1_reproduces_its_stored_translation(method):
    output = Translator.from_checkpoint(FORMAT_1 / f"{method}.pth")(make_test_image(16, 16), seed=1)
    np.testing.assert_allclose(np.array(output, dtype=int), Image.open(FORMAT_1 / f"{method}.png"), atol=1)


@pytest.mark.parametrize("name", ["cut.pth", "council.safetensors"])
def test_format_2_reproduces_its_stored_translation(name):
    output = Translator.from_checkpoint(FORMAT_2 / name)(make_test_image(24, 16), seed=1)
    np.testing.assert_allclose(np.array(output, dtype=int), Image.open((FORMAT_2 / name).with_suffix(".png")), atol=1)


@pytest.mark.parametrize(
    "path",
    [*(FORMAT_1 / f"{method}.pth" for method in METHODS), FORMAT_2 / "cut.pth"],
    ids=lambda path: f"{path.parent.name}-{path.stem}",
)
def test_every_format_resumes(run_cli, path):
    make_image_directories(Path("data"), trainA=2, trainB=2)
    Path("run").mkdir()
    shutil.copy(path, "run/iter_2.pth")
    meta = read_checkpoint(Path("run/iter_2.pth"))["meta"]
    Config(meta["config"]).dump("config.py")
    flags = ["--resume", "--work-dir", "run", "--max-iters", 3, "--data-root", "data"]
    run_cli("train", "config.py", *flags)
    optimizers = read_checkpoint(Path("run/iter_3.pth"))["optimizer"]
    assert {int(state["state"][0]["step"]) for name, state in optimizers.items() if "generator" in name} == {3}


@pytest.mark.parametrize(("method", "resize"), [("cut", "square"), ("council", "short_side")])
def test_format_1_gets_the_resizing_that_its_training_used(method, resize):
    meta = read_checkpoint(FORMAT_1 / f"{method}.pth")["meta"]
    assert meta["format_version"] == 2
    assert meta["images"] == dict(resize=resize, size=16, crop_size=None, image_size=16, white_level=[65535] * 2)


def test_format_1_of_crops_without_a_config_keeps_each_images_own_scale():
    checkpoint = torch.load(FORMAT_1 / "cut.pth")
    checkpoint["meta"]["images"]["size"] = None
    del checkpoint["meta"]["config"]
    torch.save(checkpoint, "crops.pth")
    image = Translator.from_checkpoint("crops.pth").preprocess_image(Plane(np.array(make_test_image(50, 9))))
    assert image.pixels.shape == (9, 50, 3)
