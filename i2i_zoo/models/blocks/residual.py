"""The residual block of CycleGAN's and CUT's generator."""

from torch import Tensor, nn

from i2i_zoo.models.blocks.conv import ConvNormAct, build_same_conv
from i2i_zoo.models.blocks.norm import INSTANCE_NORM
from i2i_zoo.registry import MODELS, Cfg


@MODELS.register_module()
class ResidualBlock(nn.Module):
    """Two 3x3 convolutions and a skip connection. NCHW in, NCHW out.

    Args:
        dim: The number of channels.
        padding_mode: "reflect", "replicate", "circular" or "zeros".
        norm_cfg: The norm after each convolution; None for no norm.
        act_cfg: The activation between the convolutions.
    """

    def __init__(
        self,
        dim: int,
        padding_mode: str = "reflect",
        norm_cfg: Cfg | None = INSTANCE_NORM,
        act_cfg: Cfg = dict(type="ReLU"),
    ) -> None:
        super().__init__()
        self.first = ConvNormAct(build_same_conv(dim, dim, 3, padding_mode), dim, norm_cfg, act_cfg)
        self.second = ConvNormAct(build_same_conv(dim, dim, 3, padding_mode), dim, norm_cfg, None)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x), residual=x)
