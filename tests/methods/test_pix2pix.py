import copy

import pytest
import torch
import torch.nn.functional as F

from i2i_zoo.models import AffineInstanceNorm
from tests.helpers import assert_same_function, make_random_images, perturb_weights
from tests.methods.harness import ModelHarness


@pytest.mark.parametrize("channels", [3, (1, 3)])
def test_the_step_has_the_losses_and_gradients_of_the_formula(channels):
    harness = ModelHarness("Pix2Pix", channels=channels)
    reference, (source, target) = copy.deepcopy(harness.model), harness.batch.values()

    def compute_gan_loss(image, label):
        (logits,) = reference.discriminator(torch.cat([source, image], dim=1))
        return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))

    fake = reference.generator(source)
    expected = dict(
        discriminator=(compute_gan_loss(fake.detach(), 0) + compute_gan_loss(target, 1)) / 2,
        gan=compute_gan_loss(fake, 1),
        reconstruction=100 * (fake - target).abs().mean(),
    )
    expected["discriminator"].backward()
    (expected["gan"] + expected["reconstruction"]).backward(inputs=list(reference.generator.parameters()))
    torch.testing.assert_close(harness.run_step(), expected)
    torch.testing.assert_close(harness.gradients, {name: p.grad for name, p in reference.named_parameters()})


def test_affine_instance_norm_is_batch_norm_of_single_images_in_evaluation_too():
    norm, x = perturb_weights(AffineInstanceNorm(5)).double().eval(), make_random_images(3, 5, 6, 7).requires_grad_()
    expected = torch.cat([F.batch_norm(each, None, None, norm.weight, norm.bias, training=True) for each in x.split(1)])
    assert_same_function(norm(x), expected, [x, norm.weight, norm.bias])
