"""Instance norm with a learned scale and shift."""

import torch
from torch import Tensor, nn

from i2i_zoo.models.blocks.norm import InstanceNorm
from i2i_zoo.registry import MODELS, Cfg

# pix2pix and DistanceGAN draw the initial scales from N(1, 0.02²).
AFFINE_INSTANCE_NORM: Cfg = dict(type="AffineInstanceNorm", init_std=0.02)


@MODELS.register_module()
class AffineInstanceNorm(InstanceNorm):
    """`InstanceNorm`, followed by a learned scale and shift for each channel. NCHW in, NCHW out.

    It equals a batch norm in training mode at batch size 1, and uses each image's own statistics in evaluation too.

    Args:
        num_features: The number of channels.
        eps: Added to the variance.
        init_std: The standard deviation of the initial scales around 1.
    """

    def __init__(self, num_features: int, eps: float = 1e-5, init_std: float = 0.0) -> None:
        super().__init__(num_features, eps)
        self.weight = nn.Parameter(1 + init_std * torch.randn(num_features))
        self.bias = nn.Parameter(torch.zeros(num_features))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.bias[:, None, None], super().forward(x), self.weight[:, None, None]).to(x.dtype)
