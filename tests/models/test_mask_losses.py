"""The losses on label masks."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from i2i_zoo.models import MaskConsistencyLoss, RegionPreservationLoss
from tests.helpers import METHODS, assert_same_function, make_random_images, train_small
from tests.scientific import make_nuclei


@pytest.mark.parametrize(("selected", "expected_labels"), [(None, [1, 2, 3]), ([0, 2], [0, 2])])
def test_region_preservation_is_the_mean_difference_within_the_region(selected, expected_labels):
    (image, original), labels = make_random_images(2, 2, 3, 5, 7).requires_grad_(), torch.randint(4, (2, 1, 5, 7))
    mask = torch.isin(labels, torch.tensor(expected_labels)).expand_as(image)
    loss = RegionPreservationLoss(2.0, selected)
    assert_same_function(loss(image, original, labels), 2 * (image - original)[mask].abs().mean(), image)
    assert loss(image, original, torch.zeros_like(labels) + (selected is not None)) == 0


@pytest.mark.parametrize("num_classes", [2, 3])
def test_mask_consistency_is_a_cross_entropy(num_classes):
    loss = MaskConsistencyLoss(SimpleNamespace(out_channels=4), num_classes, 4, weight=3.0).double()
    output, target = make_random_images(2, 4, 9, 8).requires_grad_(), make_random_images(2, 4, 9, 8)
    labels, target_labels = torch.tensor([0, 1, 2, 255])[torch.randint(4, (2, 2, 1, 9, 8))]

    def compute_expected(image, labels):
        classes = labels[:, 0].clamp(max=1) if num_classes == 2 else labels[:, 0]
        return 3 * F.cross_entropy(loss.segmenter(image), classes, ignore_index=255)

    parameters = [*loss.parameters()]
    assert_same_function(loss(output, labels), compute_expected(output, labels), [output, *parameters])
    # With target labels, only the real images train the network.
    expected = compute_expected(output, labels).detach() + compute_expected(target, target_labels)
    assert_same_function(loss(output, labels, target, target_labels), expected, parameters)
    gradients = [
        torch.autograd.grad(each, output)
        for each in (loss(output, labels, target, target_labels), compute_expected(output, labels))
    ]
    torch.testing.assert_close(*gradients)


def test_stored_labels_reach_the_terms_and_prevent_an_inversion(monkeypatch):
    for domain, colors in dict(A=(15, 205), B=(230, 80)).items():
        pixels, mask = make_nuclei(0, *colors)
        for name, array in {f"train{domain}": pixels, f"masks{domain}": 2 * mask}.items():
            Path(name).mkdir()
            Image.fromarray(array).save(f"{name}/0.png")
    inputs = ["output", "source_labels", "target", "target_labels"]
    losses = dict(keep=dict(type="RegionPreservationLoss"), masks=dict(type="MaskConsistencyLoss", inputs=inputs))
    seen, forward = set(), RegionPreservationLoss.forward
    monkeypatch.setattr(
        RegionPreservationLoss, "forward", lambda *args: seen.update(args[3].unique().tolist()) or forward(*args)
    )
    options = {
        f"train_dataloader.dataset.{key}_mask": f"masks{name}" for key, name in dict(source="A", target="B").items()
    }
    runner = train_small("recipes/recommended", ".", image_size=32, **options, **{"model.losses": losses})
    assert seen == {0, 2} and runner.model.is_inverted == (False, False)
    weight = runner.model.generator_terms["masks"].instances[0].segmenter[0].weight
    assert runner.optim_wrapper["generator"].optimizer.state[weight]["exp_avg"].any()


def test_a_bidirectional_run_with_only_source_masks_trains_one_segmenter_and_resumes():
    pixels, mask = make_nuclei(0, 15, 205)
    for name, array in dict(trainA=pixels, trainB=255 - pixels, masks=mask).items():
        Path(name).mkdir()
        Image.fromarray(array).save(f"{name}/0.png")
    options = {"train_dataloader.dataset.source_mask": "masks", "model.losses.masks.type": "MaskConsistencyLoss"}
    states = []
    for step_count in (1, 2):
        runner = train_small(METHODS["cyclegan"], ".", resume=True, **options, **{"train_cfg.max_iters": step_count})
        states.append([each.segmenter[0].weight for each in runner.model.generator_terms["masks"].instances])
    assert list(map(torch.equal, *states)) == [False, True]
