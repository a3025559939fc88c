"""Small models, images and runs that the tests share."""

import os
import shutil
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from i2i_zoo.checkpoint.format import open_checkpoint
from i2i_zoo.checkpoint.restoring import build_method
from i2i_zoo.data.images import open_raster
from i2i_zoo.data.images.checks import report_read_errors
from i2i_zoo.data.images.formats import PICTURE_FORMATS
from i2i_zoo.data.images.samples import normalize_samples
from i2i_zoo.engine.config import flatten_config, load_config
from i2i_zoo.engine.optim import build_optimizers
from i2i_zoo.engine.runs import train
from i2i_zoo.registry import METRICS, MODELS, check_arguments, get_component, get_parameters

# Checks only that a compiler exists, so that broken compilation fails these tests and does not skip them.
needs_compiler = pytest.mark.skipif(not shutil.which(os.environ.get("CXX", "g++")), reason="needs a C++ compiler")
ROOT = Path(__file__).parents[1]
PICTURE_SUFFIXES = (*PICTURE_FORMATS, ".tif", ".tiff")
NTSC = Fraction(30000, 1001)
TINY_CONFIG = """
_base_ = "i2i_zoo::ittr/ittr-cut_horse2zebra"
data_root = {root!r}
image_size = 16
model = dict(
    generator=dict(width=4, num_blocks=2, init="normal"),
    discriminator=dict(width=4, num_layers=2, init="normal"),
    head=dict(dim=8, num_patches=12, init=None),
)
train_cfg = dict(max_iters=4)
train_dataloader = dict(num_workers=0)
val_evaluator = dict(fid=None)
randomness = dict(seed=0)
"""
METHODS = dict(
    cut="cut/cut_horse2zebra",
    lsesim="lsesim/lsesim_horse2zebra",
    cyclegan="cyclegan/cyclegan_horse2zebra",
    council="council_gan/council_glasses",
)
SMALL_PARAMETERS = dict(
    width=4, num_blocks=1, num_layers=2, num_members=3, focus_start=1, council_start=1, encoder_pretrained=False
)
# A U-Net of two levels has no stage for dropout.
SMALL_PARAMETERS |= dict(dropout=0.0)
SMALL_GUIDE = dict(type="BackboneGuide", encoder="test_vit", encoder_layers=[0, 2], encoder_pretrained=False)
SMALL_BACKBONE = dict(type="FrozenBackbone", name="test_resnet", layers=[0, 1], pretrained=False)


def make_test_image(width, height, seed=0):
    """Return a smooth random RGB image."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height))


def read_image(path):
    """Return a picture's (H, W, C) pixels, followed by its alpha."""
    values, alpha, _ = open_raster(path).read_single_plane()
    with report_read_errors(path):
        return np.dstack([normalize_samples(values, 8 * values.itemsize), *([] if alpha is None else [alpha])])


def write_test_video(name, frames, times=None, rotation=0, has_audio=False):
    """Write RGB `frames` losslessly. `times` are in frames at the NTSC rate, and `rotation` in degrees."""
    import av  # The GPU tests run without it.

    with av.open(name, "w") as file:
        stream = file.add_stream("libx264", NTSC, dict(crf="0"), pix_fmt="yuv444p")
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        if rotation:
            stream.set_display_rotation(rotation)
        if has_audio:
            audio = file.add_stream("aac", 8000, layout="mono")
            tone = av.AudioFrame.from_ndarray(np.sin(np.arange(4096, dtype=np.float32))[None], "fltp", "mono")
            tone.sample_rate, tone.pts = 8000, 0
            file.mux([*audio.encode(tone), *audio.encode()])
        for time, pixels in zip(times or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = time
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return Path(name)


def make_image_directories(root, **counts):
    """Create a directory of PNG files under `root` for each keyword, whose value is the image count."""
    for seed, (directory, count) in enumerate(counts.items()):
        (root / directory).mkdir(parents=True)
        for index in range(count):
            make_test_image(20 + index, 27, 100 * seed + index).save(root / directory / f"{index}.png")
    return root


def load_checkpoint_weights(path):
    return open_checkpoint(path)[1]["state_dict"]


def has_same_weights(a, b):
    a, b = load_checkpoint_weights(a), load_checkpoint_weights(b)
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def perturb_weights(module, scale=0.3):
    """Add noise to every parameter, so that no bias is zero and no gain is one."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(scale * torch.randn_like(parameter))
    return module


def assert_same_function(actual, expected, inputs):
    """Assert equal float64 values, and equal gradients along a random direction."""
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-10)
    direction = torch.randn_like(actual)
    gradients = [torch.autograd.grad(y, inputs, direction) for y in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-9, atol=1e-9)


def make_random_images(*shape):
    return torch.rand(shape, dtype=torch.float64) * 2 - 1


def check_metric(cfg):
    """Validate a metric's config without building it, which may download weights."""
    check_arguments(get_component(METRICS, cfg), {key: value for key, value in cfg.items() if key != "type"})


def get_small_model_options(config):
    """Return overrides that make a shipped config's networks tiny, and start its late losses at the second step."""
    return list_shrinking_options(load_config(config).model)


def list_shrinking_options(model):
    options = {}
    for key, name in flatten_config(model, "model"):
        parent_key, _, last_key = key.rpartition(".")
        if last_key == "encoder" and parent_key.endswith("guide"):
            options[parent_key] = SMALL_GUIDE
        elif last_key == "type" and name == "FrozenBackbone":
            options[parent_key] = SMALL_BACKBONE
        elif last_key == "type":
            parameters = get_parameters(get_component(MODELS, dict(type=name))) or {}
            options |= {
                f"{parent_key}.{parameter}": value
                for parameter, value in SMALL_PARAMETERS.items()
                if parameter in parameters
            }
    return options


def train_small(config, data_root, **overrides):
    """Train a shipped config with tiny networks, on 16 px images."""
    run = {"data_root": str(data_root), "image_size": 16, "train_cfg.max_iters": 3, "val_evaluator.fid": None}
    run |= {"val_evaluator.structure": None}
    run |= {"train_dataloader.num_workers": 0, "randomness.seed": 0, "fast_path.precision": "float32"}
    return train(config, {**run, **get_small_model_options(config), "work_dir": "run", **overrides})


class MethodHarness:
    """Steps a shipped config's method outside a run, with tiny float64 networks, and records the latest gradients."""

    def __init__(self, config, **overrides):
        cfg = load_config(config, get_small_model_options(config) | overrides)
        self.model = perturb_weights(build_method(cfg.model), 0.1).double()
        self.optimizers, self.gradients = build_optimizers(self.model, cfg, fused=False), {}
        self.images = make_random_images(2, 2, self.model.source_channels, 16, 24)
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(
                    lambda p, name=name: self.gradients.update({name: p.grad.clone()})
                )

    def step(self, iteration=1, seed=0):
        torch.manual_seed(seed)
        return self.model.run_step(dict(source=self.images[0], target=self.images[1]), self.optimizers, iteration)

    def assert_steps_like(self, reference):
        for _ in range(2):
            self.step()
            reference.step(*self.images)
            expected = {name: value.grad for name, value in reference.weights.items()}
            torch.testing.assert_close(self.gradients, expected, rtol=1e-5, atol=1e-7)
