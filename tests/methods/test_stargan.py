"""StarGAN and Fixed-Point GAN, against their equations in float64."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from i2i_zoo.checkpoint.restoring import build_method
from i2i_zoo.engine.config import load_config
from i2i_zoo.errors import UserError
from i2i_zoo.models import Condition, StarGANDiscriminator, StarGANGenerator
from i2i_zoo.runtime.cuda_graphs import get_host_rng_state
from i2i_zoo.runtime.iteration import SymbolicIteration
from tests.helpers import assert_same_function, make_random_images, perturb_weights
from tests.methods.harness import ModelHarness


def compute_generator(generator, image, label, residual):
    """The paper's layers, which take the parameters of `generator` in order."""
    weights = iter(generator.parameters())

    def apply_layer(x, convolve, stride, padding):
        x = convolve(x, next(weights), None, stride, padding)
        return F.instance_norm(x, weight=next(weights), bias=next(weights))

    x = torch.cat([image, label[..., None, None].expand(-1, -1, *image.shape[2:])], dim=1)
    for stride, padding in [(1, 3), (2, 1), (2, 1)]:
        x = apply_layer(x, F.conv2d, stride, padding).relu()
    for _ in generator.blocks:
        x = x + apply_layer(apply_layer(x, F.conv2d, 1, 1).relu(), F.conv2d, 1, 1)
    for _ in range(2):
        x = apply_layer(x, F.conv_transpose2d, 2, 1).relu()
    (last,) = weights
    return torch.tanh(F.conv2d(x, last, padding=3) + residual * image)


@pytest.mark.parametrize("residual", [False, True])
def test_the_generator_has_the_papers_layers(residual):
    generator = perturb_weights(StarGANGenerator(3, residual, width=4, num_blocks=2), 0.1).double()
    image, domain = make_random_images(2, 3, 12, 20).requires_grad_(), torch.tensor([2, 0])
    expected = compute_generator(generator, image, torch.eye(3).double()[domain], residual)
    assert_same_function(
        generator(image, condition=Condition(domain=domain)), expected, [image, *generator.parameters()]
    )


def test_the_discriminator_has_the_papers_layers_and_pools_other_sizes():
    discriminator = StarGANDiscriminator(width=4, num_layers=2, num_classes=3).double()
    first, first_bias, second, second_bias, patch_head, classifier = discriminator.parameters()
    for size, window in [((8, 8), (1, 1)), ((16, 24), (2, 3))]:
        image = make_random_images(2, 3, *size)
        x = F.leaky_relu(F.conv2d(F.leaky_relu(F.conv2d(image, first, first_bias, 2, 1)), second, second_bias, 2, 1))
        expected = [F.conv2d(x, patch_head, padding=1)], [F.conv2d(F.avg_pool2d(x, window), classifier).flatten(1)]
        torch.testing.assert_close(discriminator.compute_outputs(image)[:2], expected)


def test_the_networks_have_the_released_codes_parameter_counts():
    with torch.device("meta"):
        model = build_method(load_config("stargan/stargan_male2female", {"model.domains": list("abcde")}).model)
    counts = [sum(p.numel() for p in network.parameters()) for network in (model.generator, model.discriminator)]
    assert counts == [8_430_528, 44_762_048]


def compute_expected_losses(model, real, labels):
    """Return the discriminator's losses and the generator's, with the random draws of a step of seed 0."""
    torch.manual_seed(0)
    new_labels, alpha = labels[torch.rand(len(real)).argsort()], real.new_empty(len(real), 1, 1, 1).uniform_()

    def translate(x, domain):
        return model.generator(x, condition=Condition(domain=domain))

    def score(x):
        return model.discriminator(x)[0]

    def classify(x, expected):
        (logits,) = model.discriminator.compute_outputs(x).class_logits
        if expected.ndim == 1:
            return -logits.log_softmax(1)[range(len(x)), expected].mean()
        return -(expected * F.logsigmoid(logits) + (1 - expected) * F.logsigmoid(-logits)).sum(1).mean()

    def compute_translation_losses(x, domain):
        cycle = 10 * (translate(x, labels) - real).abs().mean()
        return dict(gan=-score(x).mean(), domain=classify(x, domain), cycle=cycle)

    fake, same = translate(real, new_labels), translate(real, labels)
    points = (alpha * real + (1 - alpha) * fake).detach().requires_grad_()
    (gradient,) = torch.autograd.grad(score(points).sum(), points, create_graph=True)
    discriminator_losses = dict(
        discriminator=score(fake.detach()).mean() - score(real).mean(),
        classifier=classify(real, labels),
        penalty=10 * (gradient.flatten(1).norm(dim=1) - 1).square().mean(),
    )
    generator_losses = compute_translation_losses(fake, new_labels)
    if type(model).__name__ == "FixedPointGAN":
        generator_losses |= {f"same_{name}": x for name, x in compute_translation_losses(same, labels).items()}
        generator_losses["identity"] = 10 * (same - real).abs().mean()
    return discriminator_losses, generator_losses


