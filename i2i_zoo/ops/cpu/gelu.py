"""GELU for compiled CPU code, where torch's erf and exp would be most of the cost of a fused norm and activation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from i2i_zoo.ops.precision import cast_output, upcast_to_float32

# The normal CDF and GELU's derivative, each as 1/2 + x P(x^2) / Q(x^2): minimax fits up to _LIMIT, past
# which both are constant in float32. Coefficients run from the lowest power.
_LIMIT = 5.75
_CDF = (
    (0.398942197, 0.0352389963, 0.0047589529, 0.000182360561, 6.38823823e-06, 2.13137722e-08),
    (1.0, 0.254996395, 0.0294307661, 0.0019614804, 7.76819484e-05, 1.15816629e-06),
)
_DERIVATIVE = (
    (0.797885361, -0.0309952719, 0.0142301862, 1.92355991e-05, 3.59543439e-05, 1.9290778e-07),
    (1.0, 0.294494768, 0.0409803129, 0.00352302397, 0.000192036872, 8.95173443e-06),
)


class RationalGELU(torch.autograd.Function):
    """GELU and its derivative as rational functions, accurate to float32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return cast_output(x.clamp(min=-_LIMIT) * _evaluate_rational(x, *_CDF), x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return (grad * _evaluate_rational(ctx.saved_tensors[0], *_DERIVATIVE)).to(grad.dtype)


def _evaluate_rational(x: Tensor, numerator: Sequence[float], denominator: Sequence[float]) -> Tensor:
    x = upcast_to_float32(x).clamp(-_LIMIT, _LIMIT)
    square = x * x
    return 0.5 + x * _evaluate_polynomial(square, numerator) / _evaluate_polynomial(square, denominator)


def _evaluate_polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    total = x * coefficients[-1]
    for coefficient in reversed(coefficients[1:-1]):
        total = (total + coefficient) * x
    return total + coefficients[0]
