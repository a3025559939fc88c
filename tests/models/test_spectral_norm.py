"""Spectral normalization, on single layers and on every registered discriminator."""

import copy
import shutil

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

from i2i_zoo.models import Discriminator, FrozenBackbone, PatchGANDiscriminator, frozen
from i2i_zoo.models.discriminators.spectral_norm import apply_spectral_norm
from i2i_zoo.models.init import initialize_weights
from i2i_zoo.registry import MODELS, get_parameters
from i2i_zoo.runtime import cuda_graphs
from i2i_zoo.runtime.fast_path import FastPath, convert_to_channels_last
from tests.helpers import (
    METHODS,
    SMALL_BACKBONE,
    has_same_weights,
    load_checkpoint_weights,
    make_random_images,
    needs_compiler,
    perturb_weights,
    train_small,
)
from tests.runtime.tape import Tape

PATCHGAN = dict(type="PatchGANDiscriminator", width=4, num_layers=2)
BACKBONE = dict(type="BackboneDiscriminator", backbone=SMALL_BACKBONE, width=4)
SMALL_ARGUMENTS = dict(width=4, backbone=SMALL_BACKBONE, discriminator=BACKBONE, discriminators=[PATCHGAN, BACKBONE])
DISCRIMINATOR_NAMES = [name for name, cls in MODELS.module_dict.items() if issubclass(cls, Discriminator)]
ENSEMBLE = dict(type="CombinedDiscriminator", discriminators=[PATCHGAN, BACKBONE], spectral_norm=True)


def compute_spectral_norm(layer):
    return torch.linalg.matrix_norm(layer.weight.detach().flatten(1), ord=2).item()


@pytest.mark.parametrize("layer_class", [nn.Conv2d, nn.ConvTranspose2d, nn.Linear])
def test_values_and_gradients_equal_pytorchs_while_the_weight_changes(layer_class):
    layer = (layer_class(5, 7) if layer_class is nn.Linear else layer_class(5, 7, 3)).double()
    reference = nn.utils.spectral_norm(copy.deepcopy(layer))
    apply_spectral_norm(layer)
    convert_to_channels_last(layer)
    stored = layer.parametrizations.weight
    reference.weight_u.copy_(stored[0].left_vector)
    for _ in range(3):
        x = make_random_images(2, 5, 6, 5)
        with torch.no_grad():
            reference.weight_orig.copy_(stored.original.add_(0.1 * torch.randn_like(stored.original)))
        actual, expected = layer(x), reference(x)
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(
            torch.autograd.grad(actual.square().sum(), stored.original),
            torch.autograd.grad(expected.square().sum(), reference.weight_orig),
        )


@pytest.mark.parametrize("name", DISCRIMINATOR_NAMES)
def test_every_discriminator_normalizes_its_trainable_layers_and_no_backbone(name):
    parameters = get_parameters(MODELS.get(name))
    if not MODELS.get(name).__module__.startswith("i2i_zoo."):
        pytest.skip("registered by another test")
    arguments = {key: value for key, value in SMALL_ARGUMENTS.items() if key in parameters}
    network = MODELS.build(dict(type=name, spectral_norm=True, **arguments))
    backbone_layers = {
        layer for module in network.modules() if isinstance(module, FrozenBackbone) for layer in module.modules()
    }
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d) and layer not in backbone_layers]
    # U-GAT-IT does not normalize the convolution of its attention.
    layers = [layer for layer in layers if name != "UGATITDiscriminator" or layer is not network.cam.fuse]
    assert layers and [compute_spectral_norm(layer) for layer in layers] == pytest.approx([1] * len(layers), abs=0.05)
    assert not any(map(parametrize.is_parametrized, backbone_layers))


def test_a_wrapper_does_not_normalize_a_layer_twice_or_draw_random_numbers():
    rng_states = []
    for spectral_norm in (False, True):
        torch.manual_seed(0)
        inner = PATCHGAN | dict(spectral_norm=spectral_norm)
        network = MODELS.build(dict(type="AugmentedDiscriminator", discriminator=inner, spectral_norm=spectral_norm))
        rng_states.append(torch.get_rng_state())
    assert len(network.discriminator.logits.parametrizations.weight) == 1
    assert torch.equal(*rng_states)