@pytest.mark.parametrize("method", ["StarGAN", "FixedPointGAN"])
@pytest.mark.parametrize("labels", [None, [2, 0, 1, 2], [[1.0, 0, 1], [0, 0, 0], [0, 1, 1], [1, 0, 0]]])
def test_the_losses_and_gradients_follow_the_equations(method, labels):
    harness = ModelHarness(method, domains=["a", "b", "c"] if labels else ["a", "b"])
    real, domain = torch.cat(list(harness.batch.values())), torch.tensor(labels or [0, 0, 1, 1])
    if labels:
        harness.batch |= dict(source_domain=domain[:2], target_domain=domain[2:])
    logged = harness.run_step()
    gradients, all_losses = dict(harness.gradients), compute_expected_losses(harness.model, real, domain)
    torch.testing.assert_close(logged, all_losses[0] | all_losses[1], rtol=1e-10, atol=1e-12)
    for prefix, losses in zip(["discriminator", "generators"], all_losses, strict=True):
        parameters = dict(getattr(harness.model, prefix).named_parameters(prefix))
        expected = torch.autograd.grad(sum(losses.values()), list(parameters.values()))
        torch.testing.assert_close([gradients[name] for name in parameters], list(expected), rtol=1e-9, atol=1e-11)


def test_the_generator_is_updated_on_every_fifth_step():
    harness, updated = ModelHarness("StarGAN", lr=1e-3, generator_interval=5), []
    for iteration in range(10):
        before = harness.model.generator.stem.conv.weight.clone()
        harness.run_step(iteration)
        updated += [iteration] * (not before.equal(harness.model.generator.stem.conv.weight))
    assert updated == [4, 9]


def test_a_term_gets_the_source_translated_into_the_targets_domain():
    harness = ModelHarness("StarGAN", domains=list("abc"), losses=dict(term=dict(type="L1Loss")))
    harness.batch |= dict(source_domain=torch.tensor([1, 1]), target_domain=torch.tensor([2, 0]))
    output = harness.model.generator(harness.batch["source"], condition=Condition(domain=torch.tensor([2, 0])))
    torch.testing.assert_close(harness.run_step()["term"], F.l1_loss(output, harness.batch["source"]))


@pytest.mark.parametrize("iteration", [0, 4])
def test_a_step_reads_nothing_from_its_device_and_draws_nothing_on_the_host(iteration):
    model = ModelHarness("FixedPointGAN", generator_interval=5).model.to("meta")
    optimizers = dict.fromkeys(model.optimized(), SimpleNamespace(update_params=torch.Tensor.backward))
    before, images = get_host_rng_state(), torch.empty(2, 2, 3, 16, 16, dtype=torch.float64, device="meta")
    assert ("gan" in model.step(*images, optimizers, SymbolicIteration(iteration, []))) == (iteration == 4)
    assert get_host_rng_state() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(channels=[1, 3]), "one generator, so model.channels"),
        (dict(generator=dict(type="StarGANGenerator", num_domains=3)), "num_domains must be unset, or 2"),
        (dict(generator=dict(type="StarGANGenerator", width=4, padding_mode="reflect")), "would ignore the domain"),
        (dict(generator=dict(type="StarGANGenerator", width=4, residual=True, input_skip=True)), "not both"),
        (dict(discriminator=dict(type="StarGANDiscriminator", num_layers=12)), "above the limit"),
        (dict(discriminator=dict(type="PatchGANDiscriminator", num_layers=2, num_classes=0)), "gives 0 class logits"),
        (dict(domains=list("abc")), "need the entries source_domain"),
    ],
)
def test_an_invalid_config_is_refused_before_the_first_step(arguments, message):
    batch = dict.fromkeys(["source", "target"], torch.zeros(1, 3, 16, 16, dtype=torch.uint8))
    with pytest.raises(UserError, match=message):
        ModelHarness("StarGAN", **arguments).model.check_batch(batch)
