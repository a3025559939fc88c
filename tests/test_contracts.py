"""A user's own components, written against the base classes alone."""

from pathlib import Path

import numpy as np
import torch
from mmengine import registry as mmengine_registry
from mmengine.registry import DefaultScope
from PIL import Image
from torch import nn

from i2i_zoo.models import DPSA, Generator
from i2i_zoo.registry import MODELS
from tests.helpers import make_test_image


@MODELS.register_module(force=True)
class TintGenerator(Generator):
    noise_dim = 1
    default_taps = ("hidden",)

    def __init__(self, **common):
        super().__init__(**common)
        self.tap_channels = dict(hidden=5)
        self.first, self.second = nn.Conv2d(3, 5, 1), nn.Conv2d(5, self.raw_channels, 1)

    def stages(self, image, noise):
        hidden = self.first(image)
        yield "hidden", hidden
        yield "output", torch.tanh(self.second(hidden) + noise[:, :, None, None])


def test_a_generator_with_noise_gives_repeatable_samples(run_cli, run_cli_expect_error, tiny_config, trained_run):
    run_cli("train", tiny_config, "--cfg-options", "model.generator=dict(type=TintGenerator)")
    make_test_image(9, 7).save("a.png")
    run_cli("translate", "work_dirs/tiny", "a.png", "two", "--samples", 2, "--seed", 5)
    run_cli("translate", "work_dirs/tiny", "a.png", "one.png", "--seed", 6)
    first, second = (np.array(Image.open(path)) for path in sorted(Path("two").iterdir()))
    assert np.array_equal(second, Image.open("one.png")) and not np.array_equal(first, second)
    assert "takes no noise" in run_cli_expect_error("translate", trained_run, "a.png", "two", "--samples", 2)
    assert "no member 1" in run_cli_expect_error("translate", trained_run, "a.png", "two", "--member", 1)


def test_the_registry_scope_is_isolated_from_other_projects():
    assert "DPSA" not in mmengine_registry.MODELS.module_dict
    assert mmengine_registry.MODELS.module_dict["GELU"] is nn.GELU
    with DefaultScope.overwrite_default_scope("mmengine"):
        assert isinstance(MODELS.build(dict(type="DPSA", dim=8)), DPSA)
        assert isinstance(mmengine_registry.MODELS.build(dict(type="i2i_zoo.DPSA", dim=8)), DPSA)
