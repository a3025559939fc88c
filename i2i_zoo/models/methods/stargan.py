"""StarGAN (Choi et al., 2018, arXiv 1711.09020)."""

from typing import Any

import torch
from torch import Tensor, nn

from i2i_zoo.errors import UserError, check_count
from i2i_zoo.models.building import build_network
from i2i_zoo.models.discriminators.base import Discriminator
from i2i_zoo.models.losses.gan import GANLoss
from i2i_zoo.models.methods.base import Method
from i2i_zoo.models.methods.batch import Batch
from i2i_zoo.models.methods.updates import Losses, Optimizers, descend, frozen
from i2i_zoo.ops.dispatch import use_double_backward
from i2i_zoo.registry import MODELS, Cfg
from i2i_zoo.structures.condition import Condition


@MODELS.register_module()
class StarGAN(Method):
    """One generator and one discriminator for any number of domains.

    A step takes its source and target images as one batch, and translates each into the domain of a random image of
    that batch. Loss terms can take the source images' round trip as the tensor `reconstruction`.

    Args:
        generator: Any generator with the parameter `num_domains`.
        discriminator: Any discriminator with class logits. It is given `num_classes`.
        gan_loss: The adversarial loss, logged as "gan" and "discriminator".
        penalty: On the discriminator's gradient between real and generated images, logged as "penalty"; or None.
        domain_loss: On the class logits: of real images, logged as "classifier", and of outputs, as "domain".
        cycle_loss: Between each image and its output translated back to its domain, logged as "cycle".
        generator_interval: The generator is updated on the last of every so many steps.
    """

    is_domain_conditioned = True
    max_domain_count = None
    tensor_names = ("reconstruction",)

    def __init__(
        self,
        generator: Cfg = dict(type="StarGANGenerator"),
        discriminator: Cfg = dict(type="StarGANDiscriminator"),
        gan_loss: Cfg = dict(type="WassersteinGANLoss"),
        penalty: Cfg | None = dict(type="GradientPenalty", weight=10.0, reduction="sum"),
        domain_loss: Cfg = dict(type="ClassificationLoss"),
        cycle_loss: Cfg = dict(type="ReconstructionLoss", weight=10.0),
        generator_interval: int = 5,
        **kwargs: Any,
    ) -> None:
        super().__init__(generator, **kwargs)
        check_count("model.generator_interval", generator_interval)
        self.generator_interval = generator_interval
        self.discriminator = build_network(
            discriminator, Discriminator, dict(num_classes=len(self.domains)), in_channels=self.target_channels
        )
        self.gan_loss = build_network(gan_loss, GANLoss)
        self.penalty = None if penalty is None else MODELS.build(penalty)
        self.domain_loss, self.cycle_loss = MODELS.build(domain_loss), MODELS.build(cycle_loss)

    def optimized(self) -> dict[str, list[nn.Module]]:
        return dict(generator=[self.generator], discriminator=[self.discriminator])

    def check_batch(self, data: Batch) -> None:
        super().check_batch(data)
        with torch.no_grad():
            heads = self.discriminator.compute_outputs(self.normalize_batch(data["target"])).class_logits
        if (class_counts := {logits.shape[1] for logits in heads}) != {len(self.domains)}:
            raise UserError(
                f"{type(self).__name__} needs a discriminator with num_classes={len(self.domains)}, one for each "
                f"domain, but {type(self.discriminator).__name__} gives {max(class_counts, default=0)} class logits."
            )

    def step(
        self,
        source: Tensor,
        target: Tensor,
        optimizers: Optimizers,
        iteration: int,
        source_domain: Tensor | None = None,
        target_domain: Tensor | None = None,
    ) -> Losses:
        """Without the entries `source_domain` and `target_domain`, the images are of the first two domains."""
        real = torch.cat([source, target])
        if source_domain is None or target_domain is None:
            domain = (torch.arange(len(real), device=real.device) >= len(source)).long()
        else:
            domain = torch.cat([source_domain, target_domain])
        new_domain = domain[torch.rand(len(real), device=real.device).argsort()]
        updates_generator = iteration % self.generator_interval == self.generator_interval - 1
        # One pass serves both updates, since the discriminator's does not change the generator.
        with torch.set_grad_enabled(updates_generator):
            fake, masks, _ = self.generator.run(real, condition=Condition(domain=new_domain))
        losses = descend(optimizers["discriminator"], **self._compute_discriminator_losses(real, fake.detach(), domain))
        if not updates_generator:
            return losses
        generator_losses, reconstruction = self.compute_translation_losses(real, fake, domain, new_domain)
        self.record_tensors(reconstruction=reconstruction[: len(source)])
        generator_losses |= self.compute_focus_loss(masks, iteration) | self.compute_extra_losses(real, domain)
        return losses | descend(optimizers["generator"], **generator_losses)

    def compute_translation_losses(
        self, real: Tensor, fake: Tensor, domain: Tensor, new_domain: Tensor
    ) -> tuple[Losses, Tensor]:
        """Return the losses of `fake`, which is `real` of `domain` translated to `new_domain`, and its round trip."""
        with frozen(self.discriminator):
            outputs = self.discriminator.compute_outputs(fake)
        reconstruction = self.generator(fake, condition=Condition(domain=domain))
        losses = dict(gan=self.gan_loss(outputs.logits), domain=self.domain_loss(outputs.class_logits, new_domain))
        return losses | dict(cycle=self.cycle_loss(reconstruction, real)), reconstruction

    def compute_extra_losses(self, real: Tensor, domain: Tensor) -> Losses:
        """Return the generator losses that a subclass adds for the images `real` of `domain`."""
        return {}

    def _compute_discriminator_losses(self, real: Tensor, fake: Tensor, domain: Tensor) -> Losses:
        fake_outputs, real_outputs = self.discriminator.compute_both_outputs(fake, real)
        losses = dict(
            discriminator=self.gan_loss(fake_outputs.logits, real_outputs.logits),
            classifier=self.domain_loss(real_outputs.class_logits, domain),
        )
        if self.penalty is not None:
            with use_double_backward():
                losses["penalty"] = self.penalty(real, fake, discriminator=self.discriminator)
        return losses
