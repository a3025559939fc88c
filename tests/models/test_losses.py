import itertools
import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from i2i_zoo.models import (
    CouncilLoss,
    EdgeLoss,
    FocusLoss,
    GradientPenalty,
    HingeGANLoss,
    L1Loss,
    L2Loss,
    LeastSquaresGANLoss,
    LogGANLoss,
    ModeSeekingLoss,
    PatchNCELoss,
    PatchProjectionHead,
    PerceptualLoss,
    R1Penalty,
    SSIMLoss,
    TotalVariationLoss,
)
from tests.helpers import SMALL_BACKBONE, make_random_images


def test_patch_nce_equals_equation_16():
    shapes = [(2, 5, 7), (2, 3, 4)]
    queries, keys = ([F.normalize(torch.randn(s).double(), dim=-1).requires_grad_() for s in shapes] for _ in "qk")
    taps = []
    for query, key in zip(queries, keys, strict=True):
        terms = []
        for image in range(query.shape[0]):
            for i, v in enumerate(query[image]):
                positive = torch.exp(v @ key[image, i] / 0.07)
                negatives = sum(torch.exp(v @ other / 0.07) for n, other in enumerate(key[image]) if n != i)
                terms.append(-torch.log(positive / (positive + negatives)))
        taps.append(sum(terms) / len(terms))
    actual, expected = PatchNCELoss(weight=3.0)(queries, keys), 3 * sum(taps) / len(taps)
    torch.testing.assert_close(actual, expected, rtol=1e-12, atol=0)
    gradients = torch.autograd.grad(actual, [*queries, *keys], allow_unused=True)
    torch.testing.assert_close(gradients[:2], torch.autograd.grad(expected, queries))
    assert gradients[2:] == (None, None)


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


@pytest.mark.parametrize(
    ("loss_class", "on_real", "on_fake", "for_generator"),
    [
        (LeastSquaresGANLoss, lambda x: (x - 1) ** 2, lambda x: x**2, lambda x: (x - 1) ** 2),
        (
            LogGANLoss,
            lambda x: -math.log(sigmoid(x)),
            lambda x: -math.log(1 - sigmoid(x)),
            lambda x: -math.log(sigmoid(x)),
        ),
        (HingeGANLoss, lambda x: max(0, 1 - x), lambda x: max(0, 1 + x), lambda x: -x),
    ],
)
def test_gan_losses_equal_their_formulas(loss_class, on_real, on_fake, for_generator):
    fake, real = ([2 * torch.randn(2, 1, 3, 4).double(), 2 * torch.randn(2, 1, 1, 5).double()] for _ in "fr")

    def sum_means(cost, maps):
        return sum(sum(map(cost, each.flatten().tolist())) / each.numel() for each in maps)

    loss = loss_class(weight=3.0)
    assert loss(fake).item() == pytest.approx(3 * sum_means(for_generator, fake))
    assert loss(fake, real).item() == pytest.approx((sum_means(on_fake, fake) + sum_means(on_real, real)) / 2)


def test_patches_are_distinct_and_shared_within_a_group_only():
    head = PatchProjectionHead([3, 5], num_patches=20)
    large, small = head.sample([torch.zeros(4, 3, 6, 7), torch.zeros(4, 5, 2, 3)], group_count=2)
    assert len(set(large[0].tolist())) == 20
    assert sorted(small[0].tolist()) == list(range(6))
    assert large[0].equal(large[1]) and large[2].equal(large[3]) and not large[0].equal(large[2])


def test_the_focus_loss_equals_its_formula():
    masks = torch.rand(2, 3, 4, 5, dtype=torch.float64)
    values, planes = masks.flatten().tolist(), masks.flatten(0, 1).tolist()
    lines = [line for plane in planes for line in (*plane, *zip(*plane, strict=True))]
    variation = sum(abs(a - b) for line in lines for a, b in itertools.pairwise(line))
    binary = sum(1 / (abs(m - 0.5) + 0.01) for m in values)
    expected = 2 * (sum(values) / 120) ** 2 + 3 * binary / 120 + 5 * variation / 120
    assert FocusLoss(2, 3, 5)(masks).item() == pytest.approx(expected)


def test_the_papers_focus_loss_is_its_formula_divided_by_the_pixel_count():
    mask = torch.rand(1, 1, 4, 5, dtype=torch.float64)
    formula = 0.001 * mask.sum() ** 2 + (1 / ((mask - 0.5).abs() + 0.01)).sum()
    torch.testing.assert_close(FocusLoss(0.2 * 0.001, 0.2, size_by_pixels=True)(mask), 0.2 * formula / 20)


def test_the_papers_council_loss_is_equation_2():
    own, colleagues = torch.randn(2, 1, 3, 4).double(), torch.randn(3, 2, 1, 3, 4).double()
    loss = CouncilLoss(3, 0.2, dict(type="LogGANLoss"), sum_colleagues=True, match_window=None)
    expected = sum((torch.log(1 - own.sigmoid()) + torch.log(other.sigmoid())).mean() for other in colleagues)
    torch.testing.assert_close(loss([own], [colleagues.flatten(0, 1)]), -0.2 * expected)


