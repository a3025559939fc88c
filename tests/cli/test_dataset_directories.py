"""Training and translating on directories with mixed depths, channels, sizes and corrupt files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from mmengine.hooks import Hook
from PIL import Image

from i2i_zoo import Translator
from i2i_zoo.data import Pipeline
from i2i_zoo.data.arrays import convert_depth
from i2i_zoo.data.calibration import detect_white_level
from i2i_zoo.data.domains import Domain
from i2i_zoo.data.images import write_image
from i2i_zoo.engine import runs
from i2i_zoo.engine.config import load_config
from i2i_zoo.engine.config_files import SHIPPED_CONFIG_DIRECTORY
from i2i_zoo.errors import UserError
from i2i_zoo.models import ITTRGenerator
from i2i_zoo.registry import HOOKS
from tests.helpers import (
    METHODS,
    has_same_weights,
    load_checkpoint_weights,
    make_image_directories,
    make_test_image,
    read_image,
    train_small,
)

CROP_OVERRIDES = {
    "train_dataloader.dataset.pipeline": [dict(type="RandomCrop")],
    "train_dataloader.dataset.late_pipeline": None,
}


def copy_and_convert(root, convert_fn, pattern="*/*.png"):
    shutil.copytree(root, "converted")
    for path in Path("converted").glob(pattern):
        write_image(convert_fn(read_image(path)), path)
    return "converted"


def test_a_directory_that_mixes_8_and_16_bits_trains_like_an_8_bit_one(tiny_config, data_root):
    mixed = copy_and_convert(data_root, lambda pixels: convert_depth(pixels, np.uint16), "*/[02].png")
    for name, root in dict(clean=str(data_root), mixed=mixed).items():
        runs.train(
            tiny_config, {**CROP_OVERRIDES, "data_root": root, "work_dir": name, "train_dataloader.batch_size": 3}
        )
    assert has_same_weights("clean", "mixed")


@pytest.mark.parametrize("channels", [1, 3])
def test_16_bit_images_round_trip_through_a_model(run_cli, trained_run, channels):
    pixels = np.random.default_rng(0).integers(300, 65000, (9, 14, channels), dtype=np.uint16)
    identity = ITTRGenerator(in_channels=channels, out_channels=channels, width=2, num_blocks=1, input_skip=True)
    assert np.array_equal(Translator(identity)(pixels), pixels)
    write_image(pixels, Path("in.tif"))
    for _ in range(2):
        run_cli("translate", trained_run, "in.tif", "out")
    output = read_image(Path("out/in.png"))
    assert output.dtype == np.uint16 and (output % 257).any()


def test_12_bit_data_in_16_bit_files_is_normalized_and_keeps_its_range(run_cli, tiny_config, data_root):
    root = copy_and_convert(data_root, lambda pixels: pixels * np.uint16(16), "*A/*.png")
    for path in Path(root).glob("*B/*.png"):
        write_image(read_image(path) * np.uint16(4), path)
    options = ["--data-root", root, "--resume", "--cfg-options", "model.generator.input_skip=True"]
    assert "white is 4095 for the source and 1023 for the target" in run_cli(
        "train", tiny_config, "--max-iters", 1, *options
    )
    run_cli("train", tiny_config, "--max-iters", 2, *options)
    pixels_in, translate = read_image(Path(root, "testA/0.png")), Translator.from_checkpoint("work_dirs/tiny", "native")
    assert abs(translate(pixels_in) - pixels_in / 4).mean() < 20
    assert abs(translate(pixels_in / 4095) - pixels_in / 4095).mean() < 0.02
    with pytest.warns(match="above 4095"):
        translate(pixels_in * np.uint16(2))
    run_cli("test", tiny_config, "work_dirs/tiny", "--work-dir", "scored")
    assert read_image(next(Path("scored").glob("*/input/0.png"))).max() > 200


def write_domain(images):
    for index, pixels in enumerate(images):
        write_image(pixels, Path(f"domain/{index}.png"))
    return Domain(Path("domain"))


@pytest.mark.parametrize("bit_depth", [10, 12, 14])
@pytest.mark.parametrize("outlier", ["hot pixel", "hot pixel in each", "preview", "preview of each"])
def test_hot_pixels_and_previews_do_not_change_the_white_level(bit_depth, outlier):
    rng = np.random.default_rng(bit_depth)
    images = list(rng.integers(0, 2**bit_depth, (12, 20, 30, rng.choice([1, 3])), dtype=np.uint16))
    count = len(images) if outlier.endswith("each") else 1
    if outlier.startswith("hot"):
        for index, pixels in enumerate(images[:count]):
            pixels[index, index] = 65535
    else:
        images += [np.array(make_test_image(9, 9))] * count
    assert detect_white_level(write_domain(images)) == 2**bit_depth - 1


def test_a_small_bright_object_sets_the_white_level():
    pixels = np.full((300, 300, 1), 500, np.uint16)
    pixels[7:9, 7:9] = 40_000
    assert detect_white_level(write_domain([pixels])) == 65535


def test_one_dark_16_bit_photograph_among_8_bit_ones_is_not_brightened():
    images = [np.array(make_test_image(9, 9))] * 4 + [np.full((9, 9, 3), 3000, np.uint16)]
    assert detect_white_level(write_domain(images)) == 65535


def test_unsupported_files_are_named_and_the_rest_are_translated(run_cli_expect_error, trained_run):
    Path("in").mkdir()
    for name in ("a.jpg", "b.jp2", "c.tga"):
        make_test_image(20, 20).save(f"in/{name}")
    make_test_image(20, 20).save("in/a.dng", "TIFF")
    make_test_image(20, 20).save("in/stack.tif", save_all=True, append_images=[make_test_image(24, 20, 1)])
    message = run_cli_expect_error("translate", trained_run, "in", "out")
    assert "a.dng': its format is not supported" in message and "stack.tif': it has 2 series" in message
    assert sorted(path.name for path in Path("out").iterdir()) == ["a.png", "b.png", "c.png"]
    with pytest.warns(match="1 files such as 'in/a.dng'"):
        assert Path("in/a.dng") not in Domain(Path("in")).paths


def test_augmentations_take_16_bits():
    pipeline = Pipeline(load_config("council_gan/council-paper_selfie2anime").train_dataloader.dataset.pipeline, 16)
    item = pipeline(convert_depth(np.array(make_test_image(30, 20)), np.uint16)).numpy()
    assert item.dtype == np.uint16 and item.max() > 30_000 and (item % 257).any()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("channels", "mode"), [(1, "L"), ([1, 3], "RGB"), ([3, 1], "L")])
def test_grayscale_domains_train_and_translate(run_cli, data_root, method, channels, mode):
    overrides = {"model.channels": channels, "model.generator.input_skip": True}
    if method == "cyclegan" and channels != 1:
        with pytest.raises(UserError, match="identity_loss=None"):
            train_small(METHODS[method], data_root, **overrides)
        overrides["model.identity_loss"] = None
    train_small(METHODS[method], data_root, **overrides)
    run_cli("translate", "run", data_root / "testA/0.png", "out.png")
    assert Image.open("out.png").mode == mode


def test_the_channels_flag_takes_a_pair(run_cli, run_cli_expect_error, tiny_config):
    assert "but --channels is 2" in run_cli_expect_error("train", tiny_config, "--channels", 2)
    run_cli("train", tiny_config, "--channels", "1,3")
    weights = load_checkpoint_weights("work_dirs/tiny")
    assert (weights["generators.0.stem.conv.weight"].shape[1], len(weights["generators.0.to_image.conv.bias"])) == (
        1,
        3,
    )


def test_two_directories_of_any_name_replace_a_data_root(run_cli, run_cli_expect_error, data_root):
    for name, directory in {
        "my cats": "trainA",
        "Hunde é": "trainB",
        "more cats": "testA",
        "more dogs": "testB",
    }.items():
        shutil.copytree(data_root / directory, name)
    command = ["train", "quickstart/ittr", "--max-iters", 2, "--source", "my cats"]
    held_out = ["--test-source", "more cats", "--test-target", "more dogs"]
    assert "must be given together" in run_cli_expect_error(*command)
    # The config's own test images are of another data set.
    assert "Not validating" in run_cli(*command, "--target", "Hunde é", "--work-dir", "plain")
    assert "--test-source" in run_cli_expect_error("test", "quickstart/ittr", "plain")
    assert "on 6 images" in run_cli("test", "quickstart/ittr", "plain", *held_out)
    assert "Scores at step 2: swd" in run_cli(*command, "--target", "Hunde é", *held_out, "--work-dir", "scored")
    assert "on 6 images" in run_cli("test", "quickstart/ittr", "scored")
    for run in ("plain", "scored"):
        assert "on 8 images" in run_cli(
            "test", "quickstart/ittr", run, "--data-root", SHIPPED_CONFIG_DIRECTORY / "quickstart/staining"
        )
    test_loader_flags = ["--cfg-options", "test_dataloader=dict(dataset=dict(type=HeldOutImages))"]
    assert "on 6 images" in run_cli("test", "quickstart/ittr", "plain", *held_out, *test_loader_flags)


@pytest.mark.parametrize(("source_count", "target_count"), [(3000, 17), (17, 3000), (1, 1)])
def test_imbalanced_domains_of_images_smaller_than_the_crop_train(tiny_config, source_count, target_count):
    make_test_image(5, 3).save("small.png")
    for directory, count in dict(trainA=source_count, trainB=target_count).items():
        Path("data", directory).mkdir(parents=True)
        for index in range(count):
            Path("data", directory, f"{index}.png").hardlink_to("small.png")
    runner = runs.train(tiny_config, {**CROP_OVERRIDES, "data_root": "data", "train_dataloader.batch_size": 4})
    assert (runner.iter, len(runner.train_dataloader.dataset)) == (4, max(source_count, target_count))


@HOOKS.register_module(force=True)
class DeleteImagesHook(Hook):
    def before_train(self, runner):
        for directory in ("trainA", "trainB", "testA"):
            Path("data", directory, "1.png").unlink()


def test_corrupt_and_deleted_images_are_skipped(run_cli, tiny_config):
    root = make_image_directories(Path("data"), trainA=3, trainB=3, testA=4, testB=3)
    for path in root.glob("*/0.png"):
        path.write_bytes(path.read_bytes()[:100])
    with pytest.warns() as warnings:
        runs.train(
            tiny_config,
            {"data_root": "data", "train_cfg.max_iters": 9, "custom_hooks": [dict(type="DeleteImagesHook")]},
        )
        run_cli("test", tiny_config, "work_dirs/tiny", "--out", "scores.json")
    skipped_paths = {str(warning.message).split("'")[1] for warning in warnings if "left out" in str(warning.message)}
    assert skipped_paths == {f"data/{directory.name}/{n}.png" for directory in root.iterdir() for n in (0, 1)} - {
        "data/testB/1.png"
    }
    protocol = json.loads(Path("scores.json").read_text())["protocol"]
    assert (protocol["step"], protocol["num_outputs"], protocol["num_real"]) == (9, 2, 2)
