"""The reference rows of `test`, and its reverse direction, against `score` on the same files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torchvision.transforms.functional import pil_to_tensor

from i2i_zoo import Translator
from i2i_zoo.checkpoint.format import open_checkpoint
from i2i_zoo.checkpoint.restoring import restore_generators
from i2i_zoo.engine import runs
from i2i_zoo.evaluation import score_directory
from i2i_zoo.structures.pixels import denormalize_pixels, normalize_pixels
from tests.helpers import METHODS, get_small_model_options, make_image_directories, train_small


def read_protocol(path="scores.json"):
    return json.loads(Path(path).read_text())["protocol"]


def compute_swd(outputs, real):
    return score_directory(outputs, real, metrics=["swd"], image_size=16, references=False)["swd"]


def test_the_reference_rows_equal_the_scores_of_the_directories(run_cli, tiny_config, trained_run, data_root):
    arguments = ["test", tiny_config, trained_run, "--work-dir", "scored", "--out", "scores.json"]
    assert "untranslated inputs: swd " in run_cli(*arguments)
    protocol = read_protocol()
    assert protocol["num_real_train"] == 3
    for key, name in dict(inputs="testA", real_train="trainB").items():
        assert protocol["references"][key] == pytest.approx(
            dict(swd=compute_swd(data_root / name, data_root / "testB"))
        )
    assert not any(Path(protocol[key]).is_absolute() for key in ("checkpoint", "data_root"))
    run_cli(*arguments, "--no-references")
    assert read_protocol()["references"] == {}


def test_without_training_images_their_row_is_omitted(run_cli, tiny_config, trained_run, data_root):
    shutil.copytree(data_root, "data", ignore=shutil.ignore_patterns("train*"))
    flags = ["--data-root", "data", "--work-dir", "scored", "--out", "scores.json"]
    assert "training images are not scored" in run_cli("test", tiny_config, trained_run, *flags)
    assert list(read_protocol()["references"]) == ["inputs"]


def test_the_reverse_direction_swaps_the_generator_the_directories_and_the_channels(run_cli, data_root):
    config = METHODS["cyclegan"]
    train_small(config, data_root, **{"model.channels": [3, 1], "model.identity_loss": None, "train_cfg.max_iters": 1})
    run_cli("test", config, "run", "--direction", "BtoA", "--out", "scores.json")
    protocol, (directory,) = read_protocol(), Path("run/test").glob("*/output")
    assert [protocol[key] for key in ("direction", "num_outputs", "num_real", "num_real_train")] == ["BtoA", 4, 6, 4]
    expected = Translator.from_checkpoint("run", direction="BtoA")(directory.with_name("input") / "1.png")
    assert (expected.mode, Image.open(directory.with_name("input") / "1.png").mode) == ("RGB", "L")
    np.testing.assert_allclose(np.array(Image.open(directory / "1.png"), dtype=int), np.array(expected), atol=1)
    swd = json.loads(Path("scores.json").read_text())["swd"]
    assert swd == pytest.approx(compute_swd(directory, data_root / "testA"))

    # A directory that the command names keeps its role.
    overrides = {"val_dataloader.dataset.source": str(data_root / "trainB")}
    runs.test(config, "run", overrides, "other.json", direction="BtoA")
    assert [read_protocol("other.json")[key] for key in ("num_outputs", "num_real")] == [3, 6]


def test_a_one_directional_model_cannot_be_reversed(run_cli_expect_error, tiny_config, trained_run):
    message = run_cli_expect_error("test", tiny_config, trained_run, "--direction", "BtoA", "--work-dir", "scored")
    assert "trained in one direction" in message and not Path("scored").exists()


def test_among_several_domains_the_target_selects_the_generator_and_both_real_sets(run_cli, run_cli_expect_error):
    config, names = "stargan/stargan_male2female", ["cat", "dog", "fox"]
    for directory, count in dict(fitting=2, held_out=3).items():
        make_image_directories(Path(directory), **{name: count + index for index, name in enumerate(names)})
    options = get_small_model_options(config) | {"train_cfg.max_iters": 1, "train_dataloader.num_workers": 0}
    options |= {"val_evaluator.fid": None, "train_dataloader.batch_size": 1}
    directories = [
        "--domains",
        *(f"fitting/{name}" for name in names),
        "--test-domains",
        *sorted(Path().glob("held_out/*")),
    ]
    flags = ["--image-size", 16, "--work-dir", "run", "--cfg-options", *(f"{k}={v}" for k, v in options.items())]
    run_cli("train", config, *directories, *flags)
    run_cli("test", config, "run", "--to", "fox", "--out", "scores.json")
    protocol, (directory,) = read_protocol(), Path("run/test").glob("*/output")
    assert [protocol[key] for key in ("to", "num_outputs", "num_real", "num_real_train")] == ["fox", 7, 5, 4]
    model = restore_generators(open_checkpoint("run")[1])
    source, output = (pil_to_tensor(Image.open(directory.with_name(key) / "cat/1.png")) for key in ("input", "output"))
    outputs = [model.get_inference_generators(to=name)[0](normalize_pixels(source[None]))[0] for name in names]
    errors = [denormalize_pixels(each).float().dist(output.float()) for each in outputs]
    assert 3 * errors[2] < min(errors[:2])
    assert "--overwrite" in run_cli_expect_error("test", config, "run", "--to", "dog", "--out", "scores.json")
    assert "--to NAME" in run_cli_expect_error("test", config, "run", "--direction", "BtoA")
