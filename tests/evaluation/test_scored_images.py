"""Validation and `test` score the images that `translate` writes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from i2i_zoo import Translator
from i2i_zoo.checkpoint.format import read_checkpoint
from i2i_zoo.checkpoint.preprocessing import describe_images
from i2i_zoo.data.arrays import resize_image
from i2i_zoo.engine import runs
from i2i_zoo.engine.config import load_config
from i2i_zoo.evaluation.outputs import generate_outputs
from i2i_zoo.models import ITTRGenerator
from i2i_zoo.registry import DATASETS
from i2i_zoo.runtime import tiling
from i2i_zoo.structures.pixels import normalize_pixels
from tests.helpers import make_test_image, read_image

RESIZE, SHORT_SIDE, CROP, CENTER = (
    dict(type=name) for name in ("Resize", "ResizeShortSide", "RandomCrop", "CenterCrop")
)
ONE_STEP_OVERRIDES = {"train_cfg.max_iters": 1, "val_evaluator.swd": None, "work_dir": "run"}


def get_pipeline_overrides(training, validation=None):
    overrides = {"train_dataloader.dataset.pipeline": training, "train_dataloader.dataset.late_pipeline": None}
    return overrides if validation is None else overrides | {"val_dataloader.dataset.pipeline": validation}


@pytest.mark.parametrize(
    ("training", "validation", "expected_size"),
    [
        ([dict(RESIZE, ratio=1.125), CROP], None, (16, 16)),
        ([dict(RESIZE, ratio=2), CROP], None, (32, 32)),
        ([SHORT_SIDE, CROP], None, (16, 21)),
        ([CROP], [], (20, 27)),
    ],
)
def test_validation_test_and_translate_give_the_same_images(
    tiny_config, data_root, training, validation, expected_size
):
    runs.train(tiny_config, ONE_STEP_OVERRIDES | get_pipeline_overrides(training, validation))
    assert runs.test(tiny_config, "run") == pytest.approx(
        read_checkpoint(Path("run/best.pth"))["meta"]["scores"], abs=1e-4
    )
    (directory,) = Path("run/test").glob("*/output")
    assert Image.open(directory / "0.png").size == expected_size
    translator = Translator.from_checkpoint("run")
    for path in (data_root / "testA").iterdir():
        translated = translator(path)
        expected = resize_image(read_image(directory / path.name), *translated.size)
        np.testing.assert_allclose(np.array(translated, dtype=int), expected, atol=1)


def test_an_exported_model_is_tested_at_its_own_size_unless_a_flag_overrides_it(run_cli, council_run):
    run_cli("export", council_run, "model.safetensors", "--member", 0)
    flags = ["--data-root", read_checkpoint(council_run / "best.pth")["meta"]["config"]["data_root"]]
    for name, more_flags, expected_size in [("own", [], (16, 21)), ("larger", ["--image-size", 40], (40, 54))]:
        run_cli("test", "quickstart/council", "model.safetensors", "--work-dir", name, *flags, *more_flags)
        assert Image.open(next(Path(name).glob("*/output/0.png"))).size == expected_size


@pytest.mark.parametrize(
    ("config", "training", "expected"),
    [
        ("recipes/recommended", None, [SHORT_SIDE]),
        ("cut/cut_horse2zebra", None, [RESIZE]),
        ("council_gan/council_glasses", None, [SHORT_SIDE, CENTER]),
        ("quickstart/ittr", None, []),
        ("recipes/recommended", [CROP], [CENTER]),
        ("council_gan/council_glasses", [RESIZE], [RESIZE, CENTER]),
    ],
)
def test_the_validation_pipeline_follows_training(data_root, config, training, expected):
    cfg = load_config(config, training and get_pipeline_overrides(training))
    dataset = DATASETS.build(
        cfg.train_dataloader.dataset, optional_kwargs=dict(data_root=str(data_root), image_size=cfg.image_size)
    )
    notes = []
    describe_images(cfg, dataset, notes)
    assert cfg.val_dataloader.dataset.get("pipeline", []) == expected
    assert len(notes) == (training is not None)


def test_a_large_image_is_scored_in_the_tiles_of_translate(monkeypatch):
    monkeypatch.setattr(tiling, "WHOLE_IMAGE_PIXELS", 1000)
    monkeypatch.setattr(tiling, "DEFAULT_TILE", 32)
    generator = ITTRGenerator(width=4, num_blocks=1, init="kaiming", focus=dict(type="FocusHead", num_masks=1))
    translator, image = Translator(generator), torch.tensor(np.array(make_test_image(70, 45))).permute(2, 0, 1)
    with torch.no_grad():
        (sample,) = generate_outputs([generator], normalize_pixels(image[None]), [0])
    torch.testing.assert_close(sample, dict(output=translator(image), mask=translator.mask(image)), atol=1, rtol=0)


def test_scores_of_mixed_sizes_do_not_depend_on_the_batch_size(council_run, data_root):
    shutil.copytree(data_root, "data")
    for index in range(5):
        make_test_image(*[(30, 20), (20, 30)][index % 2], index).save(f"data/testA/more{index}.png")
    overrides = {"data_root": "data", "work_dir": "scored", "val_dataloader.dataset.pipeline": [SHORT_SIDE]}
    single, batched = (
        runs.test("council_gan/council_glasses", council_run, overrides, batch_size=size) for size in (1, 3)
    )
    assert batched == pytest.approx(single, rel=1e-3) and "swd/member2" in single


def test_without_target_images_the_other_metrics_are_scored(run_cli, tiny_config, trained_run, data_root):
    expected = runs.test(tiny_config, trained_run, dict(work_dir="scored"))["edge_correlation"]
    shutil.copytree(data_root / "testA", "data/testA")
    for flags in (["--data-root", "data"], ["--test-source", "data/testA"]):
        # The absent weights would be an error if the metric were built.
        options = ["--cfg-options", "val_evaluator.fid=dict(type=InceptionDistance,weights=absent)"]
        output = run_cli(
            "test", tiny_config, trained_run, "--work-dir", "scored", "--out", "scores.json", *flags, *options
        )
        assert "InceptionDistance is " in output and "SlicedWasserstein is " in output and "no target images" in output
        scores = json.loads(Path("scores.json").read_text())
        assert scores.pop("protocol")["num_real"] is None and scores == dict(edge_correlation=expected)
