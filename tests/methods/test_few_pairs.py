"""Terms on `truth` when the batch includes a separate pair, and the checks that pairs are used."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from i2i_zoo.errors import UserError
from tests.helpers import METHODS, make_random_images, train_small
from tests.methods.components import create_small_config
from tests.methods.harness import ModelHarness

PAIRED_TERM = dict(type="L1Loss", inputs=["output", "truth"], weight=7)


@pytest.mark.parametrize("method", ["CUT", "CycleGAN", "GcGAN", "UserMethod"])
def test_a_term_on_truth_adds_the_gradient_of_the_pair(method):
    generator, losses = create_small_config("ResNetGenerator"), dict(unpaired=dict(type="L2Loss"))
    baseline = ModelHarness(method, generator=generator, losses=losses)
    harness = ModelHarness(method, generator=generator, losses=dict(losses, paired=PAIRED_TERM))
    source, truth = make_random_images(2, 2, 3, 16, 24)
    harness.batch |= dict(paired_source=source, paired_truth=truth)
    expected_losses, expected_gradients = baseline.run_step(), dict(baseline.gradients)
    expected_losses["paired"] = 7 * F.l1_loss(baseline.model.generator(source), truth)
    parameters = dict(baseline.model.generator.named_parameters("generators.0"))
    gradients = torch.autograd.grad(expected_losses["paired"], list(parameters.values()))
    for name, gradient in zip(parameters, gradients, strict=True):
        expected_gradients[name] += gradient
    torch.testing.assert_close(harness.run_step(), expected_losses)
    torch.testing.assert_close(harness.gradients, expected_gradients)


def test_a_tensor_of_the_step_is_not_compared_with_another_images_truth():
    harness = ModelHarness("CycleGAN", losses=dict(paired=dict(PAIRED_TERM, inputs=["reconstruction", "truth"])))
    harness.batch |= dict(paired_source=harness.batch["source"], paired_truth=harness.batch["target"])
    with pytest.raises(UserError, match=r"'reconstruction'.* the few images that have a truth"):
        harness.run_step()


@pytest.mark.parametrize(
    ("config", "dataset", "message"),
    [
        (METHODS["cut"], dict(type="UnpairedImages", pipeline=[], truth="trainA"), "CUT ignores .*truth"),
        (METHODS["cut"], dict(type="UnpairedImages", pipeline=[], truth="trainB"), "CUT ignores .*truth"),
        (METHODS["cyclegan"], dict(type="PairedImages", pipeline=[], target="trainA"), "CycleGAN ignores the pairing"),
        ("pix2pix/pix2pix", dict(type="UnpairedImages", pipeline=[]), "Pix2Pix requires aligned pairs"),
    ],
)
def test_pairs_must_be_used_and_pix2pix_must_have_them(data_root, config, dataset, message):
    with pytest.raises(UserError, match=message):
        train_small(config, data_root, **{"train_dataloader.dataset": dataset})
    assert not Path("run").exists()
