"""The base classes of UNIT, MUNIT and DRIT++, whose two domains share one content space.

`generators[0]` holds the content encoder of domain A and the decoder of domain B, and `generators[1]` the other two. So
each generator is a complete translator, and a domain's autoencoder combines one half of each.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from i2i_zoo.errors import UserError
from i2i_zoo.models.building import build_network
from i2i_zoo.models.encoders.style import StyleEncoder
from i2i_zoo.models.generators.base import Translation
from i2i_zoo.models.generators.modulated import ModulatedGenerator
from i2i_zoo.models.methods.bidirectional import BidirectionalMethod, sum_losses
from i2i_zoo.models.methods.updates import Losses, Optimizers, descend, frozen
from i2i_zoo.ops.precision import upcast_to_float32
from i2i_zoo.registry import MODELS, Cfg, get_component, get_parameters
from i2i_zoo.structures.condition import Condition
from i2i_zoo.structures.pixels import convert_channels

# The feature maps, each (N, C, h, w), that a decoder reads. A U-Net has several, and other generators have one.
Content = Sequence[Tensor]

DEFAULT_STYLE_DIM = 8
MUNIT_DISCRIMINATOR: Cfg = dict(type="MultiScaleDiscriminator", num_scales=3, padding_mode="reflect")


class SharedContentMethod(BidirectionalMethod):
    """A generator and a discriminator for each direction, where each decoder can decode either encoder's content.

    Args:
        generator: The network of each direction. It needs `encode_content` and `decode_content`.
        discriminator: The network of each domain.
        gan_loss: The adversarial loss, logged as "gan" and "discriminator".
        self_reconstruction_loss: Between an image and the output of its domain's autoencoder, logged as
            "self_reconstruction".
        cycle_loss: Between an image and the translation of its translation, logged as "cycle". None disables it.
    """

    def __init__(
        self,
        generator: Cfg,
        discriminator: Cfg = MUNIT_DISCRIMINATOR,
        gan_loss: Cfg = dict(type="LeastSquaresGANLoss", discriminator_weight=1.0),
        self_reconstruction_loss: Cfg = dict(type="ReconstructionLoss", weight=10.0),
        cycle_loss: Cfg | None = dict(type="ReconstructionLoss", weight=10.0),
        **kwargs: Any,
    ) -> None:
        super().__init__(generator, discriminator, gan_loss, None, **kwargs)
        if not isinstance(self.generator, ModulatedGenerator):
            raise UserError(
                f"{type(self).__name__} requires a generator with a separate content encoder and decoder, such as "
                f"MUNITGenerator or ITTRGenerator, but {type(self.generator).__name__} has none."
            )
        self.self_reconstruction_loss = MODELS.build(self_reconstruction_loss)
        self.cycle_loss = None if cycle_loss is None else MODELS.build(cycle_loss)

    def build_style_encoders(self, cfg: Cfg) -> Any:
        """Return a ModuleList with the style encoder `cfg` for the target domain of each generator."""
        if not (style_dim := self.generator.style_dim):
            raise UserError(f"{type(self).__name__} requires a style code. Set model.generator.style_dim to 1 or more.")
        return nn.ModuleList(
            build_network(cfg, StyleEncoder, in_channels=g.out_channels, style_dim=style_dim) for g in self.generators
        )

    def optimized(self) -> dict[str, list[nn.Module]]:
        return dict(generator=list(self.get_inference_modules().values()), discriminator=[self.discriminators])

    def encode_image(self, index: int, image: Tensor) -> Content:
        """Return the content of `image` (N, C, H, W), from the encoder of the generator at `index`."""
        return self.generators[index].encode_content(image)[0]

    def compute_discriminator_loss(
        self, discriminators: Any, fakes: Sequence[Tensor], images: Sequence[Tensor]
    ) -> Tensor:
        """Return the summed loss of both `discriminators`, given each generator's detached output and its input."""
        costs = []
        for index, discriminator in enumerate(discriminators):
            self.record_tensors(index, output=fakes[index][: len(images[index])])
            costs.append(self.gan_loss(*discriminator.score_both(fakes[index], images[1 - index])))
        return costs[0] + costs[1]

    def compute_adversarial_losses(
        self, index: int, discriminator: nn.Module, translation: Translation, iteration: int
    ) -> Losses:
        """Record `translation` of the generator at `index` for the loss terms, and return its GAN and focus losses."""
        self.record_tensors(index, output=translation.image, focus_mask=translation.masks)
        with frozen(discriminator):
            gan = self.gan_loss(discriminator(translation.image))
        return dict(gan=gan) | self.compute_focus_loss(translation.masks, iteration)

    def compute_reconstruction_losses(
        self, index: int, contents: Sequence[Content], images: Sequence[Tensor], styles: Sequence[Tensor] = ()
    ) -> Losses:
        """Decode into the source domain of the generator at `index`, and compare each result with the source image.

        Args:
            index: The direction.
            contents: The content of each of `images`.
            images: The source image and its translation. The latter is used only if there is a `cycle_loss`.
            styles: The (N, style_dim) code to decode each content with. If empty, any noise is drawn.
        """
        count = 1 if self.cycle_loss is None else 2
        content = [torch.cat(feature_maps[:count]) for feature_maps in zip(*contents, strict=True)]
        condition = Condition(torch.cat(tuple(styles[:count]))) if styles else None
        image = torch.cat([convert_channels(x, images[0].shape[1]) for x in images[:count]])
        outputs = self.generators[1 - index].decode_content(content, image, condition=condition).image.chunk(count)
        self.record_tensors(index, **dict(zip(self.tensor_names, outputs, strict=False)))
        losses = dict(self_reconstruction=self.self_reconstruction_loss(outputs[0], images[0]))
        return losses if self.cycle_loss is None else losses | dict(cycle=self.cycle_loss(outputs[1], images[0]))


