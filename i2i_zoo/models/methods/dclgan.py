"""DCLGAN (Han et al., 2021, arXiv 2104.07689)."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from i2i_zoo.models.generators.base import Translation
from i2i_zoo.models.losses.patch_nce import PatchContrast
from i2i_zoo.models.methods.bidirectional import BidirectionalMethod, sum_losses
from i2i_zoo.models.methods.updates import Losses, Optimizers, descend, frozen
from i2i_zoo.registry import MODELS, Cfg


@MODELS.register_module()
class DCLGAN(BidirectionalMethod):
    """Dual contrastive learning: CUT in both directions, with an encoder and a projection head for each domain.

    An input's keys come from the generator that translates it, and its output's queries from the reverse generator.
    The default weights are the released code's, which averages the two directions.

    Args:
        generator, discriminator: The networks of each direction.
        head: Projects the sampled patches of one domain to embeddings.
        gan_loss: The adversarial loss, logged as "gan" and "discriminator".
        nce_loss: The loss on the embeddings, logged as "nce".
        identity_loss: Between a target image and the generator's output for it, logged as "identity". None disables it.
        taps: The generator's feature maps that PatchNCE compares. None uses its `default_taps`, except `input`.
        batch_negatives: Also use the patches of the batch's other images as negatives.
    """

    contrasts: Any

    def __init__(
        self,
        generator: Cfg = dict(type="ResNetGenerator"),
        discriminator: Cfg = dict(type="PatchGANDiscriminator"),
        head: Cfg = dict(type="PatchProjectionHead"),
        gan_loss: Cfg = dict(type="SaturatingHingeGANLoss", weight=0.5),
        nce_loss: Cfg = dict(type="PatchNCELoss"),
        identity_loss: Cfg | None = dict(type="ReconstructionLoss", weight=0.5),
        taps: Sequence[str] | None = None,
        batch_negatives: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(generator, discriminator, gan_loss, identity_loss, **kwargs)
        taps = [tap for tap in self.generator.default_taps if tap != "input"] if taps is None else taps
        self.contrasts = nn.ModuleList(PatchContrast(network, taps, head, nce_loss) for network in self.generators)
        self.taps, self.batch_negatives = self.contrasts[0].taps, batch_negatives

    def optimized(self) -> dict[str, list[nn.Module]]:
        return dict(generator=[self.generators, self.contrasts], discriminator=[self.discriminators])

    def step(self, source: Tensor, target: Tensor, optimizers: Optimizers, iteration: int) -> Losses:
        """Each logged loss is the sum over the two directions."""
        optimizer = optimizers["generator"]
        # The translation passes also give the feature maps of the keys.
        forward, forward_identity = self.translate_with_identity(0, source, target, optimizer, self.taps)
        reverse, reverse_identity = self.translate_with_identity(1, target, source, optimizer, self.taps)

        target_loss = self.gan_loss(*self.discriminators[0].score_both(forward.image.detach(), target))
        source_loss = self.gan_loss(*self.discriminators[1].score_both(reverse.image.detach(), source))
        losses = descend(optimizers["discriminator"], discriminator=target_loss + source_loss)

        forward_losses = self.settle_if_large(optimizer, self._compute_generator_losses(0, forward, iteration), source)
        reverse_losses = self._compute_generator_losses(1, reverse, iteration)
        totals = sum_losses(forward_losses, reverse_losses, forward_identity, reverse_identity)
        return losses | descend(optimizer, **totals)

    def _compute_generator_losses(self, index: int, translation: Translation, iteration: int) -> Losses:
        """Return the losses on `translation`, an output of the generator at `index`."""
        fake, masks, key_maps = translation
        self.record_tensors(index, output=fake, focus_mask=masks)
        with frozen(self.discriminators):
            gan = self.gan_loss(self.discriminators[index](fake))
        query_maps, contrast = self.generators[1 - index].features(fake, self.taps), self.contrasts[1 - index]
        queries, keys = contrast.embed_patches(query_maps, key_maps, key_head=self.contrasts[index].head)
        nce = contrast.loss(self._prepare_embeddings(queries), self._prepare_embeddings(keys))
        return dict(gan=gan, nce=nce) | self.compute_focus_loss(masks, iteration)

    def _prepare_embeddings(self, embeddings: Sequence[Tensor]) -> list[Tensor]:
        """Return each (N, patches, dim) tensor as exact unit vectors, and as one image if `batch_negatives`."""
        # The head's epsilon shortens small embeddings, whereas the loss is on cosine similarities.
        unit_vectors = [F.normalize(x, dim=2, eps=1e-8) for x in embeddings]
        return [x.flatten(0, 1)[None] for x in unit_vectors] if self.batch_negatives else unit_vectors
