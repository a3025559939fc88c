"""The discriminator contract."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from i2i_zoo.errors import UserError
from i2i_zoo.models.blocks.norm import uses_batch_statistics


class DiscriminatorOutput(NamedTuple):
    """All outputs of a discriminator for one batch. A field is empty if the discriminator does not compute it.

    Attributes:
        logits: The real/fake logit maps, each (B, 1, h, w), that a GAN loss takes.
        class_logits: One (B, num_classes) tensor for each classification head, as in StarGAN.
        cam_logits: One (B, K) tensor of real/fake logits for each class activation map head, as in U-GAT-IT.
        features: Intermediate feature maps, each (B, C, h, w), as for a feature-matching loss.
    """

    logits: list[Tensor]
    class_logits: Sequence[Tensor] = ()
    cam_logits: Sequence[Tensor] = ()
    features: Sequence[Tensor] = ()


def merge_outputs(outputs: Iterable[DiscriminatorOutput]) -> DiscriminatorOutput:
    """Return the concatenation of the lists in `outputs`, field by field."""
    return DiscriminatorOutput(*([x for tensors in field for x in tensors] for field in zip(*outputs, strict=True)))


class PhaseScores(NamedTuple):
    """The logit maps for both phases of a training step.

    Attributes:
        fake: The logits of the detached generated images, for the discriminator's update.
        real: The logits of the real images, for the same update.
        rescore_fake: Scores the generated images with the current weights, for the generator's update.
    """

    fake: list[Tensor]
    real: list[Tensor]
    rescore_fake: Callable[[], list[Tensor]]


class Discriminator(nn.Module):
    """Maps images, (B, in_channels, H, W) in [-1, 1], to a list of logit maps, each (B, 1, h, w).

    A subclass overrides `forward` to return the logit maps alone, or `forward_outputs` to return class logits, CAM
    logits or features too. To condition on the source image, a method builds the discriminator with twice the channels
    and concatenates the two images.

    Attributes:
        in_channels: The number of input channels.
        min_size: The minimum height and width of an input.
    """

    in_channels: int
    min_size: int = 1

    def forward_outputs(self, image: Tensor) -> DiscriminatorOutput:
        """Compute all outputs for `image`. Callers use `compute_outputs`, which runs hooks and compiled code."""
        raise UserError(f"{type(self).__name__} must define forward or forward_outputs.")

    def forward(self, image: Tensor, all_outputs: bool = False) -> Any:
        """Return the logit maps of `image`, or with `all_outputs` its DiscriminatorOutput."""
        outputs = self.forward_outputs(image)
        return outputs if all_outputs else outputs.logits

    def compute_outputs(self, image: Tensor) -> DiscriminatorOutput:
        """Return all outputs for `image`. A discriminator that overrides `forward` fills only `logits`."""
        if type(self).forward is Discriminator.forward:
            return self(image, all_outputs=True)
        return DiscriminatorOutput(self(image))

    @property
    def mixes_images(self) -> bool:
        """Whether an image's logits depend on the other images of its batch, here or in a wrapped discriminator."""
        return any(map(_mixes_images, self.children()))

    def score_both(self, fake: Tensor, real: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Return the logit maps of `fake` and of `real`, from one forward pass unless `mixes_images` is set."""
        if self.mixes_images:
            return self(fake), self(real)
        return split_batches(self(torch.cat([fake, real])), len(fake))

    def compute_both_outputs(self, fake: Tensor, real: Tensor) -> tuple[DiscriminatorOutput, DiscriminatorOutput]:
        """Like `score_both`, but return all outputs for `fake` and for `real`."""
        if self.mixes_images:
            return self.compute_outputs(fake), self.compute_outputs(real)
        fields = [split_batches(field, len(fake)) for field in self.compute_outputs(torch.cat([fake, real]))]
        fake_fields, real_fields = zip(*fields, strict=True)
        return DiscriminatorOutput(*fake_fields), DiscriminatorOutput(*real_fields)

    @property
    def reuses_features(self) -> bool:
        """Whether `score_phases` saves a forward pass through a frozen backbone."""
        return False

    def score_phases(self, fake: Tensor, real: Tensor) -> PhaseScores:
        """Score `fake` and `real` for both phases of a step. Only `rescore_fake` passes a gradient to `fake`."""
        return PhaseScores(*self.score_both(fake.detach(), real), lambda: self(fake))

    def _inherits_forward(self, owner: type["Discriminator"]) -> bool:
        """Whether the forward pass is that of `owner`, so that the other methods of `owner` agree with it."""
        return type(self).forward is owner.forward and type(self).forward_outputs is owner.forward_outputs


def _mixes_images(module: nn.Module) -> bool:
    if isinstance(module, Discriminator):
        return module.mixes_images
    return uses_batch_statistics(module) or any(map(_mixes_images, module.children()))


def split_batches(tensors: Sequence[Tensor], first_count: int) -> tuple[list[Tensor], list[Tensor]]:
    """Return the first `first_count` rows of each of `tensors`, and the remaining rows."""
    return [x[:first_count] for x in tensors], [x[first_count:] for x in tensors]


def get_image_channels(in_channels: int) -> int:
    """Return the size of the channel groups in a discriminator's input: 3 (RGB images) or 1 (single bands)."""
    return 3 if in_channels % 3 == 0 else 1
