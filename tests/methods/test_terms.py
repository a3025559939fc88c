"""`model.losses` and `model.discriminator_losses`."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from i2i_zoo.errors import UserError
from i2i_zoo.models import descend, frozen, settle
from i2i_zoo.models.methods import base
from i2i_zoo.registry import MODELS
from i2i_zoo.runtime.cuda_graphs import get_host_rng_state
from tests.helpers import make_random_images
from tests.methods.components import METHOD_NAMES, TERM_NAMES, create_small_config, get_term_section
from tests.methods.harness import ModelHarness, UserMethod

RESNET = create_small_config("ResNetGenerator")
L1 = dict(type="L1Loss")
# Their steps draw styles or content noise, so that `output` cannot be recomputed as `generator(source)`.
STOCHASTIC_METHODS = ["DRIT", "MUNIT", "UNIT"]


@MODELS.register_module(force=True)
class MaskedError(nn.Module):
    """A user's loss, with no `weight` and no `default_inputs`."""

    def forward(self, image, original, mask):
        return ((image - original) * mask).square().mean()


@MODELS.register_module(force=True)
class JacobianPenalty(nn.Module):
    """A user's double-backward term on the generator."""

    needs_double_backward = True
    default_inputs = ("source",)

    def forward(self, source, *, generator):
        source = source.detach().requires_grad_()
        return torch.autograd.grad(generator(source).sum(), source, create_graph=True)[0].square().mean()


@MODELS.register_module(force=True)
class VariantMethod(UserMethod):
    """Other ways in which a user may write the generator's update."""

    def __init__(self, variant="", **kwargs):
        super().__init__(**kwargs)
        self.variant = variant

    def step(self, source, target, optimizers, iteration):
        optimizer = optimizers["generator"]
        with torch.no_grad():
            logits_input = self.generator(source)
        descend(optimizers["discriminator"], loss=self.gan_loss(*self.discriminator.score_both(logits_input, target)))
        fake = self.generator.run(source).image if self.variant == "run" else self.generator(source)
        with frozen(self.discriminator):
            gan = self.gan_loss(self.discriminator(fake))
        if self.variant == "settle":
            return settle(optimizer, gan=gan) | descend(optimizer, identity=self.generator(target).mean())
        if self.variant == "backward":
            optimizer.backward(gan)
        return {} if self.variant == "skip" else descend(optimizer, gan=gan)


def assert_adds_gradient(method, terms, compute_expected, iteration=0, **arguments):
    """A step with `terms` has the gradients of one without, plus those of `compute_expected(model, source, target)`."""
    baseline, harness = ModelHarness(method, **arguments), ModelHarness(method, **arguments, **terms)
    baseline.run_step(iteration)
    losses = harness.run_step(iteration)
    expected, gradients = compute_expected(baseline.model, *baseline.batch.values()), dict(baseline.gradients)
    parameters = {name: baseline.model.get_parameter(name) for name in gradients}
    additions = torch.autograd.grad(expected, list(parameters.values()), materialize_grads=True)
    assert any(addition.any() for addition in additions)
    expected_gradients = {
        name: gradients[name] + addition for name, addition in zip(parameters, additions, strict=True)
    }
    torch.testing.assert_close(harness.gradients, expected_gradients)
    return losses, expected.detach()


def list_directions(model, source, target):
    """Each generator, with its own source and target."""
    return [
        (generator, *((target, source) if index >= model.num_members else (source, target)))
        for index, generator in enumerate(model.generators)
    ]


@pytest.mark.parametrize("split_backward", [False, True])
@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        *((name, dict(focus_loss=None)) for name in [*METHOD_NAMES, "UserMethod"] if name not in STOCHASTIC_METHODS),
        ("CUT", dict(identity=False)),
        ("CycleGAN", dict(identity_loss=None)),
        *(("VariantMethod", dict(variant=variant)) for variant in ("run", "settle")),
    ],
)
def test_generator_terms_add_their_gradients(method, arguments, split_backward, monkeypatch):
    monkeypatch.setattr(base, "_MIN_PIXELS_TO_SPLIT_BACKWARD", 0 if split_backward else 10**9)
    losses = dict(
        a=dict(L1, inputs=["identity", "target"], weight=5),
        b=dict(type="L2Loss"),
        c=dict(type="L2Loss", inputs=["output", "identity"], weight=2),
    )

    def compute_expected(model, *images):
        return sum(
            5 * F.l1_loss(g(y), y) + F.mse_loss(g(x), x) + 2 * F.mse_loss(g(x), g(y))
            for g, x, y in list_directions(model, *images)
        )

    logged, expected = assert_adds_gradient(
        method, dict(losses=losses), compute_expected, generator=RESNET, **arguments
    )
    # A sum over the directions, and a mean over the members.
    torch.testing.assert_close(sum(logged[name] for name in losses), expected / (2 if method == "CouncilGAN" else 1))


