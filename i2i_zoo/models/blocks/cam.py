"""Attention by class activation maps (Zhou et al., 2016), as in U-GAT-IT (Kim et al., 2020, arXiv 1907.10830)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from i2i_zoo.models.blocks.conv import PointwiseConv, build_activation
from i2i_zoo.ops.precision import upcast_to_float32
from i2i_zoo.registry import MODELS, Cfg


class CAMClassifier(nn.Module):
    """Two linear classifiers without biases, on the spatial mean and the spatial maximum. NCHW in, (N, 2) logits out.

    Args:
        dim: The number of channels.
        spectral_norm: Divide each classifier's weights by their L2 norm, which is a single row's spectral norm.
    """

    def __init__(self, dim: int, spectral_norm: bool = False) -> None:
        super().__init__()
        self.spectral_norm = spectral_norm
        # The default initialization of `nn.Linear`.
        self.weight = nn.Parameter(torch.empty(2, dim).uniform_(-(dim**-0.5), dim**-0.5))

    def forward(self, x: Tensor) -> Tensor:
        x = upcast_to_float32(x)
        pooled = torch.stack([x.mean((2, 3)), x.amax((2, 3))], dim=1)
        return (pooled * (F.normalize(self.weight, dim=1) if self.spectral_norm else self.weight)).sum(2)


@MODELS.register_module()
class CAMAttention(nn.Module):
    """Scales each channel by its weight in two auxiliary classifiers, and fuses both maps with a 1x1 convolution.

    NCHW in, NCHW out. Calling the attribute `classifier` on the same input gives the (N, 2) CAM logits.

    Args:
        dim: The number of channels.
        act_cfg: The activation after the convolution.
        spectral_norm: Normalize the classifiers' weights for the logits. As in the released code, the attention uses
            the weights as they are stored, and the convolution is not normalized.
    """

    def __init__(self, dim: int, act_cfg: Cfg = dict(type="ReLU"), spectral_norm: bool = False) -> None:
        super().__init__()
        self.classifier = CAMClassifier(dim, spectral_norm)
        self.fuse = PointwiseConv(2 * dim, dim)
        self.act = build_activation(act_cfg)

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.fuse(torch.cat([x * row[:, None, None] for row in self.classifier.weight], dim=1)))
