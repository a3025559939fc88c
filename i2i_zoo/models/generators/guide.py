"""Conditioning a generator's body on what a pretrained network sees in the input."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from i2i_zoo.errors import check_count
from i2i_zoo.models.blocks.conv import PointwiseConv
from i2i_zoo.models.generators.timm_encoder import TimmEncoder
from i2i_zoo.registry import MODELS
from i2i_zoo.structures.pixels import convert_channels


@MODELS.register_module()
class BackboneGuide(nn.Module):
    """Adds a projection of a frozen timm network's features of the input image to a generator's feature map.

    Args:
        dim: The channels of the generator's feature map.
        encoder: The network's name in timm. Its weights are downloaded once, and then stored in checkpoints.
        encoder_layers: The indices of timm's feature levels. The network stops at the last of them.
        cell_size: The side in input pixels of one cell of the coarsest level, which for a ViT is a token.
        encoder_pretrained: False leaves the weights random.
        encoder_weights: A local file to load instead of the download.
    """

    def __init__(
        self,
        dim: int,
        encoder: str = "vit_small_patch14_dinov2.lvd142m",
        encoder_layers: Sequence[int] = (7, 11),
        cell_size: int = 8,
        encoder_pretrained: bool = True,
        encoder_weights: str | None = None,
    ) -> None:
        super().__init__()
        check_count("The guide's cell_size", cell_size)
        self.cell_size = cell_size
        self.encoder = TimmEncoder(encoder, 3, encoder_layers, encoder_pretrained, encoder_weights, is_frozen=True)
        self.projections = nn.ModuleList(PointwiseConv(channels, dim) for channels in self.encoder.channels)

    def forward(self, x: Tensor, image: Tensor) -> Tensor:
        """Return `x`, (B, dim, h, w), plus the features of `image`, (B, C, H, W) in [-1, 1], which gets no gradient."""
        reduction, min_side = max(self.encoder.reductions), self.encoder.min_input_size
        sides = [torch.sym_max(side // self.cell_size * reduction, min_side) for side in image.shape[2:]]
        features = self.encoder(F.interpolate(convert_channels(image.detach(), 3), sides, mode="bilinear"))
        for projection, feature_map in zip(self.projections, features, strict=True):
            x = x + F.interpolate(projection(feature_map), x.shape[2:], mode="bilinear")
        return x
