"""UNIT (Liu et al., 2017, arXiv 1703.00848), as the master branch of its released code trains it."""

from typing import Any

from torch import Tensor

from i2i_zoo.models.methods.shared_content import AutoencoderPair, Content, add_content_noise, compute_mean_square
from i2i_zoo.models.methods.updates import Losses
from i2i_zoo.registry import MODELS, Cfg


@MODELS.register_module()
class UNIT(AutoencoderPair):
    """A variational autoencoder for each domain. It translates by decoding one domain's latent map in the other.

    An encoder gives the mean of a Gaussian with unit variance. Training samples from it, and inference uses the mean.

    Args:
        generator: The network of each direction.
        kl_weight: Scales the mean square of an input's latent map, logged as "kl".
        cycle_kl_weight: Scales that of a translation's latent map, logged as "cycle_kl".
    """

    def __init__(
        self,
        generator: Cfg = dict(type="MUNITGenerator", style_dim=0),
        kl_weight: float = 0.01,
        cycle_kl_weight: float = 0.01,
        **kwargs: Any,
    ) -> None:
        super().__init__(generator, **kwargs)
        self.kl_weight, self.cycle_kl_weight = kl_weight, cycle_kl_weight

    def sample_translation(self, index: int, content: Content, image: Tensor) -> Tensor:
        return self.generators[index].decode_content(add_content_noise(content), image).image

    def compute_generator_losses(self, index: int, content: Content, image: Tensor, iteration: int) -> Losses:
        latent = add_content_noise(content)
        translation = self.generators[index].decode_content(latent, image)
        losses = self.compute_adversarial_losses(index, self.discriminators[index], translation, iteration)

        fake_content = self.encode_image(1 - index, translation.image)
        losses["kl"] = self.kl_weight * compute_mean_square(content)
        losses["cycle_kl"] = self.cycle_kl_weight * compute_mean_square(fake_content)

        latents = [latent, add_content_noise(fake_content)]
        return losses | self.compute_reconstruction_losses(index, latents, [image, translation.image])
