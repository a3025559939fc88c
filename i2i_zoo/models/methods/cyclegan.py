"""CycleGAN (Zhu et al., 2017, arXiv 1703.10593)."""

from typing import Any

from mmengine.optim import OptimWrapper
from torch import Tensor, nn

from i2i_zoo.models.methods.bidirectional import BidirectionalMethod, sum_losses
from i2i_zoo.models.methods.updates import Losses, Optimizers, descend, frozen
from i2i_zoo.models.training_buffers import ImagePool
from i2i_zoo.registry import MODELS, Cfg


@MODELS.register_module()
class CycleGAN(BidirectionalMethod):
    """A generator and a discriminator for each direction, with a cycle-consistency loss.

    That loss penalizes the difference between `G_BtoA(G_AtoB(x))` and `x`, and likewise in the other direction. Loss
    terms can take the former as the tensor `reconstruction`.

    Args:
        generator, discriminator: The networks of each direction.
        gan_loss: The adversarial loss, logged as "gan" and "discriminator".
        cycle_loss: Between each reconstruction and its original, logged as "cycle".
        identity_loss: Between a target image and the generator's output for it, logged as "identity". None disables it.
        pool_size: The number of earlier outputs in each discriminator's image pool.
    """

    tensor_names = ("reconstruction",)

    def __init__(
        self,
        generator: Cfg = dict(type="CycleGANGenerator"),
        discriminator: Cfg = dict(type="CycleGANDiscriminator"),
        gan_loss: Cfg = dict(type="LeastSquaresGANLoss"),
        cycle_loss: Cfg = dict(type="ReconstructionLoss", weight=10.0),
        identity_loss: Cfg | None = dict(type="ReconstructionLoss", weight=5.0),
        pool_size: int = 50,
        **kwargs: Any,
    ) -> None:
        super().__init__(generator, discriminator, gan_loss, identity_loss, **kwargs)
        self.pools = nn.ModuleList(ImagePool(pool_size) for _ in self.directions)
        self.cycle_loss = MODELS.build(cycle_loss)

    def step(self, source: Tensor, target: Tensor, optimizers: Optimizers, iteration: int) -> Losses:
        """Each logged loss is the sum over the two directions."""
        optimizer = optimizers["generator"]
        fake_target, forward_losses = self._run_cycle(0, source, target, optimizer, iteration)
        forward_losses = self.settle_if_large(optimizer, forward_losses, source)
        fake_source, reverse_losses = self._run_cycle(1, target, source, optimizer, iteration)
        losses = descend(optimizer, **sum_losses(forward_losses, reverse_losses))

        target_loss, source_loss = (
            self.gan_loss(*discriminator.score_both(pool(fake), real))
            for discriminator, pool, fake, real in zip(
                self.discriminators, self.pools, (fake_target, fake_source), (target, source), strict=True
            )
        )
        return descend(optimizers["discriminator"], discriminator=target_loss + source_loss) | losses

    def _run_cycle(
        self, index: int, source: Tensor, target: Tensor, optimizer: OptimWrapper, iteration: int
    ) -> tuple[Tensor, Losses]:
        """Return the outputs of the generator at `index` for `source`, and the generators' losses in that direction."""
        (fake, masks, _), identity = self.translate_with_identity(index, source, target, optimizer)
        with frozen(self.discriminators):
            gan = self.gan_loss(self.discriminators[index](fake))
        focus = self.compute_focus_loss(masks, iteration)
        reconstruction = self.generators[1 - index](fake)
        self.record_tensors(index, output=fake, focus_mask=masks, reconstruction=reconstruction)
        return fake, dict(gan=gan, cycle=self.cycle_loss(reconstruction, source), **identity, **focus)
