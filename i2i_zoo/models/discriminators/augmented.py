"""Differentiable augmentation (Zhao et al., 2020, arXiv 2006.10738). Each function maps (B, C, H, W) to that shape."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from i2i_zoo.errors import check_choice
from i2i_zoo.models.building import build_network
from i2i_zoo.models.discriminators.base import Discriminator, DiscriminatorOutput, PhaseScores, get_image_channels
from i2i_zoo.models.discriminators.spectral_norm import apply_spectral_norm
from i2i_zoo.registry import MODELS, Cfg


def jitter_color(image: Tensor) -> Tensor:
    """Shift each image's brightness by up to 0.5, and scale its saturation by 0 to 2 and its contrast by 0.5 to 1.5."""
    brightness, saturation, contrast = image.new_empty(3, len(image), 1, 1, 1, 1).uniform_()
    x = image.unflatten(1, (-1, get_image_channels(image.shape[1]))) + (brightness - 0.5)
    x = torch.lerp(x.mean(2, keepdim=True), x, 2 * saturation)
    return torch.lerp(x.mean((2, 3, 4), keepdim=True), x, contrast + 0.5).flatten(1, 2)


def shift_randomly(image: Tensor) -> Tensor:
    """Shift each image by up to an eighth of its height and width, and pad it with zeros."""
    for axis, padding in ((2, (0, 0, 1, 1)), (3, (1, 1))):
        side = image.shape[axis]
        max_shift = int(side / 8 + 0.5)
        shifts = torch.randint(-max_shift, max_shift + 1, (len(image), 1, 1, 1), device=image.device)
        indices = _create_axis_indices(image, axis) + shifts
        image = F.pad(image, padding).gather(axis, (indices + 1).clamp(0, side + 1).expand_as(image))
    return image


def apply_cutout(image: Tensor) -> Tensor:
    """Set a box of half of each image's height and width to zero. Its centre is anywhere in the image."""
    axis_masks = []
    for axis in (2, 3):
        side = image.shape[axis]
        length = (side + 1) // 2
        center = torch.randint(side + 1 - length % 2, (len(image), 1, 1, 1), device=image.device)
        offset = _create_axis_indices(image, axis) - (center - length // 2)
        axis_masks.append((offset >= 0) & (offset < length))
    return image.masked_fill(axis_masks[0] & axis_masks[1], 0)


def _create_axis_indices(image: Tensor, axis: int) -> Tensor:
    return torch.arange(image.shape[axis], device=image.device).view(-1, *[1] * (3 - axis))


AUGMENTATIONS: dict[str, Callable[[Tensor], Tensor]] = dict(
    color=jitter_color, translation=shift_randomly, cutout=apply_cutout
)


@MODELS.register_module()
class AugmentedDiscriminator(Discriminator):
    """Randomly augments real and generated images before any `discriminator`. It helps most on small data sets.

    Args:
        in_channels: The number of input channels.
        discriminator: The config of the wrapped discriminator.
        policy: Any of `color`, `translation` and `cutout`, applied in the order given.
        spectral_norm: Apply spectral normalization to the wrapped discriminator. False leaves the choice to its config.
        num_classes: If above 0, it is given to a wrapped discriminator that takes it, unless its config sets it.
    """

    def __init__(
        self,
        in_channels: int = 3,
        discriminator: Cfg = dict(type="PatchGANDiscriminator"),
        policy: Sequence[str] = ("color", "translation", "cutout"),
        spectral_norm: bool = False,
        num_classes: int = 0,
    ) -> None:
        super().__init__()
        self.policy = (policy,) if isinstance(policy, str) else tuple(policy)
        for name in self.policy:
            check_choice("augmentation", name, AUGMENTATIONS)
        class_kwargs = dict(num_classes=num_classes) if num_classes else {}
        self.discriminator = build_network(discriminator, Discriminator, class_kwargs, in_channels=in_channels)
        self.in_channels, self.min_size = in_channels, self.discriminator.min_size
        if spectral_norm:
            apply_spectral_norm(self)

    def forward(self, image: Tensor) -> list[Tensor]:  # type: ignore[override]
        return self.discriminator(self._augment_images(image))

    def compute_outputs(self, image: Tensor) -> DiscriminatorOutput:
        if not self._inherits_forward(AugmentedDiscriminator):
            return super().compute_outputs(image)
        return self.discriminator.compute_outputs(self._augment_images(image))

    @property
    def reuses_features(self) -> bool:
        return self._inherits_forward(AugmentedDiscriminator) and self.discriminator.reuses_features

    def score_phases(self, fake: Tensor, real: Tensor) -> PhaseScores:
        """With `reuses_features`, both phases see the same augmentation of `fake`."""
        if not self.reuses_features:
            return super().score_phases(fake, real)
        return self.discriminator.score_phases(self._augment_images(fake), self._augment_images(real))

    def _augment_images(self, image: Tensor) -> Tensor:
        for name in self.policy if self.training else ():
            image = AUGMENTATIONS[name](image)
        return image
