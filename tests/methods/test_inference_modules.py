"""A method's inference modules and domain names are averaged, restored and exported."""

from pathlib import Path

import pytest
import torch
from torch import nn

from i2i_zoo.checkpoint.format import read_checkpoint, write_checkpoint
from i2i_zoo.checkpoint.restoring import build_method, extract_inference_modules, restore_generators
from i2i_zoo.errors import UserError
from i2i_zoo.models import CycleGAN, settle
from i2i_zoo.registry import MODELS
from tests.helpers import METHODS, train_small
from tests.methods.components import create_small_config


@MODELS.register_module(force=True)
class CycleGANWithEncoders(CycleGAN):
    def __init__(self, inference_name="encoders", **kwargs):
        super().__init__(**kwargs)
        self.encoders, self.inference_name = nn.ModuleList(nn.Conv2d(3, 3, 1) for _ in range(2)), inference_name

    def get_inference_modules(self):
        return super().get_inference_modules() | {self.inference_name: self.encoders}

    def optimized(self):
        return super().optimized() | dict(generator=[self.generators, self.encoders])

    def step(self, source, target, optimizers, iteration):
        settle(optimizers["generator"], code=sum(encoder(source).square().mean() for encoder in self.encoders))
        return super().step(source, target, optimizers, iteration)


def train_with_encoders(data_root, **overrides):
    model = {"model.type": "CycleGANWithEncoders", "model.domains": ["horse", "zebra"]}
    return train_small(METHODS["cyclegan"], data_root, ema=True, val_dataloader=None, **model | overrides).model


def test_inference_modules_are_averaged_restored_and_exported(data_root):
    model = train_with_encoders(data_root)
    assert not model.encoders_ema[1].weight.equal(model.encoders[1].weight)
    # The first update of the average copies the weights, so it ends within two Adam steps of them.
    torch.testing.assert_close(model.encoders_ema[1].weight, model.encoders[1].weight, rtol=0, atol=3e-4)
    checkpoint = read_checkpoint(Path("run/iter_3.pth"))
    restored = restore_generators(checkpoint)
    torch.testing.assert_close(restored.encoders.state_dict(), model.encoders_ema.state_dict(), rtol=0, atol=0)
    assert {key.partition(".")[0] for key in restored.state_dict()} == {"generators", "encoders"}

    # The second export selects from the result of the first.
    for direction in ("BtoA", "AtoB"):
        modules, blueprint = extract_inference_modules(checkpoint, direction)
        write_checkpoint(Path("export.safetensors"), modules.state_dict(), dict(blueprint=blueprint))
        restored = restore_generators(checkpoint := read_checkpoint(Path("export.safetensors")))
        assert [encoder.weight.equal(model.encoders_ema[1].weight) for encoder in restored.encoders] == [True]
        assert [domain.name for domain in restored.get_direction_domains("AtoB")] == ["zebra", "horse"]


def test_the_export_command_and_load_from_keep_the_inference_modules(run_cli, data_root):
    expected = train_with_encoders(data_root).encoders_ema.state_dict()
    run_cli("export", "run", "model.safetensors")
    overrides = {"load_from": "model.safetensors", "work_dir": "next", "optim_wrapper.generator.optimizer.lr": 0.0}
    model = train_with_encoders(data_root, **overrides)
    torch.testing.assert_close([model.encoders.state_dict(), model.encoders_ema.state_dict()], [expected] * 2)


def test_an_inference_module_must_be_an_attribute():
    with pytest.raises(UserError, match="must return attributes by their names"):
        build_method(create_small_config("CycleGAN") | dict(type="CycleGANWithEncoders", inference_name="other"))