def test_loss_matching_is_a_constant_ratio_of_recent_means():
    loss, logit = CouncilLoss(weight=4.0, match_window=3), torch.tensor([3.0], requires_grad=True)
    for gan in (2.0, 6.0):
        loss.record_gan_loss(torch.tensor(gan))
    value, ratio = loss([logit]), (1 + 2 + 6) / (1 + 1 + 4)
    assert value.item() == pytest.approx(4 * ratio * (3 - 1) ** 2)
    assert torch.autograd.grad(value, logit)[0].item() == pytest.approx(4 * ratio * 2 * (3 - 1))


def test_loss_matching_keeps_the_direction_of_a_negative_hinge_loss():
    loss, logit = CouncilLoss(weight=1.0, match_window=1), torch.tensor([0.0], requires_grad=True)
    loss.record_gan_loss(torch.tensor(-5.0))
    assert torch.autograd.grad(loss([logit]), logit)[0].item() == pytest.approx(5 * -2)


def test_pixel_losses_equal_their_formulas():
    x, y = make_random_images(2, 2, 5, 7, 9)
    torch.testing.assert_close(L1Loss(3.0)(x, y), 3 * (x - y).abs().mean())
    torch.testing.assert_close(L2Loss(3.0)(x, y), 3 * (x - y).square().mean())
    luma = 0.299 * x[:, :1] + 0.587 * x[:, 1:2] + 0.114 * x[:, 2:3]
    torch.testing.assert_close(L1Loss()(x[:, :3], y[:, :1]), (luma - y[:, :1]).abs().mean())
    variation = x.diff(dim=2).abs().sum() + x.diff(dim=3).abs().sum()
    torch.testing.assert_close(TotalVariationLoss(3.0)(x), 3 * variation / x.numel())


def test_the_ssim_loss_equals_its_formula():
    x, y = make_random_images(2, 2, 4, 13, 17)
    window = torch.exp(-(torch.arange(-5, 6).double() ** 2) / (2 * 1.5**2))
    window = window.outer(window) / window.sum() ** 2

    def blur(images):
        return F.conv2d(F.pad(images, [5] * 4, mode="reflect"), window.expand(4, 1, 11, 11), groups=4)

    a, b = (x + 1) / 2, (y + 1) / 2
    luminance = (2 * blur(a) * blur(b) + 0.01**2) / (blur(a) ** 2 + blur(b) ** 2 + 0.01**2)
    variances = blur(a * a) - blur(a) ** 2 + blur(b * b) - blur(b) ** 2
    structure = (2 * (blur(a * b) - blur(a) * blur(b)) + 0.03**2) / (variances + 0.03**2)
    torch.testing.assert_close(SSIMLoss(2.0)(x, y), 2 * (1 - (luminance * structure).mean()))


def test_the_edge_loss_compares_sobel_magnitudes():
    x, y = make_random_images(2, 2, 3, 7, 9)
    kernel = torch.tensor([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]]).double() / 8
    kernels = torch.stack([kernel, kernel.T])[:, None]
    a, b = (F.conv2d(images.reshape(6, 1, 7, 9), kernels).norm(dim=1) for images in (x, y))
    torch.testing.assert_close(EdgeLoss(2.0)(x, y), 2 * (a - b).abs().mean(), rtol=1e-3, atol=0)
    assert EdgeLoss()(x, -x) == 0
    constant = torch.zeros_like(x, requires_grad=True)
    assert torch.autograd.grad(EdgeLoss()(constant, y), constant)[0].isfinite().all()


@pytest.mark.parametrize("normalize", [True, False])
def test_the_perceptual_loss_equals_its_formula(normalize):
    loss = PerceptualLoss(SMALL_BACKBONE, 3.0, layer_weights=[1, 5], normalize=normalize).double()
    x, y = make_random_images(2, 2, 1, 16, 24)
    distances = [
        (2 - 2 * F.cosine_similarity(a, b)).mean() if normalize else (a - b).abs().mean()
        for a, b in zip(*(loss.backbone(images.repeat(1, 3, 1, 1)) for images in (x, y)), strict=True)
    ]
    torch.testing.assert_close(loss(x, y), 3 * (distances[0] + 5 * distances[1]) / 2)


def test_the_mode_seeking_loss_is_the_inverse_of_the_sensitivity_to_noise():
    generator = SimpleNamespace(
        draw_noise=lambda source: torch.randn(2, 3, 1, 1),
        sampler=lambda source: lambda noise: SimpleNamespace(image=source + 0.25 * noise),
    )
    assert ModeSeekingLoss(weight=3.0)(torch.rand(2, 3, 4, 5), generator=generator).item() == pytest.approx(12, 1e-3)


@pytest.mark.parametrize(("reduction", "scale"), [("sum", 1), ("mean", 1 / 60)])
def test_the_gradient_penalties_equal_their_formulas(reduction, scale):
    real, fake = make_random_images(2, 2, 3, 4, 5)

    def discriminator(images):
        """Its two maps sum to the squared norm of the image, whose gradient is twice the image."""
        return [images.square() / 4, images.square() * 3 / 4]

    expected = 3 / 2 * (2 * scale * real).square().sum() / 2
    torch.testing.assert_close(R1Penalty(3.0, reduction)(real, discriminator=discriminator), expected)
    torch.manual_seed(1)
    fractions = torch.rand(2, 1, 1, 1, dtype=torch.float64)
    norms = (2 * scale * (fractions * real + (1 - fractions) * fake)).flatten(1).norm(dim=1)
    torch.manual_seed(1)
    actual = GradientPenalty(3.0, reduction)(real, fake, discriminator=discriminator)
    torch.testing.assert_close(actual, 3 * (norms - 1).square().mean())
