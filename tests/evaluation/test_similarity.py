"""PSNR, SSIM and LPIPS, against their definitions and torchmetrics's public interface."""

from functools import partial

import numpy as np
import pytest
import scipy.ndimage
import torch
import torchvision
from torchmetrics.functional.image import learned_perceptual_image_patch_similarity

from i2i_zoo.errors import UserError
from i2i_zoo.evaluation import LPIPS, PSNR, SSIM


def create_image_pair(channels=3):
    truth = torch.randint(200, (2, channels, 33, 38), dtype=torch.uint8)
    return truth // 2 + torch.randint(90, truth.shape, dtype=torch.uint8), truth


def test_psnr_is_measured_for_each_image_and_is_finite():
    truth = torch.full((3, 3, 4, 5), 100, dtype=torch.uint8)
    output = truth + torch.tensor([0, 1, 51], dtype=torch.uint8).view(3, 1, 1, 1)
    expected = [100, 20 * np.log10(255), 20 * np.log10(5)]
    assert PSNR().measure(output, dict(truth=truth)).tolist() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("channels", [1, 3, 5])
def test_ssim_equals_its_definition(channels):
    output, source = create_image_pair(channels)
    x, y = output.double().numpy(), source.double().numpy()

    def blur(values):
        return scipy.ndimage.gaussian_filter(values, 1.5, mode="mirror", radius=5, axes=(2, 3))

    mean_product, mean_squares = blur(x) * blur(y), blur(x) ** 2 + blur(y) ** 2
    luminance = (2 * mean_product + 2.55**2) / (mean_squares + 2.55**2)
    structure = (2 * (blur(x * y) - mean_product) + 7.65**2) / (blur(x * x + y * y) - mean_squares + 7.65**2)
    metric = SSIM(against="source")
    assert metric.names == ("ssim_source",)
    np.testing.assert_allclose(
        metric.measure(output, dict(source=source)), (luminance * structure).mean((1, 2, 3)), 1e-5
    )


def test_lpips_equals_torchmetrics_on_the_same_backbone(monkeypatch):
    with torch.device("meta"):
        network = torchvision.models.alexnet()
    for layer in network.features.to_empty(device="cpu"):
        getattr(layer, "reset_parameters", bool)()
    torch.save(network.features.state_dict(prefix="features."), "alexnet.pth")
    output, truth = create_image_pair()
    scores = LPIPS(weights="alexnet.pth").measure(output, dict(truth=truth))
    monkeypatch.setattr(torchvision.models, "alexnet", lambda weights: network)
    # torchmetrics reads its own bundled file, which has the format of torch 0.4.
    monkeypatch.setattr(torch, "load", partial(torch.load, weights_only=False))
    expected = learned_perceptual_image_patch_similarity(output / 255, truth / 255, reduction="none", normalize=True)
    assert expected.min() > 1e-3
    torch.testing.assert_close(scores, expected, rtol=1e-4, atol=0)

    torch.save(dict(other=torch.ones(1)), "other.pth")
    with pytest.raises(UserError, match="does not hold torchvision's weights"):
        LPIPS(weights="other.pth")
