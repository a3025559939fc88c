"""Every registered component trains with every method. A newly registered one is covered without a change here."""

import itertools

import pytest
import torch

from i2i_zoo.errors import UserError
from i2i_zoo.registry import MODELS, get_parameters
from tests.methods.components import (
    DISCRIMINATOR_NAMES,
    GAN_LOSS_NAMES,
    GENERATOR_NAMES,
    METHOD_NAMES,
    TERM_NAMES,
    create_small_config,
    get_term_section,
    list_components,
)
from tests.methods.harness import ModelHarness


def assert_all_parameters_train(method, **arguments):
    harness = ModelHarness(method, lr=1e-3, **arguments)
    harness.batch |= {f"{key}_labels": torch.randint(3, images[:, :1].shape) for key, images in harness.batch.items()}
    initial = {name: value.clone() for name, value in harness.model.named_parameters()}
    losses = harness.run_step()
    assert torch.stack(list(losses.values())).isfinite().all()
    trainable = {name for name, parameter in harness.model.named_parameters() if parameter.requires_grad}
    assert harness.gradients.keys() == trainable
    assert all(gradient.isfinite().all() for gradient in harness.gradients.values())
    # The gradient of a bias can be zero, as before a normalization layer.
    weights = {name for name in trainable if not name.endswith("bias")}
    assert {name for name in weights if not harness.gradients[name].any()} == set()
    updated = {name for name, value in harness.model.named_parameters() if not value.equal(initial[name])}
    assert weights <= updated <= trainable
    return losses


def create_discriminator_config(name, method):
    """A small config of the discriminator `name`, which has class logits if `method` needs them."""

    def add_classes(cfg):
        if "discriminator" in cfg:
            return cfg | dict(discriminator=add_classes(cfg["discriminator"]))
        if "discriminators" in cfg:
            return cfg | dict(discriminators=[add_classes(each) for each in cfg["discriminators"]])
        if "num_classes" not in get_parameters(MODELS.module_dict[cfg["type"]]):
            pytest.skip(f"{method} needs class logits")
        return cfg | dict(num_classes=2)

    cfg = create_small_config(name)
    return add_classes(cfg) if MODELS.module_dict[method].is_domain_conditioned else cfg


def list_pairwise_combinations(*factors):
    """Every pair of values of the first two `factors`. The values of the others rotate."""
    first, second, *others = factors
    return [
        (first[i], second[j], *(values[(i + j) % len(values)] for values in others))
        for i, j in itertools.product(range(len(first)), range(len(second)))
    ]


def test_every_registered_loss_is_a_term_or_is_called_by_a_method():
    losses = list_components(lambda component: ".losses." in component.__module__)
    assert {*losses} - {*TERM_NAMES, *GAN_LOSS_NAMES} == {"ClassificationLoss", "CouncilLoss", "SpatialContrastLoss"}


@pytest.mark.parametrize(
    ("method", "discriminator", "generator", "gan_loss"),
    list_pairwise_combinations(METHOD_NAMES, DISCRIMINATOR_NAMES, GENERATOR_NAMES, GAN_LOSS_NAMES),
)
def test_every_discriminator_trains_under_every_method_with_spectral_norm_and_r1(
    method, discriminator, generator, gan_loss
):
    losses = assert_all_parameters_train(
        method,
        generator=create_small_config(generator),
        discriminator=create_discriminator_config(discriminator, method) | dict(spectral_norm=True),
        gan_loss=dict(type=gan_loss),
        discriminator_losses=dict(r1=dict(type="R1Penalty")),
    )
    assert losses["r1"] > 0


@pytest.mark.parametrize(
    ("method", "generator", "discriminator", "channels"),
    list_pairwise_combinations(METHOD_NAMES, GENERATOR_NAMES, DISCRIMINATOR_NAMES, [1, 3, 5, (2, 4)]),
)
def test_every_generator_trains_under_every_method_with_noise_and_focus(method, generator, discriminator, channels):
    if MODELS.module_dict[method].is_domain_conditioned and isinstance(channels, tuple):
        # One generator reads and writes every domain.
        channels = channels[0]
    has_identity_loss = "identity_loss" in get_parameters(MODELS.module_dict[method])
    losses = assert_all_parameters_train(
        method,
        generator=create_small_config(generator) | dict(noise_dim=5),
        discriminator=create_discriminator_config(discriminator, method),
        focus_loss=dict(type="FocusLoss"),
        channels=channels,
        **dict(identity_loss=None) if has_identity_loss and isinstance(channels, tuple) else {},
    )
    assert "focus" in losses


@pytest.mark.parametrize(
    ("method", "term", "generator"),
    list_pairwise_combinations([*METHOD_NAMES, "UserMethod"], TERM_NAMES, GENERATOR_NAMES),
)
def test_every_term_trains_under_every_method(method, term, generator):
    terms = {get_term_section(term): dict(term=create_small_config(term))}
    losses = assert_all_parameters_train(method, generator=create_small_config(generator) | dict(noise_dim=5), **terms)
    assert losses["term"] > 0


@pytest.mark.parametrize(("discriminator", "channels"), list(itertools.product(DISCRIMINATOR_NAMES, [1, 3])))
def test_every_discriminator_can_be_a_council_discriminator(discriminator, channels):
    arguments = dict(council_discriminator=create_small_config(discriminator), channels=channels)
    assert "council" in assert_all_parameters_train("CouncilGAN", **arguments)


@pytest.mark.parametrize("attention", list_components(lambda component: hasattr(component, "context")))
def test_ittr_trains_with_every_attention(attention):
    attention_cfg = dict(type=attention, **(dict(reduction=2) if "Reduction" in attention else {}))
    block = dict(type="HybridPerceptionBlock", attention=attention_cfg)
    assert_all_parameters_train("CUT", generator=create_small_config("ITTRGenerator") | dict(block=block))


@pytest.mark.parametrize(
    ("parameter", "value", "message"),
    [
        ("generator", dict(type="CouncilGenerator", width=4, focus=None), "CouncilGenerator has focus=None"),
        ("num_members", 0, "num_members must be .* of at least 1"),
        ("gan_loss", dict(type="FocusLoss"), "FocusLoss cannot be the GANLoss"),
        ("discriminator", dict(type="CouncilDiscriminator", in_channels=6), "in_channels=6, but model.channels"),
        ("discriminator", dict(type="AugmentedDiscriminator", policy=["colour"]), "Did you mean 'color'"),
        ("discriminator", dict(type="CombinedDiscriminator", discriminators=[]), "list of discriminators"),
        ("domains", ["a", "a"], "two distinct names"),
        ("domains", "ab", "two distinct names"),
        ("domains", ["a", "b", "c"], "CouncilGAN takes 2 model.domains"),
    ],
)
def test_an_incompatible_component_is_named(parameter, value, message):
    with pytest.raises(UserError, match=message):
        ModelHarness("CouncilGAN", **{parameter: value})
