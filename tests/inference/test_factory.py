"""`create_model` and `list_models`."""

from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image, ImageDraw

import i2i_zoo
from i2i_zoo.errors import UserError
from i2i_zoo.models import ITTRGenerator


def test_list_models_filters_by_wildcard():
    assert {"council", "cyclegan", "drn", "ittr", "resnet", "unet"} <= set(i2i_zoo.list_models())
    assert i2i_zoo.list_models("ittr*") == ["ittr"]
    assert i2i_zoo.list_models(["unet", "c*"], exclude_filters="cy*") == ["council", "unet"]
    assert i2i_zoo.list_models(pretrained=True) == ["ittr.daisy2sunflower"]


def test_create_model_passes_its_arguments_to_the_generator():
    generator = i2i_zoo.create_model("ittr", num_blocks=6, width=2, in_channels=4)
    assert type(generator) is ITTRGenerator and len(generator.blocks) == 6 and generator.training
    assert generator(torch.zeros(1, 4, 8, 8)).shape == (1, 3, 8, 8)


def test_a_checkpoint_supplies_the_arguments_and_the_weights(trained_run, council_run):
    for name, path, member in [("ittr", trained_run, 0), ("council", council_run, 2)]:
        generator = i2i_zoo.create_model(name, checkpoint_path=path, member=member)
        expected = i2i_zoo.Translator.from_checkpoint(path).members[member]
        torch.testing.assert_close(generator.state_dict(), expected.state_dict(), rtol=0, atol=0)
        assert not generator.training
    with pytest.raises(UserError, match="is ITTRGenerator, not UNetGenerator"):
        i2i_zoo.create_model("unet", checkpoint_path=trained_run)
    with pytest.raises(UserError, match="does not fit"):
        i2i_zoo.create_model("ittr", checkpoint_path=trained_run, width=8)


@pytest.mark.parametrize(("path", "save"), [("a.pth", torch.save), ("a.safetensors", safetensors.torch.save_file)])
def test_a_plain_state_dict_loads_without_downloading_the_encoder(path, save):
    kwargs = dict(encoder="test_resnet", width=2, num_layers=2)
    state = i2i_zoo.create_model("unet", encoder_pretrained=False, **kwargs).state_dict()
    save(state, path)
    generator = i2i_zoo.create_model("unet", checkpoint_path=path, encoder_weights="missing.pth", **kwargs)
    torch.testing.assert_close(generator.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("itr", {}, "Did you mean 'ittr'"),
        ("unet", dict(pretrained=True), "no pretrained weights"),
        ("ittr.daisy2sunflower", {}, "needs pretrained=True"),
        ("ittr", dict(blocks=2), "Did you mean"),
        ("ittr", dict(member=1), "given as checkpoint_path"),
        ("ittr", dict(checkpoint_path="missing.pth"), "does not exist"),
        ("ittr", dict(checkpoint_path="text.pth"), "text.pth"),
    ],
)
def test_invalid_arguments_raise_user_error(name, kwargs, message):
    Path("text.pth").write_text("not weights")
    with pytest.raises(UserError, match=message):
        i2i_zoo.create_model(name, **kwargs)


def test_the_pretrained_model_turns_white_petals_yellow(run_cli):
    image = Image.new("RGB", (128, 128), (30, 70, 25))
    draw = ImageDraw.Draw(image)
    for angle in range(0, 360, 20):
        draw.pieslice((24, 24, 104, 104), angle, angle + 15, "white")
    draw.ellipse((52, 52, 76, 76), (235, 190, 30))
    image.save("daisy.png")
    run_cli("translate", "ittr.daisy2sunflower", "daisy.png", "sunflower.png")
    pixels, output = np.array(image), np.array(Image.open("sunflower.png"))
    red, green, blue = output[pixels[..., 2] == 255].mean(0)
    assert red > green > 130 and blue < 100
    signal = torch.tensor(pixels).permute(2, 0, 1)[None] / 127.5 - 1
    for name in ("ittr", "ittr.daisy2sunflower"):
        generated = i2i_zoo.create_model(name, pretrained=True)(signal)[0].detach().permute(1, 2, 0)
        np.testing.assert_allclose(127.5 * (generated + 1), output, atol=1)


def test_a_local_path_takes_precedence_over_a_pretrained_name(trained_run):
    Path("ittr.daisy2sunflower").symlink_to(trained_run)
    assert i2i_zoo.Translator.from_checkpoint("ittr.daisy2sunflower").checkpoint.name == "iter_4.pth"
