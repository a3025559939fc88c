"""Distances between two sets of feature vectors, in float64. Rows are images.

Rows are processed in blocks, so that the memory beyond the features does not grow with their number.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

_BLOCK_ROWS = 1024


class Gaussian(NamedTuple):
    """A normal distribution in float64.

    Attributes:
        mean: (D,).
        root: A matrix R of at most D rows, such that R'R is the covariance.
    """

    mean: Tensor
    root: Tensor


def fit_gaussian(features: Tensor) -> Gaussian:
    """Return the Gaussian with the mean and the unbiased covariance of `features` (N, D)."""
    mean = torch.stack([block.sum(0) for block in _iterate_blocks(features)]).sum(0) / len(features)
    blocks = ((block - mean) / (len(features) - 1) ** 0.5 for block in _iterate_blocks(features))
    if len(features) <= len(mean):
        return Gaussian(mean, torch.cat(list(blocks)))
    covariance = mean.new_zeros(len(mean), len(mean))
    for block in blocks:
        covariance.addmm_(block.T, block)
    return Gaussian(mean, compute_covariance_root(covariance))


def compute_covariance_root(covariance: Tensor) -> Tensor:
    """Return a matrix R such that R'R is the positive semidefinite float64 `covariance` (D, D)."""
    root, is_singular = torch.linalg.cholesky_ex(covariance, upper=True)
    if not is_singular:
        return root
    values, vectors = torch.linalg.eigh(covariance)
    # The square roots of the rounding errors in the null space would add up to a visible error.
    is_nonzero = values > values[-1] * len(values) * torch.finfo(values.dtype).eps
    return (vectors[:, is_nonzero] * values[is_nonzero].sqrt()).T


def compute_frechet_distance(a: Tensor | Gaussian, b: Tensor | Gaussian) -> float:
    """Return the Fréchet distance between two Gaussians. One is fitted to an argument that is (N, D) features."""
    (mean_a, root_a), (mean_b, root_b) = (each if isinstance(each, Gaussian) else fit_gaussian(each) for each in (a, b))
    # With covariances A'A and B'B, the trace of their product's square root is the sum of the singular values of AB'.
    trace = root_a.square().sum() + root_b.square().sum() - 2 * torch.linalg.svdvals(root_a @ root_b.T).sum()
    return max(float((mean_a - mean_b).square().sum() + trace), 0.0)


def compute_kernel_distance(a: Tensor, b: Tensor) -> float:
    """Return the unbiased MMD^2 between `a` (N, D) and `b` (M, D) under the kernel (u.v / D + 1)^3, over all pairs."""
    cross_sum = sum(float(_compute_kernel(x, y).sum()) for x in _iterate_blocks(a) for y in _iterate_blocks(b))
    return _compute_mean_kernel(a) + _compute_mean_kernel(b) - 2 * cross_sum / (len(a) * len(b))


def _compute_mean_kernel(features: Tensor) -> float:
    """Return the kernel's mean over the pairs of distinct rows of `features`."""
    total = 0.0
    for index, block in enumerate(_iterate_blocks(features), 1):
        total += float(_compute_kernel(block, block).triu(1).sum())
        later_blocks = _iterate_blocks(features[index * _BLOCK_ROWS :])
        total += sum(float(_compute_kernel(block, other).sum()) for other in later_blocks)
    return 2 * total / (len(features) * (len(features) - 1))


def _compute_kernel(a: Tensor, b: Tensor) -> Tensor:
    return (a @ b.T / a.shape[1] + 1) ** 3


def compute_precision_recall(outputs: Tensor, real: Tensor, neighbor_count: int) -> tuple[float, float]:
    """Return the precision and the recall of Kynkäänniemi et al. (2019, arXiv 1904.06991).

    Each row has a ball that reaches its `neighbor_count`-th nearest neighbor in its own set. The precision is the
    fraction of `outputs` (N, D) in some ball of `real` (M, D), and the recall is the converse.
    """
    output_radii, real_radii = (_compute_radii(each, neighbor_count).split(_BLOCK_ROWS) for each in (outputs, real))
    is_precise, is_recalled = (torch.zeros(len(each), dtype=torch.bool) for each in (outputs, real))
    for row, x in enumerate(_iterate_blocks(outputs)):
        for column, y in enumerate(_iterate_blocks(real)):
            distances = torch.cdist(x, y)
            is_precise.split(_BLOCK_ROWS)[row].logical_or_((distances <= real_radii[column]).any(1))
            is_recalled.split(_BLOCK_ROWS)[column].logical_or_((output_radii[row] >= distances.T).any(1))
    return float(is_precise.double().mean()), float(is_recalled.double().mean())


def _compute_radii(features: Tensor, neighbor_count: int) -> Tensor:
    """Return the distance (N,) from each row of `features` to its `neighbor_count`-th nearest other row."""
    radii = []
    for block in _iterate_blocks(features):
        # A row is its own nearest neighbor.
        nearest = block.new_full((len(block), neighbor_count + 1), torch.inf)
        for other in _iterate_blocks(features):
            nearest = (
                torch.cat([nearest, torch.cdist(block, other)], dim=1).topk(nearest.shape[1], largest=False).values
            )
        radii.append(nearest[:, -1])
    return torch.cat(radii)


def _iterate_blocks(features: Tensor) -> Iterator[Tensor]:
    return (features[start : start + _BLOCK_ROWS].double() for start in range(0, len(features), _BLOCK_ROWS))
