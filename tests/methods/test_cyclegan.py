import copy

import pytest
import torch

from i2i_zoo.models.methods import base
from tests.helpers import MethodHarness
from tests.reference.cyclegan import PlainCycleGAN


@pytest.fixture(autouse=True, params=[10**9, 0], ids=["one_backward", "split_backward"])
def set_split_backward_threshold(request, monkeypatch):
    monkeypatch.setattr(base, "_MIN_PIXELS_TO_SPLIT_BACKWARD", request.param)


def test_the_step_has_the_gradients_of_the_formula():
    harness = MethodHarness("cyclegan/cyclegan_horse2zebra")
    reference, (a, b) = copy.deepcopy(harness.model), harness.images
    (g, f), (discriminator_b, discriminator_a) = reference.generators, reference.discriminators

    def compute_gan_loss(discriminator, image, label):
        return (discriminator(image)[0] - label).square().mean()

    generator_loss = compute_gan_loss(discriminator_b, g(a), 1) + compute_gan_loss(discriminator_a, f(b), 1)
    generator_loss += 10 * ((f(g(a)) - a).abs().mean() + (g(f(b)) - b).abs().mean())
    generator_loss += 5 * ((g(b) - b).abs().mean() + (f(a) - a).abs().mean())
    generator_loss.backward(inputs=list(reference.generators.parameters()))
    discriminator_loss = (
        compute_gan_loss(discriminator_b, g(a), 0)
        + compute_gan_loss(discriminator_b, b, 1)
        + compute_gan_loss(discriminator_a, f(b), 0)
        + compute_gan_loss(discriminator_a, a, 1)
    ) / 2
    discriminator_loss.backward(inputs=list(reference.discriminators.parameters()))
    harness.step()
    torch.testing.assert_close(harness.gradients, {name: p.grad for name, p in reference.named_parameters()})
    torch.testing.assert_close([pool.images[:2] for pool in harness.model.pools], [g(a), f(b)])


def test_two_steps_equal_those_of_the_reference():
    harness = MethodHarness("cyclegan/cyclegan_horse2zebra")
    harness.assert_steps_like(PlainCycleGAN(harness.model.state_dict()))
