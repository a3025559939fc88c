"""MoNCE (Zhan et al., 2022): PatchNCE with negatives weighted by optimal transport."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from i2i_zoo.errors import UserError, check_choice, check_count, check_positive
from i2i_zoo.models.losses.patch_nce import PatchNCELoss
from i2i_zoo.registry import MODELS

# The scaling vectors can reach exp(2 / epsilon), and the backward pass squares them in float32.
_MIN_EPSILON = 0.05
_DIAGONAL_SCORE = -10.0
_MIN_NEGATIVE_WEIGHT = 1e-8


@MODELS.register_module()
class MoNCELoss(PatchNCELoss):
    """PatchNCE whose negatives are weighted by an optimal transport plan between an image's queries and keys.

    The plan is doubly stochastic, so no key dominates the negatives of all queries. Gradients pass through it.

    Args:
        epsilon: The plan's entropic regularization, at least 0.05. A large value approaches PatchNCE.
        mode: "hard" gives more weight to negatives that are similar to the query, and "easy" to dissimilar ones.
        negative_weight: The mean weight of a query's negatives.
        num_iterations: The number of Sinkhorn iterations.
    """

    def __init__(
        self,
        epsilon: float = 1.0,
        mode: str = "hard",
        negative_weight: float = 1.0,
        num_iterations: int = 50,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not epsilon >= _MIN_EPSILON:
            raise UserError(f"MoNCELoss's epsilon must be at least {_MIN_EPSILON} to stay finite, not {epsilon}.")
        check_choice("MoNCELoss mode", mode, ("hard", "easy"))
        check_positive("MoNCELoss's negative_weight", negative_weight)
        check_count("MoNCELoss's num_iterations", num_iterations, maximum=10_000)
        self.epsilon, self.mode = epsilon, mode
        self.negative_weight, self.num_iterations = negative_weight, num_iterations

    def compute_logits(self, similarity: Tensor) -> Tensor:
        patch_count = similarity.shape[1]
        is_positive = torch.eye(patch_count, dtype=torch.bool, device=similarity.device)
        scores = (similarity if self.mode == "hard" else 1 - similarity).masked_fill(is_positive, _DIAGONAL_SCORE)
        # The first iteration normalizes the rows, so a softmax gives the same plan as an exponential, without overflow.
        plan = _SinkhornFunction.apply((scores / self.epsilon).softmax(2), self.num_iterations)
        weights = plan * ((patch_count - 1) * self.negative_weight) + _MIN_NEGATIVE_WEIGHT
        return super().compute_logits(similarity) + weights.log().masked_fill(is_positive, 0)


class _SinkhornFunction(torch.autograd.Function):
    """Alternately scales the rows and the columns of positive (N, P, P) matrices to sum to 1.

    Autograd would allocate and add two (N, P, P) outer products for each iteration. Here they are one matrix product.
    """

    @staticmethod
    def forward(ctx: Any, kernel: Tensor, iteration_count: int) -> Tensor:
        # Each scaling vector is (N, 1, P).
        row_scales, column_scales = [], [torch.ones_like(kernel[:, :1])]
        transposed = kernel.mT.contiguous()
        for _ in range(iteration_count):
            row_scales.append(torch.bmm(column_scales[-1], transposed).reciprocal_())
            column_scales.append(torch.bmm(row_scales[-1], kernel).reciprocal_())
        ctx.save_for_backward(kernel, torch.cat(row_scales, 1), torch.cat(column_scales, 1))
        return row_scales[-1].mT * kernel * column_scales[-1]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        kernel, row_scales, column_scales = ctx.saved_tensors
        last_row_scale, last_column_scale = row_scales[:, -1:], column_scales[:, -1:]
        transposed, weighted = kernel.mT.contiguous(), grad * kernel
        direct_row_grad, column_grad = last_column_scale @ weighted.mT, last_row_scale @ weighted
        # The derivatives of the reciprocals, and the gradients of the sums that they invert, last iteration first.
        row_slopes, column_slopes = (-scales.flip(1).square() for scales in (row_scales, column_scales[:, 1:]))
        row_sum_grads: list[Tensor] = []
        column_sum_grads: list[Tensor] = []
        for row_slope, column_slope in zip(row_slopes.split(1, 1), column_slopes.split(1, 1), strict=True):
            column_sum_grads.append(column_grad * column_slope)
            row_grad = torch.bmm(column_sum_grads[-1], transposed)
            row_sum_grads.append((row_grad if row_sum_grads else row_grad + direct_row_grad) * row_slope)
            column_grad = torch.bmm(row_sum_grads[-1], kernel)
        left = torch.cat([row_scales, *reversed(row_sum_grads)], 1)
        right = torch.cat([*reversed(column_sum_grads), column_scales[:, :-1]], 1)
        return torch.baddbmm(last_row_scale.mT * grad * last_column_scale, left.mT, right), None