def test_only_a_trainable_layer_in_training_mode_updates_its_estimate():
    network, image = perturb_weights(PatchGANDiscriminator(width=4, spectral_norm=True)), torch.rand(1, 3, 24, 24)
    vector = network.layers[0].conv.parametrizations.weight[0].left_vector
    initial_vector = vector.clone()
    with frozen(network):
        network(image)
    network.eval()(image)
    assert vector.equal(initial_vector)
    network.train()(image)
    assert not vector.equal(initial_vector)


def test_a_zero_weight_gives_zeros_and_recovers():
    layer = nn.Linear(3, 4, bias=False)
    nn.init.zeros_(layer.weight)
    apply_spectral_norm(layer)
    assert not layer.weight.any()
    perturb_weights(layer)
    assert [compute_spectral_norm(layer) for _ in range(20)][-1] == pytest.approx(1, abs=0.01)


def test_the_stored_weight_starts_with_unit_norm_and_can_be_reinitialized():
    network = PatchGANDiscriminator(width=4, spectral_norm=True)
    stored = network.layers[1].conv.parametrizations.weight.original
    initial_weight = stored.detach().clone()
    initialize_weights(network, "normal", 0.02)
    assert not stored.equal(initial_weight)
    for weight in (initial_weight, stored):
        assert torch.linalg.matrix_norm(weight.flatten(1), ord=2).item() == pytest.approx(1, abs=0.05)


def test_a_resumed_run_and_a_replayed_run_equal_an_uninterrupted_one(data_root, monkeypatch):
    overrides = {"model.discriminator": ENSEMBLE, "val_dataloader": None, "train_cfg.max_iters": 6}
    overrides |= {f"optim_wrapper.{role}.optimizer.lr": 2**-10 for role in ("generator", "discriminator")}
    overrides["param_scheduler"] = dict(_delete_=True, type="StepLR", step_size=2, gamma=0.5)
    overrides["default_hooks.checkpoint.interval"] = 3
    train_small(METHODS["cut"], data_root, **overrides, work_dir="uninterrupted")
    assert any(name.endswith("left_vector") for name in load_checkpoint_weights("uninterrupted"))
    shutil.copytree("uninterrupted", "resumed", ignore=shutil.ignore_patterns("iter_6.pth", "last_checkpoint"))
    train_small(METHODS["cut"], data_root, **overrides, work_dir="resumed", resume=True)
    assert has_same_weights("resumed", "uninterrupted")

    monkeypatch.setitem(cuda_graphs.CAPTURE_FUNCTIONS, "cpu", Tape.record)
    monkeypatch.setattr(cuda_graphs, "get_host_rng_state", tuple)
    monkeypatch.setattr(Tape, "replays", 0)
    train_small(METHODS["cut"], data_root, **overrides, work_dir="replayed")
    assert Tape.replays > 0 and has_same_weights("replayed", "uninterrupted")


@pytest.mark.slow
@needs_compiler
def test_compiled_gradients_and_estimates_equal_eager_ones():
    eager = perturb_weights(PatchGANDiscriminator(width=4, num_layers=1, spectral_norm=True, num_classes=2))
    compiled, fast_path = copy.deepcopy(eager), FastPath(precision="float32", keep_memory=False)
    fast_path.prepare_model(compiled, torch.device("cpu"))
    assert fast_path.compile_model(compiled, any_size=False) is None
    images = make_random_images(2, 2, 3, 12, 16).float()
    for network in (eager, compiled):
        with fast_path.use_step_context():
            # Two forward passes before one backward pass: the second must not overwrite what the first saved.
            outputs = [network.compute_outputs(image) for image in images]
            sum(x.square().mean() for output in outputs for x in (*output.logits, *output.class_logits)).backward()
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict())
    gradients = [[parameter.grad for parameter in network.parameters()] for network in (compiled, eager)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)
