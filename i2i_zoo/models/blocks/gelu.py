"""The Gaussian error linear unit (Hendrycks and Gimpel, 2016)."""

from torch import Tensor, nn

from i2i_zoo.ops.activation import apply_gelu
from i2i_zoo.registry import MODELS


@MODELS.register_module()
class GELU(nn.Module):
    """The exact GELU, not its tanh approximation. Elementwise, on any shape."""

    def forward(self, x: Tensor) -> Tensor:
        return apply_gelu(x)