@pytest.mark.parametrize("split_backward", [False, True])
@pytest.mark.parametrize("method", STOCHASTIC_METHODS)
def test_a_term_adds_its_gradient_for_the_outputs_that_the_step_samples(method, split_backward, monkeypatch):
    monkeypatch.setattr(base, "_MIN_PIXELS_TO_SPLIT_BACKWARD", 0 if split_backward else 10**9)
    harness = ModelHarness(method, generator=RESNET, losses=dict(term=dict(type="L2Loss", weight=3)))
    harness.run_step()

    baseline = ModelHarness(method, generator=RESNET)

    def add_loss_gradient(index, output=None, **tensors):
        if output is not None and output.requires_grad:
            difference = output.detach() - list(baseline.batch.values())[index]
            output.register_hook(lambda gradient: gradient + 3 * 2 * difference / difference.numel())

    monkeypatch.setattr(baseline.model, "record_tensors", add_loss_gradient)
    baseline.run_step()
    torch.testing.assert_close(harness.gradients, baseline.gradients)


@pytest.mark.parametrize("method", [*METHOD_NAMES, "UserMethod"])
def test_lazy_r1_is_scaled_by_its_interval_and_logged_unscaled(method):
    def compute_expected(model, *images):
        total = 0
        for index, (_, source, real) in enumerate(list_directions(model, *images)):
            for discriminator in model.get_discriminators(index):
                real = real.detach().requires_grad_()
                inputs = torch.cat([source, real], dim=1) if method == "Pix2Pix" else real
                score = sum(logits.mean((1, 2, 3)).sum() for logits in discriminator(inputs))
                total += torch.autograd.grad(score, real, create_graph=True)[0].square().sum() / len(real)
        return 4 * 3 / 2 * total

    terms = dict(discriminator_losses=dict(r1=dict(type="R1Penalty", weight=3, interval=4)))
    logged, expected = assert_adds_gradient(method, terms, compute_expected, iteration=8)
    # A mean over a council's members, or over the two phases of DRIT++.
    torch.testing.assert_close(logged["r1"], expected / 4 / (2 if method in ("CouncilGAN", "DRIT") else 1))


@pytest.mark.parametrize("split_backward", [False, True])
def test_a_term_takes_a_tensor_that_the_method_records(split_backward, monkeypatch):
    monkeypatch.setattr(base, "_MIN_PIXELS_TO_SPLIT_BACKWARD", 0 if split_backward else 10**9)
    terms = dict(losses=dict(term=dict(L1, inputs=["reconstruction", "identity"], direction="BtoA")))

    def compute_expected(model, a, b):
        return F.l1_loss(model.generators[0](model.generators[1](b)), model.generators[1](a))

    assert_adds_gradient("CycleGAN", terms, compute_expected)


def test_batch_entries_reach_a_users_loss_in_the_direction_that_has_them():
    term = dict(type="MaskedError", inputs=["output", "truth", "source_mask"], weight=3)
    harness = ModelHarness("CycleGAN", losses=dict(paired=term))
    truth, mask = make_random_images(2, 3, 16, 24), torch.rand(2, 1, 16, 24).round()
    harness.batch |= dict(truth=truth, source_mask=mask)
    expected = 3 * MaskedError()(harness.model.generator(harness.batch["source"]), truth, mask)
    torch.testing.assert_close(harness.run_step()["paired"], expected)


@pytest.mark.parametrize("method", ["CUT", "UserMethod"])
def test_the_generator_runs_once_for_output_and_once_for_identity(method):
    losses = {name: dict(L1, inputs=[name[:-1], "target"]) for name in ("output1", "output2", "identity1", "identity2")}
    harness, batch_sizes = ModelHarness(method, losses=losses), []
    harness.model.generator.to_image.register_forward_hook(lambda _, __, output: batch_sizes.append(len(output)))
    harness.run_step()
    assert sum(batch_sizes) == 4


def test_terms_see_unflipped_outputs_under_fastcut():
    harness = ModelHarness("CUT", identity=False, mirror=True, losses=dict(term=L1))
    generator, source = harness.model.generator, harness.batch["source"]
    expected = [F.l1_loss(generator(source), source), F.l1_loss(generator(source.flip(3)).flip(3), source)]
    actual = {round(harness.run_step(seed=seed)["term"].item(), 9) for seed in range(6)}
    assert actual == {round(value.item(), 9) for value in expected}


