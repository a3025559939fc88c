"""The Fréchet and kernel distances, precision and recall, against their definitions."""

import itertools

import numpy as np
import pytest
import scipy.spatial
import torch

from i2i_zoo.evaluation import distances
from i2i_zoo.evaluation.distances import compute_frechet_distance, compute_kernel_distance, compute_precision_recall


@pytest.fixture(autouse=True, params=[3, 1024])
def set_block_rows(request, monkeypatch):
    monkeypatch.setattr(distances, "_BLOCK_ROWS", request.param)


@pytest.mark.parametrize(("n", "m", "width"), [(40, 31, 6), (5, 30, 9), (4, 7, 12)])
def test_frechet_equals_the_matrix_root(n, m, width):
    a, b = torch.randn(n, width).double(), torch.randn(m, width).double() @ torch.randn(width, width).double() + 1
    mean_a, cov_a, mean_b, cov_b = a.mean(0), a.T.cov(), b.mean(0), b.T.cov()
    root_trace = np.sqrt(np.linalg.eigvals((cov_a @ cov_b).numpy()).real.clip(0)).sum()
    expected = (mean_a - mean_b).square().sum() + cov_a.trace() + cov_b.trace() - 2 * root_trace
    assert compute_frechet_distance(a, b) == pytest.approx(expected.item(), rel=1e-6)
    assert compute_frechet_distance(a, a.flip(0)) == pytest.approx(0, abs=1e-9)


def test_kernel_distance_equals_the_unbiased_sums():
    a, b = torch.randn(5, 3).double(), torch.randn(7, 3).double() + 1

    def compute_mean_kernel(pairs):
        return np.mean([((u @ v / 3 + 1) ** 3).item() for u, v in pairs])

    within = compute_mean_kernel(itertools.permutations(a, 2)) + compute_mean_kernel(itertools.permutations(b, 2))
    assert compute_kernel_distance(a, b) == pytest.approx(within - 2 * compute_mean_kernel(itertools.product(a, b)))


def test_frechet_is_exact_with_constant_and_dependent_features():
    a, b = torch.randn(30, 4).double(), 2 * torch.randn(25, 4).double() + 1
    # An isometric embedding keeps the distance, and makes both covariances singular.
    embedding = torch.linalg.qr(torch.randn(9, 4).double()).Q.T
    embedded = (torch.nn.functional.pad(each @ embedding, (0, 1)) for each in (a, b))
    assert compute_frechet_distance(*embedded) == pytest.approx(compute_frechet_distance(a, b), rel=1e-10)


@pytest.mark.parametrize("neighbor_count", [1, 3, 5])
def test_precision_and_recall_count_the_rows_inside_the_other_sets_balls(neighbor_count):
    outputs, real = torch.randn(31, 3) * 0.8 + 0.7, torch.randn(22, 3)

    def compute_coverage(points, centers):
        radii = np.sort(scipy.spatial.distance.cdist(centers, centers))[:, neighbor_count]
        return (scipy.spatial.distance.cdist(points, centers) <= radii).any(1).mean()

    expected = compute_coverage(outputs, real), compute_coverage(real, outputs)
    assert 0 < min(expected) < max(expected)
    assert compute_precision_recall(outputs, real, neighbor_count) == pytest.approx(expected)
