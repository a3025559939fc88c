import copy
from itertools import combinations
from pathlib import Path

import pytest
import torch

from i2i_zoo.errors import UserError
from i2i_zoo.models import DistanceLoss
from tests.helpers import assert_same_function, make_random_images, train_small
from tests.methods.harness import ModelHarness

STATISTICS = [[0.6, 0.15], [0.5, 0.2]]


def compute_distances(images, self_distance=False):
    pairs = [image.chunk(2, dim=1) for image in images] if self_distance else combinations(images, 2)
    return torch.stack([(a - b).abs().mean() for a, b in pairs])


def compute_distance_loss(output, source, statistics, self_distance=False):
    before, after = (
        (compute_distances(images, self_distance) - mean) / std
        for images, (mean, std) in zip((source, output), statistics, strict=True)
    )
    return (before - after).abs().mean()


def test_the_step_has_the_losses_and_gradients_of_the_formula():
    harness = ModelHarness("DistanceGAN", distance_loss=dict(type="DistanceLoss", statistics=STATISTICS))
    reference, (source, target) = copy.deepcopy(harness.model), harness.batch.values()
    fake, discriminator = reference.generator(source), reference.discriminator
    expected = dict(
        discriminator=(discriminator(fake.detach())[0].square() + (discriminator(target)[0] - 1).square()).mean() / 2,
        gan=(discriminator(fake)[0] - 1).square().mean(),
        distance=compute_distance_loss(fake, source, STATISTICS),
    )
    expected["discriminator"].backward()
    (expected["gan"] + expected["distance"]).backward(inputs=list(reference.generator.parameters()))
    torch.testing.assert_close(harness.run_step(), expected)
    torch.testing.assert_close(harness.gradients, {name: p.grad for name, p in reference.named_parameters()})


@pytest.mark.parametrize("self_distance", [False, True])
@pytest.mark.parametrize("batch_size", [2, 5])
def test_the_statistics_are_those_of_all_training_batches(batch_size, self_distance):
    loss, history = DistanceLoss(weight=3, self_distance=self_distance).double(), ([], [])
    for _ in range(4):
        # A call in evaluation mode leaves no trace.
        loss.eval()(*make_random_images(3, batch_size, 3, 6, 7))
        output = make_random_images(batch_size, 3, 6, 7).requires_grad_()
        source, target = (make_random_images(batch_size, c, 6, 7) * torch.rand(batch_size, 1, 1, 1) for c in (1, 3))
        statistics = []
        for distances, images in zip(history, (source, target), strict=True):
            distances.append(compute_distances(images, self_distance))
            variance, mean = torch.var_mean(values := torch.cat(distances), correction=0)
            statistics.append((mean, (variance + (mean / 4) ** 2 / len(values)).sqrt()))
        expected = 3 * compute_distance_loss(output, source, statistics, self_distance)
        assert_same_function(loss.train()(output, source, target), expected, [output])


def test_identical_images_give_a_finite_loss():
    constant = torch.zeros(2, 3, 4, 4)
    assert DistanceLoss()(torch.rand(2, 3, 4, 4), constant, constant).isfinite()


@pytest.mark.parametrize("statistics", [[0.5, 0.1], [[0.5, 0.1]], [[0.5, 0.1], [0.5, 0]], [[0.5, "a"], [0.5, 1]]])
def test_invalid_statistics_are_refused(statistics):
    with pytest.raises(UserError, match="statistics"):
        DistanceLoss(statistics=statistics)


def test_batch_size_1_is_refused_before_the_work_directory_exists(data_root):
    with pytest.raises(UserError, match="--batch-size 2 or more"):
        train_small("distancegan/distancegan_horse2zebra", data_root, **{"train_dataloader.batch_size": 1})
    assert not Path("run").exists()
