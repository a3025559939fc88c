"""The structure distance of Splice (Tumanyan et al., 2022, arXiv 2201.00424)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from i2i_zoo.errors import UserError, check_count
from i2i_zoo.evaluation.base import MeanMetric
from i2i_zoo.registry import METRICS
from i2i_zoo.structures.pixels import convert_channels
from i2i_zoo.utils.devices import get_default_device
from i2i_zoo.utils.pretrained import load_timm_model, resolve_timm_name

RETENTION_SCORE = "structure_retained"
_DOWNLOAD_ADVICE = "StructureDistance's parameter `weights` takes a local copy of the file."
# Enlarging an image further adds tokens but no detail. The aspect ratio is limited to bound the token count.
_MAX_ZOOM, _MAX_ASPECT_RATIO = 2, 2


@METRICS.register_module()
class StructureDistance(MeanMetric):
    """`structure` and `structure_retained`: how well outputs keep the layout and the shapes of their inputs.

    An image's structure is the matrix of cosine similarities between the keys of a ViT's last block. `structure` is
    the mean squared difference between the matrices of the output and the input. `structure_retained` is their
    concordance correlation: 1 minus that difference divided by its expectation if the entries were shuffled.

    Args:
        backbone: The name of a timm VisionTransformer. Splice and CycleGAN-Turbo use "vit_base_patch8_224.dino".
        size: The shorter side at which the network sees an image, which is at most twice the input's own.
        weights: A file of the network's weights. None downloads them from the Hugging Face hub.
    """

    names = ("structure", RETENTION_SCORE)

    def __init__(
        self, backbone: str = "vit_small_patch14_dinov2.lvd142m", size: int = 224, weights: str | None = None
    ) -> None:
        super().__init__()
        check_count("StructureDistance's size", size, maximum=1024)
        self.size, self.device = size, get_default_device()
        network = _load_vision_transformer(resolve_timm_name(backbone), weights)
        cfg, self.patch_size = network.pretrained_cfg, network.patch_embed.patch_size[0]
        self.mean, self.std = (torch.tensor(cfg[key], device=self.device)[:, None, None] for key in ("mean", "std"))
        last_block = network.blocks[-1]
        # The network then ends with the last block's queries, keys and values.
        network.blocks[-1], network.norm = nn.Sequential(last_block.norm1, last_block.attn.qkv), nn.Identity()
        self.network = network.eval().requires_grad_(False).to(self.device)

    def is_greater_better(self, name: str) -> bool:
        return name == RETENTION_SCORE

    def measure(self, output: Tensor, batch: dict[str, Any]) -> Tensor:
        size = self._select_size(*batch["source"].shape[2:])
        x, y = (self._compute_self_similarity(images, size).flatten(1) for images in (output, batch["source"]))
        distance = (x - y).square().mean(1)
        shuffled_distance = x.var(1, correction=0) + y.var(1, correction=0) + (x.mean(1) - y.mean(1)).square()
        return torch.stack([distance, 1 - distance / shuffled_distance.clamp(min=1e-12)], dim=1)

    def _select_size(self, height: int, width: int) -> list[int]:
        short_side = min(self.size, _MAX_ZOOM * min(height, width))
        sides = [short_side * min(side / min(height, width), _MAX_ASPECT_RATIO) for side in (height, width)]
        return [max(round(side / self.patch_size), 1) * self.patch_size for side in sides]

    def _compute_self_similarity(self, images: Tensor, size: list[int]) -> Tensor:
        """Return the (N, T, T) similarities between the T tokens of uint8 (N, C, H, W) `images`, resized to `size`."""
        rgb = F.interpolate(convert_channels(images.to(self.device) / 255, 3), size, mode="bilinear", antialias=True)
        keys = F.normalize(self.network.forward_features((rgb - self.mean) / self.std).chunk(3, dim=2)[1], dim=2)
        return keys @ keys.mT


def _load_vision_transformer(name: str, weights: str | None) -> Any:
    import timm

    with torch.device("meta"):
        if not isinstance(timm.create_model(name), timm.models.VisionTransformer):
            raise UserError(f"StructureDistance's backbone must be a timm VisionTransformer, which {name} is not.")
    return load_timm_model(name, weights, _DOWNLOAD_ADVICE, num_classes=0, dynamic_img_size=True)
