"""U-GAT-IT (Kim et al., 2020, arXiv 1907.10830)."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from i2i_zoo.models.blocks.adalin import clamp_rho
from i2i_zoo.models.blocks.cam import CAMClassifier
from i2i_zoo.models.discriminators.base import DiscriminatorOutput
from i2i_zoo.models.generators.base import Translation
from i2i_zoo.models.methods.bidirectional import BidirectionalMethod, sum_losses
from i2i_zoo.models.methods.updates import Losses, Optimizers, descend, frozen
from i2i_zoo.registry import MODELS, Cfg

_GLOBAL_AND_LOCAL = [dict(type="UGATITDiscriminator", num_layers=count) for count in (5, 3)]


@MODELS.register_module()
class UGATIT(BidirectionalMethod):
    """Cycle consistency with attention: auxiliary classifiers weight the channels that distinguish the two domains.

    A generator without CAM attention, such as ITTR, gets the classifiers alone, on the last of its `default_taps`. Loss
    terms can take the tensor `reconstruction`, as in CycleGAN.

    Args:
        generator, discriminator: The networks of each direction.
        gan_loss: The adversarial loss on the logit maps and any CAM logits, logged as "gan" and "discriminator".
        cycle_loss: Between each reconstruction and its original, logged as "cycle".
        identity_loss: Between a target image and the generator's output for it, logged as "identity". None disables it.
        cam_weight: Scales the cross-entropy of a generator's CAM logits, logged as "cam". Source images have label 1.
    """

    tensor_names = ("reconstruction",)
    classifiers: Any

    def __init__(
        self,
        generator: Cfg = dict(type="UGATITGenerator"),
        discriminator: Cfg = dict(type="CombinedDiscriminator", discriminators=_GLOBAL_AND_LOCAL),
        gan_loss: Cfg = dict(type="LeastSquaresGANLoss", discriminator_weight=1.0),
        cycle_loss: Cfg = dict(type="ReconstructionLoss", weight=10.0),
        identity_loss: Cfg | None = dict(type="ReconstructionLoss", weight=10.0),
        cam_weight: float = 1000.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(generator, discriminator, gan_loss, identity_loss, **kwargs)
        self.cycle_loss, self.cam_weight = MODELS.build(cycle_loss), cam_weight
        cam_tap = getattr(self.generator, "cam_tap", None)
        self.taps = (cam_tap or self.generator.default_taps[-1],)
        self.classifiers = nn.ModuleList(
            CAMClassifier(network.tap_channels[self.taps[0]]) for network in self.generators if cam_tap is None
        )

    def optimized(self) -> dict[str, list[nn.Module]]:
        return dict(generator=[self.generators, self.classifiers], discriminator=[self.discriminators])

    def step(self, source: Tensor, target: Tensor, optimizers: Optimizers, iteration: int) -> Losses:
        """Each logged loss is the sum over the two directions."""
        optimizer = optimizers["generator"]
        forward, forward_identity = self.translate_with_identity(0, source, target, optimizer, self.taps)
        reverse, reverse_identity = self.translate_with_identity(1, target, source, optimizer, self.taps)

        target_loss, source_loss = (
            self.gan_loss(*map(_list_logits, discriminator.compute_both_outputs(fake.image.detach(), real)))
            for discriminator, fake, real in zip(self.discriminators, (forward, reverse), (target, source), strict=True)
        )
        losses = descend(optimizers["discriminator"], discriminator=target_loss + source_loss)

        forward_losses = self._compute_generator_losses(0, forward, source, target, iteration)
        forward_losses = self.settle_if_large(optimizer, forward_losses, source)
        reverse_losses = self._compute_generator_losses(1, reverse, target, source, iteration)
        losses |= descend(optimizer, **sum_losses(forward_losses, reverse_losses, forward_identity, reverse_identity))
        clamp_rho(self.generators)
        return losses

    def compute_identity_losses(self, index: int, identity: Translation, target: Tensor) -> Losses:
        cam = self._compute_cam_loss(index, identity.taps[0], is_source=False)
        return super().compute_identity_losses(index, identity, target) | dict(cam=cam)

    def _compute_generator_losses(
        self, index: int, translation: Translation, source: Tensor, target: Tensor, iteration: int
    ) -> Losses:
        """Return the losses on `translation`, which the generator at `index` computed from `source`."""
        fake, masks, (feature_map,) = translation
        with frozen(self.discriminators):
            gan = self.gan_loss(_list_logits(self.discriminators[index].compute_outputs(fake)))
        reconstruction = self.generators[1 - index](fake)
        self.record_tensors(index, output=fake, focus_mask=masks, reconstruction=reconstruction)
        cam = self._compute_cam_loss(index, feature_map, is_source=True)
        if self.identity_loss is None:
            (target_map,) = self.generators[index].features(target, self.taps)
            cam = cam + self._compute_cam_loss(index, target_map, is_source=False)
        focus = self.compute_focus_loss(masks, iteration)
        return dict(gan=gan, cycle=self.cycle_loss(reconstruction, source), cam=cam, **focus)

    def _compute_cam_loss(self, index: int, feature_map: Tensor, is_source: bool) -> Tensor:
        classifier = self.classifiers[index] if self.classifiers else self.generators[index].cam.classifier
        logits = classifier(feature_map)
        return -self.cam_weight * F.logsigmoid(logits if is_source else -logits).mean()


def _list_logits(outputs: DiscriminatorOutput) -> list[Tensor]:
    return [*outputs.logits, *outputs.cam_logits]
