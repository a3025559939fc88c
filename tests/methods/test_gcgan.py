import copy

import pytest
import torch
from torch import nn

from i2i_zoo.errors import UserError
from i2i_zoo.models import GeometryConsistencyLoss, Translation
from i2i_zoo.models.methods import base
from tests.helpers import make_random_images
from tests.methods.harness import ModelHarness

# Each transform and its inverse.
TRANSFORMS = dict(
    rotation=(lambda x: x.transpose(2, 3).flip(3), lambda x: x.flip(3).transpose(2, 3)),
    vertical_flip=(lambda x: x.flip(2),) * 2,
    horizontal_flip=(lambda x: x.flip(3),) * 2,
)


def compute_l1(a, b):
    return (a - b).abs().mean()


def compute_geometry_loss(output, transformed_output, name):
    transform, invert = TRANSFORMS[name]
    first = compute_l1(output, invert(transformed_output).detach())
    return 20 * (first + compute_l1(transformed_output, transform(output).detach()))


@pytest.mark.parametrize(
    ("name", "share_generator", "split_backward"),
    [("rotation", True, False), ("rotation", False, True), ("vertical_flip", False, False)],
)
def test_the_step_has_the_losses_and_gradients_of_the_formula(name, share_generator, split_backward, monkeypatch):
    monkeypatch.setattr(base, "_MIN_PIXELS_TO_SPLIT_BACKWARD", 0 if split_backward else 10**9)
    geometry_loss = dict(type="GeometryConsistencyLoss", transform=name)
    harness = ModelHarness("GcGAN", share_generator=share_generator, geometry_loss=geometry_loss)
    reference, (source, target), transform = copy.deepcopy(harness.model), harness.batch.values(), TRANSFORMS[name][0]
    generators = nn.ModuleList([reference.generator, reference.transformed_generator or reference.generator])
    views = [
        (generators[0], reference.discriminators[0], source, target),
        (generators[1], reference.discriminators[1].network, transform(source), transform(target)),
    ]
    expected = dict(
        discriminator=sum(d(g(x).detach())[0].square().mean() + (d(y)[0] - 1).square().mean() for g, d, x, y in views)
        / 2,
        gan=sum((d(g(x))[0] - 1).square().mean() for g, d, x, _ in views),
        geometry=compute_geometry_loss(*(g(x) for g, _, x, _ in views), name),
        identity=5 * sum(compute_l1(g(y), y) for g, _, _, y in views),
    )
    expected["discriminator"].backward()
    (expected["gan"] + expected["geometry"] + expected["identity"]).backward(inputs=list(generators.parameters()))
    torch.testing.assert_close(harness.run_step(), expected)
    torch.testing.assert_close(harness.gradients, {key: p.grad for key, p in reference.named_parameters()})


@pytest.mark.parametrize("name", TRANSFORMS)
def test_the_term_equals_the_formula_under_another_method(name):
    harness = ModelHarness("UserMethod", losses=dict(term=dict(type="GeometryConsistencyLoss", transform=name)))
    generator, source = harness.model.generator, harness.batch["source"]
    expected = compute_geometry_loss(generator(source), generator(TRANSFORMS[name][0](source)), name)
    torch.testing.assert_close(harness.run_step()["term"], expected)


def test_both_views_get_the_same_noise():
    class PointwiseGenerator(nn.Module):
        def draw_noise(self, image):
            return torch.randn(len(image), 1, 1, 1)

        def run(self, image, noise):
            return Translation(image * noise, None, [])

    source = make_random_images(2, 3, 5, 7)
    assert GeometryConsistencyLoss()(source, source, generator=PointwiseGenerator()) == 0


def test_an_unknown_transform_is_refused():
    with pytest.raises(UserError, match="Did you mean 'rotation'"):
        GeometryConsistencyLoss(transform="rotate")
