"""The focus loss, from Council-GAN (Nizan and Tal, 2020, arXiv 1911.10538), equation 5 and the released code."""

from torch import Tensor, nn

from i2i_zoo.ops.precision import upcast_to_float32
from i2i_zoo.registry import MODELS


@MODELS.register_module()
class FocusLoss(nn.Module):
    """Penalizes masks that are large, not binary, or not smooth.

    Args:
        size_weight: Scales the square of the masks' mean.
        binary_weight: Scales the mean of 1 / (|m - 0.5| + eps).
        tv_weight: Scales the sum of absolute differences between adjacent values, divided by the number of values.
        size_by_pixels: Multiply the size term by the pixel count of an image, as in the paper.
        eps: Bounds the binarization term by 1 / `eps`.
    """

    default_inputs = ("focus_mask",)

    def __init__(
        self,
        size_weight: float = 0.5,
        binary_weight: float = 0.5,
        tv_weight: float = 0.0,
        size_by_pixels: bool = False,
        eps: float = 0.01,
    ) -> None:
        super().__init__()
        self.size_weight, self.binary_weight, self.tv_weight = size_weight, binary_weight, tv_weight
        self.size_by_pixels, self.eps = size_by_pixels, eps

    def forward(self, masks: Tensor) -> Tensor:
        """Return the weighted scalar loss of `masks` (N, M, H, W) in [0, 1]."""
        masks = upcast_to_float32(masks)
        size = masks.mean().square() * (masks[0, 0].numel() if self.size_by_pixels else 1)
        binary = ((masks - 0.5).abs() + self.eps).reciprocal().mean()
        variation = (masks.diff(dim=2).abs().sum() + masks.diff(dim=3).abs().sum()) / masks.numel()
        return self.size_weight * size + self.binary_weight * binary + self.tv_weight * variation