def test_start_and_interval_select_the_steps():
    harness = ModelHarness("UserMethod", losses=dict(term=dict(L1, start=3, interval=2), removed=None))
    assert [iteration for iteration in range(7) if "term" in harness.run_step(iteration)] == [4, 6]
    assert harness.model.get_loss_start_iterations() == {"losses.term.start": 3}


def test_a_term_does_not_replace_a_loss_of_the_same_name_in_the_log():
    logged = ModelHarness("CycleGAN", losses=dict(identity=dict(L1, inputs=["identity", "target"]))).run_step()
    torch.testing.assert_close(logged["identity"], 5 * logged["losses.identity"])


def test_members_share_a_frozen_term_and_own_a_trainable_one():
    losses = dict(nce=dict(type="PatchNCELoss", taps=["down1"]), content=create_small_config("PerceptualLoss"))
    model = ModelHarness("CouncilGAN", losses=losses).model
    assert [len(term.instances) for term in model.generator_terms.values()] == [2, 1]
    head = model.generator_terms["nce"].instances[1]
    assert head in model.get_optimizer_groups()["generator.1"] and head in model.get_member_modules(1)


def test_a_term_changes_no_other_initial_weight():
    expected = ModelHarness("CUT").model.state_dict()
    actual = ModelHarness("CUT", losses=dict(term=dict(type="PatchNCELoss"))).model.state_dict()
    torch.testing.assert_close({name: actual[name] for name in expected}, expected, rtol=0, atol=0)


def test_patch_nce_as_a_term_equals_that_of_cut():
    # Each feature map has at most `num_patches` positions, so the sampling does not matter.
    head = dict(type="PatchProjectionHead", dim=8, num_patches=1000)
    harness = ModelHarness("CUT", identity=False, head=head, losses=dict(term=dict(type="PatchNCELoss", head=head)))
    harness.model.generator_terms["term"].instances[0].contrast.load_state_dict(harness.model.contrast.state_dict())
    logged = harness.run_step()
    torch.testing.assert_close(logged["term"], logged["nce"])


def test_spatial_correlation_as_a_term_equals_that_of_fsesim():
    head = dict(type="SpatialCorrelationHead", learned=False, window=3)
    harness = ModelHarness(
        "LSeSim", head=head, losses=dict(term=create_small_config("SpatialCorrelationLoss") | dict(head=head))
    )
    harness.model.generator_terms["term"].instances[0].backbone.load_state_dict(harness.model.backbone.state_dict())
    logged = harness.run_step()
    torch.testing.assert_close(logged["term"], logged["structure"])


# StarGAN's focus loss is on its translations into random domains, and a term's on those into the target's.
# DRIT++'s is on its first phase, and a term on both.
@pytest.mark.parametrize("method", sorted({*METHOD_NAMES} - {"StarGAN", "FixedPointGAN", "DRIT"}))
def test_focus_as_a_term_equals_the_focus_loss(method):
    focus = dict(type="FocusLoss", tv_weight=1.0)
    logged = ModelHarness(method, focus_loss=focus, losses=dict(term=dict(focus, weight=2))).run_step()
    torch.testing.assert_close(logged["term"], 2 * logged["focus"])


def test_double_backward_works_through_attention_under_autocast():
    vit = dict(type="FrozenBackbone", name="test_vit", size=32, layers=[1], pretrained=False)
    harness = ModelHarness(
        "UserMethod",
        generator=create_small_config("ITTRGenerator"),
        discriminator=dict(type="BackboneDiscriminator", backbone=vit, width=4),
        losses=dict(jacobian=dict(type="JacobianPenalty")),
        discriminator_losses=dict(r1=dict(type="R1Penalty"), gp=dict(type="GradientPenalty")),
    )
    harness.model.float()
    harness.batch = {key: images.float() for key, images in harness.batch.items()}
    with torch.autocast("cpu", torch.bfloat16):
        logged = harness.run_step()
    assert all(logged[name] > 0 for name in ("jacobian", "r1", "gp"))
    assert all(gradient.isfinite().all() for gradient in harness.gradients.values())


