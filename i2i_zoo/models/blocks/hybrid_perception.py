"""The hybrid perception block, from ITTR (Zheng et al., 2022, arXiv 2203.16015), figure 4."""

import torch
from torch import Tensor, nn

from i2i_zoo.errors import check_count
from i2i_zoo.models.blocks.conv import ConvNormAct, DepthwiseConv, PointwiseConv
from i2i_zoo.models.blocks.norm import INSTANCE_NORM, TokenNorm
from i2i_zoo.registry import MODELS, Cfg


class ConvFFN(nn.Module):
    """A feed-forward network: 1x1, depthwise and 1x1 convolutions, plus `residual` if one is passed. NCHW in and out.

    The convolutions have no bias, which their norms would cancel.

    Args:
        dim: The input and output channels.
        hidden: The channels in between.
        norm_cfg: The norm after each convolution.
        act_cfg: The activation after the first two.
    """

    def __init__(self, dim: int, hidden: int, norm_cfg: Cfg | None, act_cfg: Cfg) -> None:
        super().__init__()
        self.norm = TokenNorm(dim)
        self.expand = ConvNormAct(PointwiseConv(dim, hidden, bias=False), hidden, norm_cfg, act_cfg)
        self.mix = ConvNormAct(DepthwiseConv(hidden, bias=False), hidden, norm_cfg, act_cfg)
        self.reduce = ConvNormAct(PointwiseConv(hidden, dim, bias=False), dim, norm_cfg, None)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        hidden = self.expand(self.norm(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2))
        return self.reduce(self.mix(hidden, residual=hidden), residual)


@MODELS.register_module()
class HybridPerceptionBlock(nn.Module):
    """A local branch and an attention branch in parallel, fused, then a feed-forward network. NCHW in, NCHW out.

    Args:
        dim: The number of channels.
        attention, local: Any block that takes `dim`, or None for no such branch.
        ffn_ratio: The feed-forward network's hidden channels, as a multiple of `dim`.
        ffn_skip: Add the feed-forward network's input to its output. The paper's figure has no such connection.
        norm_cfg, act_cfg: The feed-forward network's norm and activation.
    """

    def __init__(
        self,
        dim: int,
        attention: Cfg | None = dict(type="DPSA"),
        local: Cfg | None = dict(type="DepthwiseConv"),
        ffn_ratio: float = 4,
        ffn_skip: bool = True,
        norm_cfg: Cfg | None = INSTANCE_NORM,
        act_cfg: Cfg = dict(type="GELU"),
    ) -> None:
        super().__init__()
        hidden = round(dim * ffn_ratio)
        check_count("HybridPerceptionBlock's dim times ffn_ratio", hidden)
        branches = {name: cfg for name, cfg in dict(local=local, attention=attention).items() if cfg is not None}
        self.branches = nn.ModuleDict(
            {name: MODELS.build(cfg, default_args=dict(dim=dim)) for name, cfg in branches.items()}
        )
        self.fuse = PointwiseConv(len(branches) * dim, dim) if branches else None
        self.ffn = ConvFFN(dim, hidden, norm_cfg, act_cfg)
        self.ffn_skip = ffn_skip

    def forward(self, x: Tensor) -> Tensor:
        if self.fuse is not None:
            x = x + self.fuse(torch.cat([branch(x) for branch in self.branches.values()], dim=1))
        return self.ffn(x, residual=x if self.ffn_skip else None)
