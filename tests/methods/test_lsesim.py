import copy

import pytest
import torch
import torch.nn.functional as F

from i2i_zoo.models import SpatialContrastLoss, SpatialCorrelationHead, SpatialCorrelationLoss
from i2i_zoo.models.losses.spatial_correlation import VGG16
from tests.helpers import MethodHarness, assert_same_function, perturb_weights
from tests.reference import lsesim


def compute_similarities(filters, x, positions, window, normalize=False):
    """Return one layer's self-similarity maps, query by query."""
    x = filters(x.permute(0, 2, 3, 1))
    x = x - x.mean((1, 2), keepdim=True)
    x = x / (x.norm(dim=3, keepdim=True) if normalize else x.shape[3] ** 0.5)
    (height, width), rows = x.shape[1:3], []
    for row, column in (divmod(int(index), width) for index in positions):
        top, left = min(max(row - window // 2, 0), height - window), min(max(column - window // 2, 0), width - window)
        keys = x[:, top : top + window, left : left + window] if window < height and window < width else x
        rows.append((x[:, row, column, None] * keys.flatten(1, 2)).sum(2))
    return torch.stack(rows, 1) if normalize else torch.tanh(torch.stack(rows, 1) / 10)


def compute_structure_loss(outputs, inputs, smooth=True):
    terms = []
    for output, source in zip(outputs.flatten(0, 1), inputs.flatten(0, 1), strict=True):
        is_selected = output >= sorted(output.tolist(), reverse=True)[len(output) // 4]
        distance = (
            1 - output[is_selected] @ source[is_selected] / output[is_selected].norm() / source[is_selected].norm()
        )
        terms.append(distance if not smooth else distance**2 / 2 if distance < 1 else distance - 0.5)
    return sum(terms) / len(terms)


def compute_contrast_loss(*triplet):
    terms = []
    for a, b, other in zip(*(F.normalize(maps, dim=2) for maps in triplet), strict=True):
        for i in range(len(a)):
            scores = torch.exp(torch.cat([b @ a[i], other @ a[i], other @ b[i]]) / 0.07)
            terms.append(-torch.log(scores[i] / scores.sum()))
    return sum(terms) / len(terms)


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(("learned", "window"), [(True, 4), (False, 3), (False, 6)])
def test_the_maps_equal_their_formula(learned, window, normalize):
    head = perturb_weights(SpatialCorrelationHead([5], learned, window, num_patches=50, normalize=normalize)).double()
    x = torch.randn(2, 5, 6, 11, dtype=torch.float64, requires_grad=True)
    positions = head.sample([x])
    assert len(set(positions[0].tolist())) == 50
    expected = compute_similarities(head.filters[0], x, positions[0], window, normalize)
    assert_same_function(head([x], positions)[0], expected, [x, *head.parameters()])


@pytest.mark.parametrize("smooth", [True, False])
def test_the_losses_equal_their_formulas(smooth):
    a, b, c = ([torch.randn(2, 3, keys).double().requires_grad_() for keys in (9, 16)] for _ in range(3))
    expected = 10 * sum(compute_structure_loss(*layer, smooth) for layer in zip(a, b, strict=True)) / 2
    assert_same_function(SpatialCorrelationLoss(smooth=smooth)(a, b), expected, a)
    expected = sum(compute_contrast_loss(*layer) for layer in zip(a, b, c, strict=True)) / 2
    assert_same_function(SpatialContrastLoss()(a, b, c), expected, [*a, *b, *c])


def test_the_step_has_the_gradients_of_the_formula():
    # Every position is a query, and the augmentation is fixed, so that the step is deterministic.
    harness = MethodHarness("lsesim/lsesim_horse2zebra", **{"model.head.window": 3})
    model, (x, y) = harness.model, harness.images
    model.augment_colors = lambda images: images.roll(1, dims=1) / 2
    initial = copy.deepcopy(model)
    harness.step()

    def iterate_layers(head, *images):
        for filters, *maps in zip(head.filters, *map(model.backbone, images), strict=True):
            yield [compute_similarities(filters, each, range(each[0, 0].numel()), 3) for each in maps]

    fake = initial.generator(x)
    triplets = [x, x], [fake.detach(), model.augment_colors(x)], [y.flip(2, 3), model.augment_colors(y).flip(2, 3)]
    (
        sum(compute_contrast_loss(*layer) for layer in iterate_layers(initial.head, *map(torch.cat, triplets))) / 2
    ).backward()
    on_fake, on_real = initial.discriminator(fake.detach())[0], initial.discriminator(y)[0]
    ((on_fake.square().mean() + (on_real - 1).square().mean()) / 2).backward()
    # Against the updated filters and discriminator.
    loss = (model.discriminator(fake)[0] - 1).square().mean()
    loss += 10 * sum(compute_structure_loss(*layer) for layer in iterate_layers(model.head, fake, x)) / 2
    loss.backward(inputs=list(initial.generator.parameters()))
    torch.testing.assert_close(harness.gradients, {n: p.grad for n, p in initial.named_parameters() if p.requires_grad})


def test_two_steps_equal_those_of_the_reference():
    vgg = dict(VGG16, pretrained=False)
    harness = MethodHarness("lsesim/lsesim_horse2zebra", **{"model.backbone": vgg, "model.head.window": 3})
    for layer in harness.model.backbone.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    harness.model.augment_colors = lsesim.augment_colors
    harness.assert_steps_like(lsesim.PlainLSeSim(harness.model.state_dict(), window=3))


def test_the_augmentation_changes_each_images_colors_and_keeps_its_structure():
    image = torch.linspace(-0.6, 0.2, 24).view(1, 1, 4, 6) + torch.tensor([0.2, 0, -0.2]).view(3, 1, 1)
    first, second = MethodHarness("lsesim/lsesim_horse2zebra").model.augment_colors(image.repeat(2, 1, 1, 1))
    assert (first - second).abs().mean() > 0.02 and (first - image).abs().mean() > 0.02
    assert (first.mean(0).flatten().diff() >= 0).all()
