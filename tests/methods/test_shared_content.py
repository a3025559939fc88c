"""MUNIT, UNIT, I2ISA and DRIT++ against their equations. `a` and `b` are the images of the two domains."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from i2i_zoo.errors import UserError
from i2i_zoo.models import Condition
from i2i_zoo.models.methods import base
from tests.helpers import MethodHarness
from tests.methods.harness import ModelHarness

MUNIT, UNIT, DRIT = "munit/munit_male2female", "unit/unit_horse2zebra", "dritpp/dritpp_horse2zebra"


class DrawRecorder(TorchFunctionMode):
    """Keeps the result of each draw from a normal distribution."""

    def __init__(self):
        super().__init__()
        self.draws = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function in (torch.Tensor.normal_, torch.randn_like):
            self.draws.append(result.clone())
        return result


class Reference:
    """Runs one step of `config`, and keeps a copy of the model from before it, to compute the expected values with."""

    def __init__(self, config, **overrides):
        self.harness = MethodHarness(config, **overrides)
        self.model, self.expected_gradients = copy.deepcopy(self.harness.model), {}
        self.parameter_names = {parameter: name for name, parameter in self.model.named_parameters()}
        self.optimizers = {
            key: torch.optim.Adam(
                [p for module in modules for p in module.parameters()],
                **{name: self.harness.optimizers[key].defaults[name] for name in ("lr", "betas", "weight_decay")},
            )
            for key, modules in self.model.optimized().items()
        }
        with DrawRecorder() as recorder:
            self.losses = self.harness.step(iteration=0)
        self.draws = recorder.draws

    def encode(self, domain, image):
        return self.model.generators["ab".index(domain)].encode_content(image)[0][0]

    def decode(self, domain, content, style=None):
        generator = self.model.generators["ba".index(domain)]
        return generator.decode_content([content], self.harness.images[0], condition=Condition(style)).image

    def update_parameters(self, key, parameters=None, max_norm=None, **losses):
        """Check `losses` against the step's log, and update the optimizer `key` with the gradient of their sum."""
        torch.testing.assert_close({name: self.losses.pop(name) for name in losses}, losses, rtol=1e-9, atol=1e-9)
        self.model.zero_grad()
        parameters = parameters or self.optimizers[key].param_groups[0]["params"]
        sum(losses.values()).backward(inputs=parameters, retain_graph=True)
        self.expected_gradients |= {self.parameter_names[p]: p.grad.clone() for p in parameters}
        if max_norm is not None:
            torch.nn.utils.clip_grad_norm_(parameters, max_norm)
        self.optimizers[key].step()

    def assert_step_matches(self):
        assert not self.losses
        torch.testing.assert_close(self.harness.gradients, self.expected_gradients, rtol=1e-6, atol=1e-8)
        torch.testing.assert_close(self.harness.model.state_dict(), self.model.state_dict(), rtol=0, atol=1e-8)


def compute_least_squares(discriminator, image, label):
    return sum((logits - label).square().mean() for logits in discriminator(image))


def compute_cross_entropy(discriminator, x, label):
    return sum(F.binary_cross_entropy(logits.sigmoid(), torch.full_like(logits, label)) for logits in discriminator(x))


def compute_discriminator_loss(cost_fn, discriminators, ab, ba, a, b):
    score_b, score_a = discriminators
    return cost_fn(score_b, ab, 0) + cost_fn(score_b, b, 1) + cost_fn(score_a, ba, 0) + cost_fn(score_a, a, 1)


def compute_generator_loss(cost_fn, discriminators, ab, ba):
    return cost_fn(discriminators[0], ab, 1) + cost_fn(discriminators[1], ba, 1)