def test_no_term_reads_from_its_device_or_draws_on_the_host():
    sections = dict(losses={}, discriminator_losses={})
    for name in TERM_NAMES:
        sections[get_term_section(name)][name] = create_small_config(name)
    harness = ModelHarness("UserMethod", generator=RESNET | dict(noise_dim=3), **sections)
    harness.batch["source_labels"] = torch.zeros_like(harness.batch["source"][:, :1], dtype=torch.long)
    # The meta device holds no values, so any attempt to read one fails.
    model, batch = harness.model.to("meta"), {key: images.to("meta") for key, images in harness.batch.items()}
    optimizers = dict.fromkeys(harness.optimizers, SimpleNamespace(update_params=torch.Tensor.backward))
    rng_state = get_host_rng_state()
    assert model.run_step(batch, optimizers, 0).keys() >= set(TERM_NAMES)
    assert get_host_rng_state() == rng_state


def create_pixel_batch(harness):
    return {key: ((images + 1) * 127.5).byte() for key, images in harness.batch.items()} | dict(label=torch.arange(2))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(losses=L1), "dict of named terms"),
        (dict(losses=[L1]), "dict of named terms"),
        (dict(losses=dict(a=dict(weight=2))), "model.losses.a must be dict"),
        (dict(losses=dict(items=L1)), "'items' cannot name a term"),
        (dict(losses=dict(a=dict(L1, wieght=2))), "model.losses.a: L1Loss has no .* 'wieght'"),
        (dict(losses=dict(a=dict(L1, weight="2"))), "weight must be a number"),
        (dict(losses=dict(a=dict(L1, interval=0))), "a.interval must be"),
        (dict(losses=dict(a=dict(L1, direction="BtoA"))), "does not train"),
        (dict(losses=dict(a=dict(type="MaskedError"))), "a.inputs must list"),
        (dict(losses=dict(a=L1), discriminator_losses=dict(a=L1)), "both have the key 'a'"),
        (dict(losses=dict(a=dict(type="ModeSeekingLoss"))), "Set model.generator.noise_dim"),
        (
            dict(losses=dict(a=dict(type="FocusLoss")), generator=dict(RESNET, focus=None)),
            "model.losses.a requires masks",
        ),
        (dict(losses=dict(a=dict(L1, inputs=["ouput", "source"], start=9))), "Did you mean 'output'"),
        (dict(losses=dict(a=dict(L1, inputs=["output", "truth"], start=9))), "has 'truth', but neither"),
        (dict(losses=dict(a=dict(L1, inputs=["output"], start=9))), "a fails on inputs"),
        (dict(losses=dict(a=dict(L1, inputs=["source", "target"], start=9))), "gives the generator no gradient"),
        (dict(losses=dict(a=dict(L1, inputs=["output", "label"], start=9))), "the same shape"),
        (dict(losses=dict(a=dict(type="R1Penalty"))), "belongs in model.discriminator_losses"),
        (dict(discriminator_losses=dict(a=L1)), "gives the discriminator no gradient"),
        (dict(losses=dict(a=dict(type="GELU", inputs="output"))), "must return a scalar"),
    ],
)
def test_a_term_that_cannot_apply_is_an_error_before_the_first_step(arguments, message):
    with pytest.raises(UserError, match=message):
        harness = ModelHarness("UserMethod", **arguments)
        harness.model.check_batch(create_pixel_batch(harness))


def test_a_term_without_a_network_to_train_is_an_error():
    with pytest.raises(UserError, match="requires a discriminator"):
        ModelHarness("Segmentation", discriminator_losses=dict(r1=dict(type="R1Penalty")))
    harness = ModelHarness("UserMethod", discriminator_losses=dict(r1=dict(type="R1Penalty")))
    harness.model.discriminator.requires_grad_(False)
    with pytest.raises(UserError, match="the discriminator is frozen"):
        harness.run_step()


@pytest.mark.parametrize(("variant", "message"), [("backward", r"optimizer's backward\(\)"), ("skip", "skipped one")])
def test_a_step_that_bypasses_a_term_is_an_error(variant, message):
    with pytest.raises(UserError, match=message):
        ModelHarness("VariantMethod", variant=variant, losses=dict(term=dict(L1, interval=2))).run_step()


def test_checking_a_batch_changes_no_state():
    discriminator = create_small_config("PatchGANDiscriminator") | dict(spectral_norm=True)
    harness = ModelHarness(
        "CUT", discriminator=discriminator, discriminator_losses=dict(gp=dict(type="GradientPenalty"))
    )
    state, rng_state = {name: x.clone() for name, x in harness.model.state_dict().items()}, torch.get_rng_state()
    harness.model.check_batch(create_pixel_batch(harness))
    torch.testing.assert_close(harness.model.state_dict(), state, rtol=0, atol=0)
    assert torch.get_rng_state().equal(rng_state) and harness.model.discriminator.training and not harness.gradients
