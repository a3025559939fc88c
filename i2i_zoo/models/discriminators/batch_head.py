"""A head that scores the diversity of a batch, after the minibatch standard deviation of Karras et al. (2018)."""

from torch import Tensor, nn

from i2i_zoo.errors import UserError
from i2i_zoo.models.blocks.conv import ConvNormAct, PointwiseConv
from i2i_zoo.ops.precision import disable_autocast, upcast_to_float32
from i2i_zoo.registry import Cfg


class BatchHead(nn.Module):
    """Maps features, (B, channels, h, w), to logits, (B, 1, 1, 1), from each image's distance to the batch's mean.

    Args:
        channels: The channels of the features.
        width: The number of learned descriptors of an image, each a mean over its positions.
        act_cfg: The activation before that mean.
    """

    def __init__(self, channels: int, width: int, act_cfg: Cfg) -> None:
        super().__init__()
        self.projection = ConvNormAct(PointwiseConv(channels, width), width, None, act_cfg)
        self.logits = PointwiseConv(width, 1)

    def forward(self, x: Tensor) -> Tensor:
        if len(x) < 2 and self.training:
            raise UserError("batch_heads compares the images of a batch, so it needs a batch size of at least 2.")
        descriptors = upcast_to_float32(self.projection(x)).mean((2, 3), keepdim=True)
        with disable_autocast(x):
            return self.logits((descriptors - descriptors.mean(0)).abs())