@pytest.mark.parametrize(
    ("config", "has_cycle", "split_threshold"),
    [(MUNIT, True, 0), (MUNIT, False, 10**9), ("i2isa/i2isa_cat2dog", True, 10**9)],
)
def test_munit_follows_its_equations(monkeypatch, config, has_cycle, split_threshold):
    monkeypatch.setattr(base, "_MIN_PIXELS_TO_SPLIT_BACKWARD", split_threshold)
    ref = Reference(config, **{} if has_cycle else {"model.cycle_loss": None})
    (a, b), (style_of_b, style_of_a) = ref.harness.images, ref.model.style_encoders
    discriminators, content_a, content_b = ref.model.discriminators, ref.encode("a", a), ref.encode("b", b)

    ab, ba = ref.decode("b", content_a, ref.draws[0]), ref.decode("a", content_b, ref.draws[1])
    cost = compute_discriminator_loss(compute_least_squares, discriminators, ab, ba, a, b)
    ref.update_parameters("discriminator", discriminator=cost)

    style_b, style_a = ref.draws[2], ref.draws[4]
    ab, ba = ref.decode("b", content_a, style_b), ref.decode("a", content_b, style_a)
    content_ab, content_ba = ref.encode("b", ab), ref.encode("a", ba)

    def compute_reconstruction_loss(content_a, content_b):
        outputs = ref.decode("a", content_a, style_of_a(a)), ref.decode("b", content_b, style_of_b(b))
        return 10 * (F.l1_loss(outputs[0], a) + F.l1_loss(outputs[1], b))

    ref.update_parameters(
        "generator",
        gan=compute_generator_loss(compute_least_squares, discriminators, ab, ba),
        content=F.l1_loss(content_ab, content_a) + F.l1_loss(content_ba, content_b),
        style=F.l1_loss(style_of_b(ab), style_b) + F.l1_loss(style_of_a(ba), style_a),
        self_reconstruction=compute_reconstruction_loss(content_a, content_b),
        **dict(cycle=compute_reconstruction_loss(content_ab, content_ba)) if has_cycle else {},
    )
    ref.assert_step_matches()


def test_unit_follows_its_equations():
    ref = Reference(UNIT, **{"model.cycle_kl_weight": 0.03})
    (a, b), discriminators = ref.harness.images, ref.model.discriminators
    mean_a, mean_b = ref.encode("a", a), ref.encode("b", b)

    ab, ba = ref.decode("b", mean_a + ref.draws[0]), ref.decode("a", mean_b + ref.draws[1])
    cost = compute_discriminator_loss(compute_least_squares, discriminators, ab, ba, a, b)
    ref.update_parameters("discriminator", discriminator=cost)

    noise_a, noise_ab, noise_b, noise_ba = ref.draws[2:]
    ab, ba = ref.decode("b", mean_a + noise_a), ref.decode("a", mean_b + noise_b)
    mean_ab, mean_ba = ref.encode("b", ab), ref.encode("a", ba)

    def compute_reconstruction_loss(latent_a, latent_b):
        return 10 * (F.l1_loss(ref.decode("a", latent_a), a) + F.l1_loss(ref.decode("b", latent_b), b))

    ref.update_parameters(
        "generator",
        gan=compute_generator_loss(compute_least_squares, discriminators, ab, ba),
        kl=0.01 * (mean_a.square().mean() + mean_b.square().mean()),
        cycle_kl=0.03 * (mean_ab.square().mean() + mean_ba.square().mean()),
        self_reconstruction=compute_reconstruction_loss(mean_a + noise_a, mean_b + noise_b),
        cycle=compute_reconstruction_loss(mean_ab + noise_ab, mean_ba + noise_ba),
    )
    ref.assert_step_matches()


