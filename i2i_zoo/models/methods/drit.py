"""DRIT++ (Lee et al., 2019, arXiv 1905.01270)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from i2i_zoo.errors import check_count
from i2i_zoo.models.building import build_network
from i2i_zoo.models.discriminators.base import Discriminator, split_batches
from i2i_zoo.models.losses.gan import GANLoss
from i2i_zoo.models.losses.mode_seeking import ModeSeekingLoss
from i2i_zoo.models.methods.bidirectional import sum_losses
from i2i_zoo.models.methods.shared_content import (
    MUNIT_DISCRIMINATOR,
    Content,
    SharedContentMethod,
    add_content_noise,
    add_default_style_dim,
    compute_mean_square,
    draw_content_noise,
)
from i2i_zoo.models.methods.updates import Losses, Optimizers, descend, frozen
from i2i_zoo.registry import MODELS, Cfg
from i2i_zoo.structures.condition import Condition

_LOG_GAN_LOSS: Cfg = dict(type="LogGANLoss", discriminator_weight=1.0)


@MODELS.register_module()
class DRIT(SharedContentMethod):
    """DRIT++: swaps the attribute codes of two images twice, and makes the two domains' contents indistinguishable.

    A full step has two phases, each with its own image discriminators and its own update of the generators. The first
    takes the codes from the other domain's images, and the second from the standard normal prior. Loss terms apply in
    both. The generators share the submodules in their `shared_module_names`, or else the last block of the body.

    Args:
        generator: The network of each direction. Its `style_dim` is 8 unless its config sets one.
        style_encoder: The attribute encoder of each domain.
        discriminator: The network of each domain and phase.
        content_discriminator: Classifies the domain of the content's last feature map.
        gan_loss: Logged as "gan" and "discriminator", and in the second phase with the prefix "sampled_".
        content_gan_loss: Logged as "content_discriminator" and "content_gan". The encoders' target is halfway between
            the two domains' labels.
        style_loss: Between the code of a translation and the sampled code that it was decoded with, logged as "style".
        mode_seeking_loss: Logged as "mode_seeking". None disables it and its second sample, as in the original DRIT.
        style_kl_weight: Scales the codes' KL divergence from the prior, logged as "style_kl".
        content_l2_weight: Scales the content's mean square, logged as "content_l2".
        generator_interval: One in this many steps is a full step. The others update only the content discriminator.

    Attributes:
        style_encoders: The attribute encoder of each generator's target domain.
    """

    def __init__(
        self,
        generator: Cfg = dict(type="DRITGenerator"),
        style_encoder: Cfg = dict(type="VariationalStyleEncoder"),
        discriminator: Cfg = {**MUNIT_DISCRIMINATOR, "act_cfg": dict(type="LeakyReLU", negative_slope=0.01)},
        content_discriminator: Cfg = dict(type="ContentDiscriminator"),
        gan_loss: Cfg = _LOG_GAN_LOSS,
        content_gan_loss: Cfg = _LOG_GAN_LOSS,
        style_loss: Cfg = dict(type="L1Loss", weight=10.0),
        mode_seeking_loss: Cfg | None = dict(type="ModeSeekingLoss"),
        style_kl_weight: float = 0.01,
        content_l2_weight: float = 0.01,
        generator_interval: int = 3,
        **kwargs: Any,
    ) -> None:
        super().__init__(add_default_style_dim(generator), discriminator, gan_loss, **kwargs)
        check_count("model.generator_interval", generator_interval)
        self.style_kl_weight, self.content_l2_weight = style_kl_weight, content_l2_weight
        self.generator_interval = generator_interval
        first, second = self.generators
        last_block = [f"blocks.{len(first.blocks) - 1}"] if hasattr(first, "blocks") else []
        for name in getattr(first, "shared_module_names", last_block):
            second.set_submodule(name, first.get_submodule(name))
        self.style_encoders = self.build_style_encoders(style_encoder)
        self.sampled_discriminators = nn.ModuleList(
            build_network(discriminator, Discriminator, in_channels=network.out_channels) for network in self.generators
        )
        content_channels = list(first.tap_channels.values())[-1]
        self.content_discriminator = build_network(content_discriminator, nn.Module, in_channels=content_channels)
        self.content_gan_loss = build_network(content_gan_loss, GANLoss)
        self.style_loss = MODELS.build(style_loss)
        self.mode_seeking_loss = (
            None if mode_seeking_loss is None else build_network(mode_seeking_loss, ModeSeekingLoss)
        )

    def get_inference_modules(self) -> dict[str, nn.Module]:
        return super().get_inference_modules() | dict(style_encoders=self.style_encoders)

    def optimized(self) -> dict[str, list[nn.Module]]:
        return super().optimized() | {
            "discriminator.sampled": [self.sampled_discriminators],
            "content_discriminator": [self.content_discriminator],
        }

    def get_discriminators(self, generator_index: int) -> list[nn.Module]:
        return [self.discriminators[generator_index], self.sampled_discriminators[generator_index]]

    def step(self, source: Tensor, target: Tensor, optimizers: Optimizers, iteration: int) -> Losses:
        """Each logged loss is the sum over the two directions."""
        images, is_full_step = (source, target), iteration % self.generator_interval == 0
        with torch.set_grad_enabled(is_full_step):
            means = [self.encode_image(index, image) for index, image in enumerate(images)]
            content_noises = list(map(draw_content_noise, means))
            contents = list(map(add_content_noise, means, content_noises))
        logits = self.content_discriminator(torch.cat([content[-1].detach() for content in contents]))
        cost = self.content_gan_loss(*split_batches(logits, len(source)))
        losses = descend(optimizers["content_discriminator"], content_discriminator=cost)
        if is_full_step:
            losses |= self._train_with_encoded_styles(images, contents, optimizers, iteration)
            losses |= self._train_with_sampled_styles(images, content_noises, optimizers, iteration)
        return losses

    def _train_with_encoded_styles(
        self, images: Sequence[Tensor], contents: Sequence[Content], optimizers: Optimizers, iteration: int
    ) -> Losses:
        # Each list is indexed by the generator, so `styles[i]` is the code of its target image, `images[1 - i]`.
        distributions = [self.style_encoders[i](images[1 - i], return_distribution=True) for i in (0, 1)]
        styles = [distribution.sample_style() for distribution in distributions]
        translations = [
            self.generators[i].decode_content(contents[i], images[i], condition=Condition(styles[i])) for i in (0, 1)
        ]
        fakes = [translation.image for translation in translations]
        cost = self.compute_discriminator_loss(self.discriminators, [fake.detach() for fake in fakes], images)
        losses = descend(optimizers["discriminator"], discriminator=cost)

        def compute_generator_losses(i: int) -> Losses:
            own = self.compute_adversarial_losses(i, self.discriminators[i], translations[i], iteration)
            with frozen(self.content_discriminator):
                logits = self.content_discriminator(contents[i][-1])
            content_gan = self.content_gan_loss.compute_unweighted_loss(logits, logits) / 2
            own["content_gan"] = self.content_gan_loss.weight * content_gan
            own["content_l2"] = self.content_l2_weight * compute_mean_square(contents[i])
            own["style_kl"] = self.style_kl_weight * distributions[i].compute_prior_loss()
            inputs = [(contents[i], images[i], styles[1 - i])]
            if self.cycle_loss is not None:
                # The second swap: this image's content is now in `fakes[i]`, and its attribute in the other one.
                style = self.style_encoders[1 - i](fakes[1 - i], return_distribution=True).sample_style()
                inputs.append((add_content_noise(self.encode_image(1 - i, fakes[i])), fakes[i], style))
            return own | self.compute_reconstruction_losses(i, *zip(*inputs, strict=True))

        return losses | descend(optimizers["generator"], **sum_losses(*map(compute_generator_losses, (0, 1))))

    def _train_with_sampled_styles(
        self, images: Sequence[Tensor], content_noises: Sequence[Content], optimizers: Optimizers, iteration: int
    ) -> Losses:
        batch_size, count = len(images[0]), 1 if self.mode_seeking_loss is None else 2
        noise: Any = self.generator.draw_noise(images[0].repeat(count, 1, 1, 1))
        translations = []
        for i, generator in enumerate(self.generators):
            # The first phase has changed the encoder, so it runs again.
            content = add_content_noise(self.encode_image(i, images[i]), content_noises[i])
            *content, image = (torch.cat([x] * count) for x in (*content, images[i]))
            translations.append(generator.decode_content(content, image, noise))
        fakes = [translation.image for translation in translations]
        # A GAN loss averages over the `count` samples, and the released code sums over them.
        cost = self.compute_discriminator_loss(self.sampled_discriminators, [fake.detach() for fake in fakes], images)
        losses = descend(optimizers["discriminator.sampled"], sampled_discriminator=count * cost)

        def compute_generator_losses(i: int) -> Losses:
            fake, masks = fakes[i][:batch_size], translations[i].masks
            self.record_tensors(i, output=fake, focus_mask=None if masks is None else masks[:batch_size])
            with frozen(self.sampled_discriminators, self.style_encoders):
                own = dict(sampled_gan=count * self.gan_loss(self.sampled_discriminators[i](fakes[i])))
                style = self.style_encoders[i](fake)
            own["style"] = self.style_loss(style, self.generator.sample_style(noise[:batch_size], None))
            if self.mode_seeking_loss is not None:
                own["mode_seeking"] = self.mode_seeking_loss.compare_samples(fakes[i].chunk(2), noise.chunk(2))
            return own

        return losses | descend(optimizers["generator"], **sum_losses(*map(compute_generator_losses, (0, 1))))
