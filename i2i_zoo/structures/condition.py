"""What a generator is conditioned on, besides its input image and noise."""

from typing import NamedTuple

import torch
from torch import Tensor

from i2i_zoo.errors import UserError


class Condition(NamedTuple):
    """A style code and a target domain for each image of a batch. A generator takes those that it declares.

    Attributes:
        style: (B, style_dim) style codes, such as a style encoder's output. None samples them from the noise.
        domain: (B,) integer indices of the target domains, or (B, num_domains) weights, such as multi-hot attributes.
    """

    style: Tensor | None = None
    domain: Tensor | None = None


def encode_domain(domain: Tensor, num_domains: int, dtype: torch.dtype) -> Tensor:
    """Return `Condition.domain` as (B, num_domains) vectors of `dtype`. Indices become one-hot vectors."""
    if domain.ndim != 1 or domain.is_floating_point():
        return domain.to(dtype)
    try:
        # `F.one_hot` reads the largest index on the host, which a CUDA graph cannot replay.
        return torch.eye(num_domains, dtype=dtype, device=domain.device).index_select(0, domain.long())
    except IndexError:
        raise UserError(f"Each domain index must be from 0 to {num_domains - 1}, not {domain.tolist()}.") from None


def append_constant_channels(x: Tensor, values: Tensor) -> Tensor:
    """Return `x` (B, C, H, W) followed by a constant channel for each entry of `values` (B, K), such as a domain."""
    channels = values[:, None, None].expand(-1, *x.shape[2:], -1)
    # Joined along the last axis, so that the result is channels-last.
    return torch.cat([x.permute(0, 2, 3, 1), channels], dim=3).permute(0, 3, 1, 2)
