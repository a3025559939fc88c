"""Fixed-Point GAN (Rahman Siddiquee et al., 2019, arXiv 1908.06965). Its authors state that a patent is pending."""

from typing import Any

from torch import Tensor

from i2i_zoo.models.methods.stargan import StarGAN
from i2i_zoo.models.methods.updates import Losses
from i2i_zoo.registry import MODELS, Cfg
from i2i_zoo.structures.condition import Condition


@MODELS.register_module()
class FixedPointGAN(StarGAN):
    """StarGAN that also translates each image into its own domain, where it should not change.

    That translation gets StarGAN's three generator losses too, logged as "same_gan", "same_domain" and "same_cycle".

    Args:
        generator: Any generator with the parameter `num_domains`.
        identity_loss: Between each image and its translation into its own domain, logged as "identity"; or None.
    """

    def __init__(
        self,
        generator: Cfg = dict(type="StarGANGenerator", residual=True),
        identity_loss: Cfg | None = dict(type="ReconstructionLoss", weight=10.0),
        **kwargs: Any,
    ) -> None:
        super().__init__(generator, **kwargs)
        self.identity_loss = None if identity_loss is None else MODELS.build(identity_loss)

    def compute_extra_losses(self, real: Tensor, domain: Tensor) -> Losses:
        same = self.generator(real, condition=Condition(domain=domain))
        losses, _ = self.compute_translation_losses(real, same, domain, domain)
        identity = {} if self.identity_loss is None else dict(identity=self.identity_loss(same, real))
        return {f"same_{name}": loss for name, loss in losses.items()} | identity
