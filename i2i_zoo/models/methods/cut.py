"""CUT and FastCUT (Park et al., 2020, arXiv 2007.15651)."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from i2i_zoo.models.building import build_network
from i2i_zoo.models.discriminators.base import Discriminator
from i2i_zoo.models.losses.gan import GANLoss
from i2i_zoo.models.losses.patch_nce import PatchContrast
from i2i_zoo.models.methods.base import Method
from i2i_zoo.models.methods.updates import Losses, Optimizers, descend, frozen, settle
from i2i_zoo.registry import MODELS, Cfg
from i2i_zoo.structures.pixels import convert_channels


@MODELS.register_module()
class CUT(Method):
    """Contrastive unpaired translation: a GAN loss for appearance, and PatchNCE for content.

    Args:
        generator, discriminator: The networks.
        head: Projects the sampled patches to embeddings.
        gan_loss: The adversarial loss, logged as "gan" and "discriminator".
        nce_loss: The loss on the embeddings, logged as "nce".
        taps: The generator's feature maps that PatchNCE compares. None uses its `default_taps`.
        identity: Also apply PatchNCE to target images passed through the generator.
        mirror: On half of the steps, flip the generator's input and flip its features back, as FastCUT does.
    """

    def __init__(
        self,
        generator: Cfg = dict(type="ResNetGenerator"),
        discriminator: Cfg = dict(type="PatchGANDiscriminator"),
        head: Cfg = dict(type="PatchProjectionHead"),
        gan_loss: Cfg = dict(type="LeastSquaresGANLoss"),
        nce_loss: Cfg = dict(type="PatchNCELoss"),
        taps: Sequence[str] | None = None,
        identity: bool = True,
        mirror: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(generator, **kwargs)
        self.discriminator = build_network(discriminator, Discriminator, in_channels=self.target_channels)
        self.contrast = PatchContrast(self.generator, taps, head, nce_loss)
        self.gan_loss = build_network(gan_loss, GANLoss)
        self.identity = identity
        self.mirror = mirror

    def optimized(self) -> dict[str, list[nn.Module]]:
        return dict(generator=[self.generator, self.contrast], discriminator=[self.discriminator])

    def step(self, source: Tensor, target: Tensor, optimizers: Optimizers, iteration: int) -> Losses:
        is_flipped = torch.rand((), device=source.device) < 0.5 if self.mirror else None
        # The generator's inputs, by the name of their outputs.
        inputs = dict(output=source)
        if self.identity:
            inputs["identity"] = convert_channels(target, self.source_channels)
        # The paper's loss is the mean of the two PatchNCE losses.
        nce_weight, identity_nce = 1 / len(inputs), source.new_zeros(())
        if self.identity and self.should_split_backward(source):
            nce = self._translate_batches(dict(identity=inputs.pop("identity")), is_flipped)[2]
            identity_nce = settle(optimizers["generator"], nce=nce_weight * nce)["nce"]
        outputs, masks, nce = self._translate_batches(inputs, is_flipped)
        fake = outputs[: len(source)]

        scores = self.discriminator.score_phases(fake, target)
        losses = descend(optimizers["discriminator"], discriminator=self.gan_loss(scores.fake, scores.real))

        with frozen(self.discriminator):
            gan = self.gan_loss(scores.rescore_fake())
        nce = nce_weight * len(inputs) * nce + identity_nce
        focus = self.compute_focus_loss(masks, iteration, len(source))
        return losses | descend(optimizers["generator"], gan=gan, nce=nce, **focus)

    def _translate_batches(
        self, batches: Mapping[str, Tensor], is_flipped: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """Translate `batches` as one, and return the outputs, their masks and the PatchNCE loss."""
        inputs, taps = torch.cat(list(batches.values())), self.contrast.taps
        # Reading `is_flipped` on a GPU would synchronize, so there both of its values take the second branch.
        if is_flipped is None or (is_flipped.is_cpu and not is_flipped):
            # The translation pass has already encoded the inputs, so the keys need no further pass.
            outputs, masks, key_maps = self.generator.run(inputs, taps=taps)
            query_maps = self.generator.features(outputs, taps)
        else:
            outputs, masks, _ = self.generator.run(_flip_if(inputs, is_flipped))
            key_maps = self.contrast.compute_key_maps(self.generator, inputs)
            query_maps = [_flip_if(x, is_flipped) for x in self.generator.features(outputs, taps)]
        if self.is_recording:
            # Loss terms compare these with the batch, which is not flipped.
            self.record_tensors(**dict(zip(batches, _flip_if(outputs, is_flipped).chunk(len(batches)), strict=True)))
            if masks is not None and "output" in batches:
                self.record_tensors(focus_mask=_flip_if(masks, is_flipped)[: len(batches["output"])])
        return outputs, masks, self.contrast(query_maps, key_maps, len(batches))


def _flip_if(x: Tensor, is_flipped: Tensor | None) -> Tensor:
    return x if is_flipped is None else x.flip(3).where(is_flipped, x)