def test_drit_follows_its_equations():
    ref = Reference(DRIT, **{"optim_wrapper.content_discriminator.clip_grad.max_norm": 0.01})
    model, (a, b) = ref.model, ref.harness.images
    noise_a, noise_b, epsilon_b, epsilon_a, _, _, epsilon_ba, noise_ab, _, epsilon_ab, noise_ba, _, codes = ref.draws
    encoder_b, encoder_a = model.style_encoders

    def sample_style(encoder, image, epsilon):
        mean, log_variance = encoder(image, return_distribution=True)
        gaussian = torch.distributions.Normal(mean, log_variance.exp().sqrt())
        divergence = torch.distributions.kl_divergence(gaussian, torch.distributions.Normal(0.0, 1.0))
        return mean + epsilon * gaussian.stddev, divergence.sum() / len(image)

    def compute_content_loss(label_a, label_b):
        pairs = (content_a, label_a), (content_b, label_b)
        return sum(compute_cross_entropy(model.content_discriminator, *pair) for pair in pairs)

    content_a, content_b = ref.encode("a", a) + noise_a, ref.encode("b", b) + noise_b
    ref.update_parameters("content_discriminator", max_norm=0.01, content_discriminator=compute_content_loss(0, 1))

    (style_a, kl_a), (style_b, kl_b) = sample_style(encoder_a, a, epsilon_a), sample_style(encoder_b, b, epsilon_b)
    ab, ba = ref.decode("b", content_a, style_b), ref.decode("a", content_b, style_a)
    cost = compute_discriminator_loss(compute_cross_entropy, model.discriminators, ab, ba, a, b)
    ref.update_parameters("discriminator", discriminator=cost)
    aa, bb = ref.decode("a", content_a, style_a), ref.decode("b", content_b, style_b)
    aba = ref.decode("a", ref.encode("b", ab) + noise_ab, sample_style(encoder_a, ba, epsilon_ba)[0])
    bab = ref.decode("b", ref.encode("a", ba) + noise_ba, sample_style(encoder_b, ab, epsilon_ab)[0])
    ref.update_parameters(
        "generator",
        gan=compute_generator_loss(compute_cross_entropy, model.discriminators, ab, ba),
        content_gan=compute_content_loss(0.5, 0.5),
        content_l2=0.01 * (content_a.square().mean() + content_b.square().mean()),
        style_kl=0.01 * (kl_a + kl_b),
        self_reconstruction=10 * (F.l1_loss(aa, a) + F.l1_loss(bb, b)),
        cycle=10 * (F.l1_loss(aba, a) + F.l1_loss(bab, b)),
    )

    content_a, content_b, codes = ref.encode("a", a) + noise_a, ref.encode("b", b) + noise_b, codes.chunk(2)
    samples = [(ref.decode("b", content_a, code), ref.decode("a", content_b, code)) for code in codes]
    discriminators = model.sampled_discriminators
    cost = sum(compute_discriminator_loss(compute_cross_entropy, discriminators, *pair, a, b) for pair in samples)
    ref.update_parameters("discriminator.sampled", sampled_discriminator=cost)
    ref.update_parameters(
        "generator",
        list(model.generators.parameters()),
        sampled_gan=sum(compute_generator_loss(compute_cross_entropy, discriminators, *pair) for pair in samples),
        style=10 * (F.l1_loss(encoder_b(samples[0][0]), codes[0]) + F.l1_loss(encoder_a(samples[0][1]), codes[0])),
        mode_seeking=sum(1 / (F.l1_loss(*pair) / F.l1_loss(*codes) + 1e-5) for pair in zip(*samples, strict=True)),
    )
    ref.assert_step_matches()


def test_two_of_three_drit_steps_update_only_the_content_discriminator():
    harness = ModelHarness("DRIT", mode_seeking_loss=None, cycle_loss=None, generator_interval=3)
    for iteration in (1, 2):
        assert list(harness.run_step(iteration)) == ["content_discriminator"]
    assert {name.partition(".")[0] for name in harness.gradients} == {"content_discriminator"}
    assert not {"mode_seeking", "cycle"} & harness.run_step(3).keys()
    assert harness.gradients.keys() == dict(harness.model.named_parameters()).keys()


@pytest.mark.parametrize(
    ("generator", "expected"),
    [
        (dict(type="DRITGenerator"), {"blocks.1", "up.0"}),
        (dict(type="DRITGenerator", conditioning="feature_wise"), {"blocks.1"}),
        (dict(type="ITTRGenerator"), {"blocks.1"}),
    ],
)
def test_the_generators_of_drit_share_their_innermost_blocks(generator, expected):
    first, second = ModelHarness("DRIT", generator=generator | dict(width=4, num_blocks=2)).model.generators
    shared_names = [name for name, p in first.named_parameters() if p is second.get_parameter(name)]
    assert {".".join(name.split(".")[:2]) for name in shared_names} == expected


@pytest.mark.parametrize("method", ["MUNIT", "UNIT"])
def test_a_term_takes_the_reconstructions_of_the_step(method):
    names = "self_reconstruction", "reconstruction"
    terms = {f"{name}_term": dict(type="L1Loss", inputs=[name, "source"], weight=10.0) for name in names}
    losses = ModelHarness(method, losses=terms).run_step()
    expected = [losses["self_reconstruction"], losses["cycle"]]
    torch.testing.assert_close([losses[name] for name in terms], expected)


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("MUNIT", dict(generator=dict(type="MUNITGenerator", width=4, style_dim=0)), "model.generator.style_dim"),
        ("MUNIT", dict(style_encoder=dict(type="ConvStyleEncoder", width=4, style_dim=3)), "style_dim"),
        ("MUNIT", dict(style_encoder=dict(type="L1Loss")), "cannot be the StyleEncoder"),
        ("DRIT", dict(generator=dict(type="DRITGenerator", conditioning="concatenate")), "'concat'"),
        ("DRIT", dict(generator=dict(type="DRITGenerator", noise_gain=0.2)), "noise_gain must be None"),
        ("DRIT", dict(generator_interval=0), "model.generator_interval"),
    ],
)
def test_an_incompatible_argument_is_named(method, arguments, message):
    with pytest.raises(UserError, match=message):
        ModelHarness(method, **arguments)