class AutoencoderPair(SharedContentMethod):
    """The step of UNIT and MUNIT: update the discriminators, and then both autoencoders on new translations.

    Loss terms can take the tensors `self_reconstruction` and, if there is a `cycle_loss`, `reconstruction`.
    """

    tensor_names = ("self_reconstruction", "reconstruction")

    @abstractmethod
    def sample_translation(self, index: int, content: Content, image: Tensor) -> Tensor:
        """Return a translation of `image` by the generator at `index`, for the discriminator's update."""

    @abstractmethod
    def compute_generator_losses(self, index: int, content: Content, image: Tensor, iteration: int) -> Losses:
        """Return the losses of all passes that start at `image`, an input of the generator at `index`."""

    def step(self, source: Tensor, target: Tensor, optimizers: Optimizers, iteration: int) -> Losses:
        """Each logged loss is the sum over the two directions."""
        images = source, target
        # The generators do not change before the last update, so both updates share one pass of each encoder.
        contents = [self.encode_image(index, image) for index, image in enumerate(images)]
        with torch.no_grad():
            fakes = [self.sample_translation(index, contents[index], images[index]) for index in (0, 1)]
        cost = self.compute_discriminator_loss(self.discriminators, fakes, images)
        losses = descend(optimizers["discriminator"], discriminator=cost)

        forward_losses = self.compute_generator_losses(0, contents[0], source, iteration)
        forward_losses = self.settle_if_large(optimizers["generator"], forward_losses, source)
        reverse_losses = self.compute_generator_losses(1, contents[1], target, iteration)
        return losses | descend(optimizers["generator"], **sum_losses(forward_losses, reverse_losses))


def add_default_style_dim(generator: Cfg) -> Cfg:
    """Return the config `generator` with `DEFAULT_STYLE_DIM`, if its class takes a `style_dim` and it sets none."""
    takes_style = "style_dim" in (get_parameters(get_component(MODELS, generator)) or {})
    return {"style_dim": DEFAULT_STYLE_DIM, **generator} if takes_style else generator


def draw_content_noise(content: Content) -> Content:
    """Return standard normal noise for each feature map of `content`. Its values do not depend on the memory format."""
    return [x.new_empty(x.shape).normal_() for x in content]


def add_content_noise(content: Content, noise: Content | None = None) -> Content:
    """Return `content` plus `noise`, which is drawn if it is None."""
    return [x + addend for x, addend in zip(content, noise or draw_content_noise(content), strict=True)]


def compute_mean_square(content: Content) -> Tensor:
    """Return the mean square of each feature map of `content`, averaged over the maps."""
    return torch.stack([upcast_to_float32(x).square().mean() for x in content]).mean()
