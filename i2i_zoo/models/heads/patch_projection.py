"""The projection head of CUT (Park et al., 2020, arXiv 2007.15651)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from i2i_zoo.errors import check_count
from i2i_zoo.models.init import initialize_weights
from i2i_zoo.ops.precision import disable_autocast, upcast_to_float32
from i2i_zoo.registry import MODELS


@MODELS.register_module()
class PatchProjectionHead(nn.Module):
    """Samples positions in each feature map and projects them to unit vectors, with a two-layer MLP for each map.

    Args:
        in_channels: The channel count of each feature map. The method supplies it.
        dim: The width of the MLPs and of the embeddings.
        num_patches: The number of positions to sample in each feature map, or all of a smaller one.
        init: The initialization scheme: "xavier", "normal", "kaiming", or None for PyTorch's.
        init_gain: The gain of "xavier", or the standard deviation of "normal".

    Attributes:
        needs_key_gradient: Whether the result of `sample` is differentiable, so that its input must keep its graph.
    """

    needs_key_gradient = False

    def __init__(
        self,
        in_channels: Sequence[int],
        dim: int = 256,
        num_patches: int = 256,
        init: str | None = "xavier",
        init_gain: float = 0.02,
    ) -> None:
        super().__init__()
        check_count("The head's dim", dim)
        check_count("The head's num_patches", num_patches, minimum=2)
        self.num_patches = num_patches
        self.mlps = nn.ModuleList(
            nn.Sequential(nn.Linear(channels, dim), nn.ReLU(), nn.Linear(dim, dim)) for channels in in_channels
        )
        initialize_weights(self, init, init_gain)

    def sample(self, feature_maps: Sequence[Tensor], group_count: int = 1) -> list[Tensor]:
        """Return distinct flat indices (N, patches) for each of `feature_maps` (N, C, H, W).

        The batch is split into `group_count` equal groups, and the images of a group share their indices.
        """
        positions = []
        for x in feature_maps:
            permutations = [torch.randperm(x.shape[2] * x.shape[3], device=x.device) for _ in range(group_count)]
            positions.append(
                torch.stack(permutations)[:, : self.num_patches].repeat_interleave(len(x) // group_count, dim=0)
            )
        return positions

    def gather_patches(self, tokens: Tensor, selection: Tensor) -> Tensor:
        """Return the (N, patches, C) patches of `tokens` (N, H * W, C) for `selection`, one result of `sample`."""
        return tokens.gather(1, selection[..., None].expand(-1, -1, tokens.shape[2]))

    def forward(self, feature_maps: Sequence[Tensor], positions: Sequence[Tensor]) -> list[Tensor]:
        """Return unit vectors (N, patches, dim) for each of `feature_maps` (N, C, H, W), at its `positions`."""
        vectors = []
        for x, selection, mlp in zip(feature_maps, positions, self.mlps, strict=True):
            with disable_autocast(x):
                z = mlp(upcast_to_float32(self.gather_patches(x.flatten(2).transpose(1, 2), selection)))
                vectors.append(z / (z.norm(dim=-1, keepdim=True) + 1e-7))
        return vectors
