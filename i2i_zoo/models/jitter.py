"""torchvision's color jitter, with every random draw on the images' device, so that a CUDA graph can capture it."""

import torch
from torch import Tensor

from i2i_zoo.structures.pixels import convert_channels


def jitter_colors(images: Tensor, strength: float, hue: float) -> Tensor:
    """Return `images` (N, C, H, W) in [0, 1] with random color adjustments, in a random order for each image.

    Args:
        images: The hue is shifted only if they have three channels.
        strength: The brightness, contrast and saturation factors are uniform within 1 ± `strength`.
        hue: The hue shift is uniform within ± `hue`, as a fraction of the color circle.
    """
    draws = images.new_empty(len(images), 4).uniform_(-1, 1)
    order = torch.rand_like(draws).argsort(1)
    return adjust_colors(images, 1 + strength * draws[:, :3], hue * draws[:, 3], order)


def adjust_colors(images: Tensor, factors: Tensor, hue_shifts: Tensor, order: Tensor) -> Tensor:
    """Return `images` (N, C, H, W) in [0, 1] with their colors adjusted.

    Args:
        factors: (N, 3), for the operations brightness (0), contrast (1) and saturation (2).
        hue_shifts: (N,), for the operation hue (3).
        order: (N, 4), each image's permutation of the operations.
    """
    for operation in order.T[..., None, None, None]:
        scaled = _scale_colors(images, operation, factors[..., None, None].gather(1, operation.clamp(max=2)))
        shifted = _shift_hue(images, hue_shifts[:, None, None, None]) if images.shape[1] == 3 else images
        images = shifted.where(operation == 3, scaled)
    return images


def _scale_colors(images: Tensor, operation: Tensor, factor: Tensor) -> Tensor:
    """Scale the distance from black (0), from the image's mean gray (1), or from each pixel's gray (2)."""
    gray = convert_channels(images, 1)
    origin = gray.where(operation == 2, gray.mean((2, 3), keepdim=True) * (operation == 1))
    return torch.lerp(origin, images, factor).clamp(0, 1)


def _shift_hue(images: Tensor, hue_shifts: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    value = images.amax(1, keepdim=True)
    chroma = value - images.amin(1, keepdim=True)
    if_not_red = torch.where(green == value, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = torch.where(red == value, green - blue, if_not_red) / chroma.where(chroma > 0, 1)
    phase = (sixths + 6 * hue_shifts + torch.arange(5, 0, -2, device=images.device)[:, None, None]) % 6
    return value - chroma * torch.minimum(phase, 4 - phase).clamp(0, 1)
