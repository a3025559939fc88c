"""An ensemble of discriminators."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from i2i_zoo.errors import UserError
from i2i_zoo.models.building import build_network
from i2i_zoo.models.discriminators.base import Discriminator, DiscriminatorOutput, PhaseScores, merge_outputs
from i2i_zoo.models.discriminators.spectral_norm import apply_spectral_norm
from i2i_zoo.registry import MODELS, Cfg


@MODELS.register_module()
class CombinedDiscriminator(Discriminator):
    """Returns the logit maps of all its `discriminators`, over which a GAN loss sums.

    Args:
        in_channels: The number of input channels.
        discriminators: The config of each discriminator.
        spectral_norm: Apply spectral normalization to all of them. False leaves the choice to each config.
        num_classes: If above 0, it is given to each discriminator that takes it, unless its config sets it.
    """

    def __init__(
        self,
        in_channels: int = 3,
        discriminators: Sequence[Cfg] = (dict(type="PatchGANDiscriminator"), dict(type="BackboneDiscriminator")),
        spectral_norm: bool = False,
        num_classes: int = 0,
    ) -> None:
        super().__init__()
        if not isinstance(discriminators, list | tuple) or not discriminators:
            raise UserError(f"CombinedDiscriminator takes a list of discriminators, not {discriminators!r}.")
        class_kwargs = dict(num_classes=num_classes) if num_classes else {}
        parts = [build_network(cfg, Discriminator, class_kwargs, in_channels=in_channels) for cfg in discriminators]
        self.in_channels, self.min_size = in_channels, max(part.min_size for part in parts)
        self.parts: Any = nn.ModuleList(parts)
        if spectral_norm:
            apply_spectral_norm(self)

    def forward(self, image: Tensor) -> list[Tensor]:  # type: ignore[override]
        return [logits for part in self.parts for logits in part(image)]

    def compute_outputs(self, image: Tensor) -> DiscriminatorOutput:
        if not self._inherits_forward(CombinedDiscriminator):
            return super().compute_outputs(image)
        return merge_outputs(part.compute_outputs(image) for part in self.parts)

    @property
    def reuses_features(self) -> bool:
        return self._inherits_forward(CombinedDiscriminator) and any(part.reuses_features for part in self.parts)

    def score_phases(self, fake: Tensor, real: Tensor) -> PhaseScores:
        if not self.reuses_features:
            return super().score_phases(fake, real)
        part_scores = [part.score_phases(fake, real) for part in self.parts]
        return PhaseScores(
            [logits for scores in part_scores for logits in scores.fake],
            [logits for scores in part_scores for logits in scores.real],
            lambda: [logits for scores in part_scores for logits in scores.rescore_fake()],
        )
