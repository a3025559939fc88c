"""Translating in the style of an example image."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

from i2i_zoo import Translator
from i2i_zoo.checkpoint.format import open_checkpoint
from i2i_zoo.checkpoint.restoring import restore_generators
from i2i_zoo.errors import UserError
from i2i_zoo.inference import styles
from i2i_zoo.models import Condition
from i2i_zoo.structures.pixels import denormalize_pixels, normalize_pixels
from tests.helpers import make_test_image, train_small


@pytest.fixture(scope="module")
def run(tmp_path_factory, data_root):
    """MUNIT, trained on images with a shorter side of 16 pixels."""
    work_directory = tmp_path_factory.mktemp("munit")
    overrides = {"train_dataloader.dataset.pipeline": [dict(type="ResizeShortSide"), dict(type="RandomCrop")]}
    train_small("munit/munit_selfie2anime", data_root, work_dir=str(work_directory), val_dataloader=None, **overrides)
    return work_directory


def convert_to_batch(image):
    return normalize_pixels(torch.tensor(np.array(image)).permute(2, 0, 1)[None])


@torch.no_grad()
def compute_expected(run, image, style, index=0):
    """Return the (1, C, H, W) output of the generator at `index` for `image`, with the code of the image `style`."""
    model = restore_generators(open_checkpoint(run)[1])
    condition = Condition(style=model.style_encoders[index](convert_to_batch(style)))
    return model.generators[index].translate(convert_to_batch(image), condition=condition).image


def assert_same_pixels(image, expected):
    np.testing.assert_allclose(np.array(image).astype(int), denormalize_pixels(expected)[0].permute(1, 2, 0), atol=1)


@pytest.mark.parametrize(("index", "direction"), [(0, "AtoB"), (1, "BtoA")])
def test_the_output_has_the_code_from_its_directions_encoder(run_cli, run, index, direction):
    image, style, other_style = make_test_image(20, 16), make_test_image(16, 28, 1), Image.new("RGB", (16, 16), "red")
    image.save("a.png")
    style.save("style.png")
    expected, other_expected = (compute_expected(run, image, each, index) for each in (style, other_style))
    assert (expected - other_expected).abs().max() > 0.05
    run_cli("export", run, "model.safetensors", "--direction", direction)
    run_cli("translate", "model.safetensors", "a.png", "b.png", "--style", "style.png", "--seed", 7)
    assert_same_pixels(Image.open("b.png"), expected)
    translator = Translator.from_checkpoint(run, direction=direction, style=style)
    assert_same_pixels(translator([image, image], style=np.array(other_style) / 255)[1], other_expected)
    assert_same_pixels(translator(image), expected)


def test_the_style_image_has_the_scale_of_training_and_a_bounded_size(run, monkeypatch):
    translator, sizes = Translator.from_checkpoint(run, size=64), []
    translator.style_encoders[0].register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].shape[2:]))
    monkeypatch.setattr(styles, "_MAX_SIDE", 40)
    for size in [(100, 50), (32, 320)]:
        translator(make_test_image(8, 8), style=make_test_image(*size))
    assert sizes == [(16, 32), (40, 16)]
    with pytest.raises(UserError, match="one image, not 2"):
        translator(make_test_image(8, 8), style=[make_test_image(8, 8)] * 2)


@pytest.mark.slow
def test_an_exported_graph_takes_a_style_image_or_has_its_code_fixed(run_cli, run):
    image, style = make_test_image(21, 14), make_test_image(16, 28, 1)
    style.save("style.png")
    run_cli("export", run, "any.onnx", "--style-input")
    run_cli("export", run, "fixed.pt2", "--style", "style.png")
    inputs = dict(image=convert_to_batch(image).numpy(), style_image=convert_to_batch(style).numpy())
    (output,) = onnxruntime.InferenceSession("any.onnx").run(None, inputs)
    for each in (torch.from_numpy(output), torch.export.load("fixed.pt2").module()(convert_to_batch(image))):
        torch.testing.assert_close(each, compute_expected(run, image, style), atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("translate RUN a.png b.png --style gone.png", "gone.png"),
        ("translate RUN a.png b --style style.png --samples 2", "leaves no noise"),
        ("translate RUN a.png style.png --style style.png --overwrite", "would overwrite an input"),
        ("export RUN b.safetensors --style style.png", "keeps the style encoders"),
        ("export RUN b.onnx --style style.png --style-input", "Give only one"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(run_cli_expect_error, run, command, message):
    for name in ("a.png", "style.png"):
        make_test_image(16, 16).save(name)
    assert message in run_cli_expect_error(*command.replace("RUN", str(run)).split())
    assert {path.name for path in Path().iterdir()} == {"a.png", "style.png"}
