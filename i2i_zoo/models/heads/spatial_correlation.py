"""The self-similarity maps of FSeSim and LSeSim (Zheng et al., 2021, arXiv 2104.00854)."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from i2i_zoo.errors import check_count
from i2i_zoo.models.init import initialize_weights
from i2i_zoo.ops.precision import disable_autocast, upcast_to_float32
from i2i_zoo.registry import MODELS


@MODELS.register_module()
class SpatialCorrelationHead(nn.Module):
    """Samples query positions in each feature map, and computes their similarity to the surrounding positions.

    Args:
        in_channels: The channel count of each feature map. The method supplies it.
        learned: First apply two 1x1 convolutions, as LSeSim does. False, with window=64, is FSeSim.
        window: The side of the square around a query, which is shifted to lie inside the feature map. Unless both
            sides of the feature map are larger, all of it is used.
        num_patches: The number of queries in each feature map.
        normalize: Compare unit vectors, instead of using tanh(q.k / 10) on vectors divided by sqrt(channels).
        init: The initialization scheme: "xavier", "normal", "kaiming", or None for PyTorch's.
        init_gain: The gain of "xavier", or the standard deviation of "normal".
    """

    def __init__(
        self,
        in_channels: Sequence[int],
        learned: bool = True,
        window: int = 32,
        num_patches: int = 256,
        normalize: bool = False,
        init: str | None = "normal",
        init_gain: float = 0.02,
    ) -> None:
        super().__init__()
        check_count("The head's window", window, minimum=2)
        check_count("The head's num_patches", num_patches)
        self.window, self.num_patches, self.normalize = window, num_patches, normalize
        self.filters = nn.ModuleList()
        for channels in in_channels:
            dim = max(channels // 4, 32)
            layers = [nn.Linear(channels, dim), nn.ReLU(), nn.Linear(dim, dim, bias=False)] if learned else []
            self.filters.append(nn.Sequential(*layers))
        initialize_weights(self, init, init_gain)

    def sample(self, feature_maps: Sequence[Tensor]) -> list[Tensor]:
        """Return distinct flat indices (queries,) for each of `feature_maps` (N, C, H, W), shared by all images."""
        return [torch.randperm(x.shape[2] * x.shape[3], device=x.device)[: self.num_patches] for x in feature_maps]

    def forward(self, feature_maps: Sequence[Tensor], positions: Sequence[Tensor]) -> list[Tensor]:
        """Return similarities (N, queries, keys) for each of `feature_maps` (N, C, H, W), at its `positions`."""
        similarities = []
        for x, indices, layers in zip(feature_maps, positions, self.filters, strict=True):
            with disable_autocast(x):
                tokens = layers(upcast_to_float32(x).flatten(2).mT)
                tokens = tokens - tokens.mean(1, keepdim=True)
                tokens = F.normalize(tokens, dim=2) if self.normalize else tokens / tokens.shape[2] ** 0.5
                # One product with the full feature map costs less than copying a window of vectors for each query.
                products = self._crop_windows(tokens.index_select(1, indices) @ tokens.mT, indices, *x.shape[2:])
            similarities.append(products if self.normalize else torch.tanh(products / 10))
        return similarities

    def _crop_windows(self, products: Tensor, indices: Tensor, height: int, width: int) -> Tensor:
        if self.window >= min(height, width):
            return products
        offsets = torch.arange(self.window, device=indices.device)
        rows, columns = (
            (center - self.window // 2).clamp(0, side - self.window)[:, None] + offsets
            for center, side in ((indices // width, height), (indices % width, width))
        )
        key_indices = (rows[:, :, None] * width + columns[:, None, :]).flatten(1)
        return products.gather(2, key_indices.expand(len(products), -1, -1))
