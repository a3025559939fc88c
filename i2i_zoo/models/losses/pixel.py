"""Losses that compare images directly: pixel distances, SSIM, edges and total variation."""

from abc import ABC, abstractmethod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from i2i_zoo.errors import UserError, check_positive
from i2i_zoo.ops.precision import disable_autocast, upcast_to_float32
from i2i_zoo.registry import MODELS
from i2i_zoo.structures.pixels import convert_channels


class ImageDistance(nn.Module, ABC):
    """The base class of losses between two batches of images. A subclass implements `compute_distance`.

    Args:
        weight: Scales the loss.
    """

    default_inputs = ("output", "source")

    def __init__(self, weight: float = 1.0) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, image: Tensor, original: Tensor) -> Tensor:
        """Return the weighted scalar distance between `image` and `original`, both (N, C, H, W) in [-1, 1].

        If their channel counts differ, they are compared at the smaller one.
        """
        if image.ndim == original.ndim == 4 and image.shape[1] != original.shape[1]:
            channels = min(image.shape[1], original.shape[1])
            image, original = (convert_channels(upcast_to_float32(x), channels) for x in (image, original))
        if image.shape != original.shape:
            shapes = f"{list(image.shape)} and {list(original.shape)}"
            raise UserError(f"{type(self).__name__} requires two tensors of the same shape, not {shapes}.")
        with disable_autocast(image):
            return self.weight * self.compute_distance(upcast_to_float32(image), upcast_to_float32(original))

    @abstractmethod
    def compute_distance(self, image: Tensor, original: Tensor) -> Tensor:
        """Return the unweighted scalar distance between two (N, C, H, W) tensors of at least float32 precision."""


@MODELS.register_module()
class L1Loss(ImageDistance):
    """The mean absolute difference between two images."""

    def compute_distance(self, image: Tensor, original: Tensor) -> Tensor:
        return F.l1_loss(image, original)


@MODELS.register_module()
class ReconstructionLoss(L1Loss):
    """`L1Loss` with the weight of the cycle-consistency loss in CycleGAN (Zhu et al., 2017, arXiv 1703.10593).

    Args:
        weight: Scales the loss.
    """

    def __init__(self, weight: float = 10.0) -> None:
        super().__init__(weight)


@MODELS.register_module()
class L2Loss(ImageDistance):
    """The mean squared difference between two images."""

    def compute_distance(self, image: Tensor, original: Tensor) -> Tensor:
        return F.mse_loss(image, original)


@MODELS.register_module()
class SSIMLoss(ImageDistance):
    """One minus the structural similarity (Wang et al., 2004) of two images, as torchmetrics computes it.

    Args:
        weight: Scales the loss.
        sigma: The standard deviation of the Gaussian window, in pixels. The default gives a window of 11x11.
    """

    def __init__(self, weight: float = 1.0, sigma: float = 1.5) -> None:
        super().__init__(weight)
        check_positive("SSIMLoss's sigma", sigma)
        self.sigma = float(sigma)
        # The images are padded by reflection, by the window's radius.
        self.min_size = int(3.5 * sigma + 0.5) + 1

    def compute_distance(self, image: Tensor, original: Tensor) -> Tensor:
        # Imported on first use, since importing torchmetrics would slow down every command.
        from torchmetrics.functional.image import structural_similarity_index_measure as compute_ssim

        # The luminance term requires non-negative values. Without `data_range`, the range is read from the device.
        similarity: Any = compute_ssim((image + 1) / 2, (original + 1) / 2, sigma=self.sigma, data_range=1.0)
        return 1 - similarity


@MODELS.register_module()
class EdgeLoss(ImageDistance):
    """The mean absolute difference between the Sobel gradient magnitudes of two images, for each channel.

    It does not depend on the sign of an edge, so it allows dark regions to become bright.
    """

    min_size = 3

    def compute_distance(self, image: Tensor, original: Tensor) -> Tensor:
        return F.l1_loss(_compute_sobel_magnitude(image), _compute_sobel_magnitude(original))


def _compute_sobel_magnitude(images: Tensor, eps: float = 1e-6) -> Tensor:
    """Map (N, C, H, W) to (N, C, H - 2, W - 2). `eps` keeps the gradient finite in constant regions."""
    # Slices need no kernel, whose upload from the host would prevent the capture of a CUDA graph.
    dx, dy = images[..., 2:] - images[..., :-2], images[..., 2:, :] - images[..., :-2, :]
    dx = (dx[..., :-2, :] + 2 * dx[..., 1:-1, :] + dx[..., 2:, :]) / 8
    dy = (dy[..., :-2] + 2 * dy[..., 1:-1] + dy[..., 2:]) / 8
    return torch.sqrt(dx.square() + dy.square() + eps)


@MODELS.register_module()
class TotalVariationLoss(nn.Module):
    """The sum of absolute differences between adjacent pixels, divided by the number of values.

    Args:
        weight: Scales the loss.
    """

    default_inputs = ("output",)

    def __init__(self, weight: float = 1.0) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, image: Tensor) -> Tensor:
        """Return the weighted scalar loss of `image` (N, C, H, W)."""
        from torchmetrics.functional.image import total_variation

        return self.weight * total_variation(upcast_to_float32(image)) / image.numel()
