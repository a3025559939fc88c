import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.exc import InductorError

from i2i_zoo.checkpoint.restoring import build_method
from i2i_zoo.engine.config import load_config
from i2i_zoo.engine.optim import build_optimizers
from i2i_zoo.models import CUT
from i2i_zoo.models.methods import base
from i2i_zoo.registry import MODELS
from i2i_zoo.runtime import compilation
from i2i_zoo.runtime import fast_path as fast_path_module
from i2i_zoo.runtime.fast_path import FastPath
from tests.helpers import METHODS, load_checkpoint_weights, needs_compiler, perturb_weights, train_small
from tests.reference.cut import PlainCUT

ADAM = dict(optimizer=dict(type="Adam", lr=2e-4, betas=(0.5, 0.999)))


class StepHarness:
    """Runs CUT's step on a small model, and keeps its gradients and random draws for the reference step."""

    def __init__(self, generator="ITTRGenerator", fastcut=False, dtype=torch.float32, device="cpu", **options):
        variant = dict(identity=False, mirror=True, nce_loss=dict(type="PatchNCELoss", weight=10.0)) if fastcut else {}
        self.model = CUT(
            dict(type=generator, width=8, num_blocks=2),
            dict(type="PatchGANDiscriminator", width=4, num_layers=2),
            dict(type="PatchProjectionHead", dim=12, num_patches=10),
            **variant,
        )
        perturb_weights(self.model, 0.1).to(dtype)
        self.fast_path = FastPath(
            keep_memory=False, tf32=False, **{"precision": "float32", "compile": False, **options}
        )
        self.fast_path.prepare_model(self.model, torch.device(device))
        self.fast_path.start_training(self.model, 1, 1)
        self.plain = PlainCUT({name: value.double().cpu() for name, value in self.model.state_dict().items()}, fastcut)
        self.optimizers = build_optimizers(
            self.model, dict(optim_wrapper=dict(generator=ADAM, discriminator=ADAM)), True
        )
        self.images = torch.rand(2, 2, 3, 16, 32, dtype=dtype, device=device) * 2 - 1
        self.gradients, sample = {}, self.model.contrast.head.sample
        for name, parameter in self.model.named_parameters():
            parameter.register_post_accumulate_grad_hook(
                lambda p, name=name: self.gradients.update({name: p.grad.double().cpu().clone()})
            )

        def record_positions(*args, **kwargs):
            # A target batch that runs separately runs first.
            self.positions.insert(0, sample(*args, **kwargs))
            return self.positions[0]

        self.model.contrast.head.sample = record_positions

    def run_step(self, seed=0):
        torch.manual_seed(seed)
        self.positions = []
        self.mirrored = self.model.mirror and bool(torch.rand(()) < 0.5)
        torch.manual_seed(seed)
        with self.fast_path.use_step_context():
            return self.model.step(*self.images, self.optimizers, 0)

    def run_reference_step(self):
        terms = [[indices[image].cpu() for indices in self.positions[image]] for image in (0, -1)]
        losses = self.plain.step(*self.images.double().cpu(), self.mirrored, terms)
        return losses, {name: value.grad for name, value in self.plain.weights.items()}

    def compute_errors(self):
        """The relative error of each network's gradient."""
        expected, errors = self.run_reference_step()[1], {}
        for network in ("generator", "discriminator", "contrast"):
            actual, reference = (
                torch.cat([each[name].flatten() for name in expected if name.startswith(network)])
                for each in (self.gradients, expected)
            )
            errors[network] = float((actual - reference).norm() / reference.norm())
        return errors


