"""MUNIT (Huang et al., 2018, arXiv 1804.04732)."""

from typing import Any

import torch
from torch import Tensor, nn

from i2i_zoo.models.methods.shared_content import AutoencoderPair, Content, add_default_style_dim
from i2i_zoo.models.methods.updates import Losses
from i2i_zoo.registry import MODELS, Cfg


@MODELS.register_module()
class MUNIT(AutoencoderPair):
    """Splits an image into a content that both domains share and a style code, and translates with a new style.

    Each translation has a style from the standard normal prior, and must encode to that style and to its input's
    content. I2ISA is this method with SAGANAttention in the generator and the discriminator.

    Args:
        generator: The network of each direction. Its `style_dim` is 8 unless its config sets one.
        style_encoder: The style encoder of each domain.
        content_loss: Between the content of a translation and that of its input, logged as "content".
        style_loss: Between the style code of a translation and the code that it was decoded with, logged as "style".

    Attributes:
        style_encoders: The style encoder of each generator's target domain.
    """

    def __init__(
        self,
        generator: Cfg = dict(type="MUNITGenerator"),
        style_encoder: Cfg = dict(type="ConvStyleEncoder"),
        content_loss: Cfg = dict(type="L1Loss"),
        style_loss: Cfg = dict(type="L1Loss"),
        **kwargs: Any,
    ) -> None:
        super().__init__(add_default_style_dim(generator), **kwargs)
        self.style_encoders = self.build_style_encoders(style_encoder)
        self.content_loss, self.style_loss = MODELS.build(content_loss), MODELS.build(style_loss)

    def get_inference_modules(self) -> dict[str, nn.Module]:
        return super().get_inference_modules() | dict(style_encoders=self.style_encoders)

    def sample_translation(self, index: int, content: Content, image: Tensor) -> Tensor:
        return self.generators[index].decode_content(content, image).image

    def compute_generator_losses(self, index: int, content: Content, image: Tensor, iteration: int) -> Losses:
        generator = self.generators[index]
        noise = generator.draw_noise(image)
        translation = generator.decode_content(content, image, noise)
        losses = self.compute_adversarial_losses(index, self.discriminators[index], translation, iteration)

        fake = translation.image
        fake_content = self.encode_image(1 - index, fake)
        losses["content"] = torch.stack(list(map(self.content_loss, fake_content, content))).mean()
        losses["style"] = self.style_loss(self.style_encoders[index](fake), generator.sample_style(noise, None))

        styles = [self.style_encoders[1 - index](image)] * 2
        return losses | self.compute_reconstruction_losses(index, [content, fake_content], [image, fake], styles)
