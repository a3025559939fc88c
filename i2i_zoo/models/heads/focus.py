"""The focus map of Council-GAN (Nizan and Tal, 2020, arXiv 1911.10538)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from i2i_zoo.errors import check_count
from i2i_zoo.ops.precision import upcast_to_float32
from i2i_zoo.registry import MODELS, Cfg

FOCUS_HEAD: Cfg = dict(type="FocusHead")


@MODELS.register_module()
class FocusHead(nn.Module):
    """Splits a generator's output into layers and masks, and alpha-composites each layer in turn over the input.

    Args:
        channels: The channel count of the output image. The generator supplies it.
        num_masks: The released code has three; the paper describes one.
        sharpness: A mask is (tanh(sharpness * t) + 1) / 2 of its channel t, which is in [-1, 1].
    """

    def __init__(self, channels: int = 3, num_masks: int = 3, sharpness: float = 10.0) -> None:
        super().__init__()
        check_count("FocusHead's num_masks", num_masks)
        self.num_masks, self.sharpness = num_masks, sharpness
        self.in_channels = num_masks * (channels + 1)

    def forward(self, raw: Tensor, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return the composited image (N, C, H, W) and the masks (N, num_masks, H, W).

        Args:
            raw: (N, num_masks * (C + 1), H, W): all the layers, followed by one channel for each mask.
            image: The generator's input, (N, C, H, W).
        """
        *layers, opacity = upcast_to_float32(raw).split([image.shape[1]] * self.num_masks + [self.num_masks], dim=1)
        masks = torch.sigmoid(2 * self.sharpness * opacity)
        for layer, mask in zip(layers, masks.split(1, dim=1), strict=True):
            image = torch.lerp(image, layer, mask)
        return image, masks

    def encode_identity(self, image: Tensor) -> Tensor:
        """Return the `raw` for which `forward` reproduces `image` (N, C, H, W), with every mask at 0.5."""
        return F.pad(image.repeat(1, self.num_masks, 1, 1), (0, 0, 0, 0, 0, self.num_masks))


def compute_mask_coverage(masks: Tensor) -> Tensor:
    """Return the fraction (N, 1, H, W) of each output pixel that `masks` (N, M, H, W) take from the layers."""
    return 1 - (1 - masks).prod(1, keepdim=True)