@pytest.mark.parametrize("generator", ["ITTRGenerator", "ResNetGenerator"])
@pytest.mark.parametrize(("fastcut", "seed", "mirrored"), [(False, 0, False), (True, 0, True), (True, 1, False)])
def test_step_equals_the_plain_step_in_float64(generator, fastcut, seed, mirrored):
    harness = StepHarness(generator, fastcut, torch.float64)
    for _ in range(2):
        losses = harness.run_step(seed)
        assert harness.mirrored == mirrored
        torch.testing.assert_close((losses, harness.gradients), harness.run_reference_step(), rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("norm", ["InstanceNorm", "BN"])
def test_a_large_identity_batch_runs_separately_unless_that_changes_the_step(monkeypatch, norm):
    monkeypatch.setattr(base, "_MIN_PIXELS_TO_SPLIT_BACKWARD", 0)
    harness = StepHarness(dtype=torch.float64)
    if norm == "BN":
        harness.model.generator.stem.norm = torch.nn.BatchNorm2d(8).double()
    losses = harness.run_step()
    assert len(harness.positions) == (1 if norm == "BN" else 2)
    if norm != "BN":
        torch.testing.assert_close((losses, harness.gradients), harness.run_reference_step(), rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.slow
@needs_compiler
def test_compiled_step_has_the_plain_gradients_and_compiles_once(device):
    torch.compiler.reset()
    counters.clear()
    harness = StepHarness(device=device, compile=True)
    assert harness.fast_path.compile
    harness.run_step()
    assert max(harness.compute_errors().values()) < 1e-3
    graphs = counters["stats"]["unique_graphs"]
    harness.run_step(1)
    with harness.fast_path.use_evaluation_context():
        harness.model(harness.images[0, :1, :, :9])
    assert counters["stats"]["unique_graphs"] == graphs > 5
    assert not counters["graph_break"]


# Rounding can flip a ReLU's sign or DPSA's selection, which changes a gradient by far more than the rounding does.
# These networks have neither: their activations are smooth, and this DPSA selects every token.
SMOOTH_BLOCK = dict(type="HybridPerceptionBlock", attention=dict(type="DPSA", keep=8))
SMOOTH_NETWORKS = dict(
    generator=dict(type="ITTRGenerator", width=8, num_blocks=2, block=SMOOTH_BLOCK),
    discriminator=dict(type="PatchGANDiscriminator", width=4, num_layers=2, act_cfg=dict(type="GELU")),
)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("should_compile", [False, pytest.param(True, marks=[pytest.mark.slow, needs_compiler])])
@pytest.mark.parametrize(("name", "tolerance"), [("generator", 0.035), ("discriminator", 0.025)])
def test_bfloat16_gradients_are_close_to_float64(device, should_compile, name, tolerance):
    torch.compiler.reset()
    network, x = perturb_weights(MODELS.build(SMOOTH_NETWORKS[name]), 0.1), torch.rand(2, 3, 16, 32) * 2 - 1

    def compute_gradient(network, x):
        output = network(x) if name == "generator" else network(x)[0]
        with torch.autocast(x.device.type, enabled=False):
            loss = (output.to(x.dtype) - 0.5).square().sum()
            gradients = torch.autograd.grad(loss, list(network.parameters()), materialize_grads=True)
        return torch.cat([gradient.flatten() for gradient in gradients]).double().cpu()

    expected = compute_gradient(copy.deepcopy(network).double(), x.double())
    fast_path = FastPath("bfloat16", compile=False, keep_memory=False)
    fast_path.prepare_model(network, torch.device(device))
    assert not should_compile or fast_path.compile_model(network, any_size=False) is None
    with fast_path.use_step_context():
        actual = compute_gradient(network, x.to(device))
    assert 1e-3 < (actual - expected).norm() / expected.norm() < tolerance


@pytest.mark.parametrize(("value", "expected"), [(True, True), (False, False), (dict(tuned_ops=False), False)])
def test_one_switch_turns_off_every_tuned_form(value, expected):
    fast_path = FastPath.from_config(value)
    fast_path.precision, fast_path.keep_memory = "float32", False
    generator = MODELS.build(dict(type="ITTRGenerator", width=4, num_blocks=1))
    for create_context in (fast_path.use_step_context, fast_path.use_evaluation_context):
        with create_context(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            generator(torch.rand(1, 3, 8, 8))
        names = {event.name for event in profile.events()}
        assert {name in names for name in ("_InstanceNormFunction", "aten::conv_transpose2d")} == {expected}


def test_bfloat16_reaches_the_convs_but_not_the_image_or_the_losses():
    harness, dtypes = StepHarness(precision="bfloat16"), {}
    generator = harness.model.generator
    for name, layer in dict(stem=generator.stem, block=generator.blocks[1], image=generator.to_image).items():
        layer.register_forward_hook(lambda _, __, output, name=name: dtypes.update({name: output.dtype}))
    losses = harness.run_step()
    assert dtypes == dict(stem=torch.bfloat16, block=torch.float32, image=torch.float32)
    assert {loss.dtype for loss in losses.values()} == {torch.float32}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("method", METHODS)
def test_every_method_has_nearly_the_same_losses_in_bfloat16(data_root, method, device):
    losses = []
    for precision in ("float32", "bfloat16"):
        overrides = {"fast_path.precision": precision, "work_dir": precision, "model.generator.init": "kaiming"}
        assert train_small(METHODS[method], data_root, **overrides).fast_path.device.type == device
        losses.append(json.loads(next(Path(precision).glob("*/vis_data/scalars.json")).read_text().splitlines()[0]))
    assert losses[1] != losses[0] and losses[1] == pytest.approx(losses[0], rel=0.1, abs=0.02)


def test_bfloat16_sees_an_update_made_earlier_in_the_step():
    fast_path, layer = FastPath(precision="bfloat16", compile=False), torch.nn.Linear(2, 1, bias=False)
    with fast_path.use_step_context():
        assert layer(torch.ones(2)).item() != 0
        layer.weight.data.zero_()
        assert layer(torch.ones(2)).item() == 0


@pytest.mark.parametrize(
    ("has_bfloat16", "value", "precision"),
    [(True, True, "bfloat16"), (False, True, "float32"), (True, False, "float32")],
)
def test_precision_follows_the_hardware_unless_switched_off(
    monkeypatch, run_cli, tiny_config, has_bfloat16, value, precision
):
    monkeypatch.setattr(fast_path_module, "has_bfloat16", lambda device: has_bfloat16)
    output = run_cli("train", tiny_config, "--cfg-options", f"fast_path={value}")
    assert f"in {precision}, not compiled." in output
    assert {value.dtype for value in load_checkpoint_weights("work_dirs/tiny").values()} == {torch.float32}


@pytest.mark.parametrize(("steps", "side", "compiled"), [(533_600, 256, True), (10, 256, False), (100, 64, False)])
def test_only_a_long_run_is_compiled(monkeypatch, steps, side, compiled):
    monkeypatch.setattr(compilation, "get_compiler_error", lambda device: None)
    model = CUT(dict(type="ITTRGenerator"))
    FastPath().start_training(model, steps, side * side)
    assert (model.generator.blocks[0]._compiled_call_impl is not None) == compiled


@pytest.mark.parametrize(("side", "compiled"), [(64, False), (128, True)])
def test_a_guide_does_not_count_towards_compiling(monkeypatch, side, compiled):
    monkeypatch.setattr(compilation, "get_compiler_error", lambda device: None)
    with torch.device("meta"):
        model = build_method(load_config("recipes/recommended").model, skip_pretrained_download=True)
    (fast_path := FastPath()).start_training(model, 2000, 4 * side * side)
    assert fast_path.compile == compiled


def test_every_inference_module_is_compiled_once():
    model = CUT(dict(type="ResNetGenerator", width=4, num_blocks=1))
    expected = list(compilation.list_compile_units(model))
    model.encoders, model.other = torch.nn.ModuleList([torch.nn.Linear(2, 2)]), torch.nn.Linear(2, 2)
    model.mapping = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU())
    model.get_inference_modules = lambda: {name: getattr(model, name) for name in ("generators", "encoders", "mapping")}
    assert list(compilation.list_compile_units(model)) == [*expected, model.encoders[0], model.mapping]


def test_on_a_gpu_a_part_that_fails_to_compile_is_named_in_one_line_and_still_runs(monkeypatch):
    def fail(*args):
        raise InductorError(RuntimeError("CantSplit\nand a long trace"), None)

    monkeypatch.setattr(torch._inductor, "compile", fail)
    torch.compiler.reset()
    block, x = MODELS.build(dict(type="DepthwiseConv", dim=2)), torch.randn(1, 2, 4, 4)
    expected = block(x)
    compilation.compile_unit(block, torch.device("cuda"), any_size=False, channels_last=True)
    with pytest.warns(UserWarning, match=r"^DepthwiseConv runs uncompiled, .*CantSplit$"):
        torch.testing.assert_close(block(x), expected)


@pytest.mark.slow
def test_without_a_compiler_training_logs_one_line_and_continues(tiny_config, tmp_path):
    command = [sys.executable, "-m", "i2i_zoo", "train", tiny_config, "--cfg-options", "fast_path.compile=True"]
    run = subprocess.run(command, env={**os.environ, "CXX": "no-such-compiler"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert len([line for line in (run.stdout + run.stderr).splitlines() if "compiler" in line]) == 1
    assert (tmp_path / "work_dirs/tiny/iter_4.pth").exists()


@pytest.mark.parametrize("generator", ["ResNetGenerator", "CouncilGenerator"])
@pytest.mark.slow
@needs_compiler
def test_the_other_generators_compile_to_the_same_gradients(generator):
    torch.compiler.reset()
    padding = dict(padding_mode="replicate") if generator == "ResNetGenerator" else {}
    eager = perturb_weights(MODELS.build(dict(type=generator, width=4, num_blocks=1, **padding)), 0.1)
    compiled, fast_path, x = copy.deepcopy(eager), FastPath("float32", keep_memory=False), torch.randn(2, 3, 12, 20)
    fast_path.prepare_model(compiled, x.device)
    assert fast_path.compile_model(compiled, any_size=False) is None
    gradients = []
    for network in (eager, compiled):
        with fast_path.use_step_context():
            (network(x, network.create_seeded_noise([0, 1], x)) * x).sum().backward()
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in network.parameters()]))
    assert (gradients[0] - gradients[1]).norm() < 1e-3 * gradients[0].norm()
