"""What the shipped generators share: an unconditional encoder, and a decoder that AdaIN conditions."""

from abc import abstractmethod
from collections import abc
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from i2i_zoo.errors import UserError, check_count
from i2i_zoo.models.blocks.adain import AdaINConv, NoiseMapping, get_adain_widths
from i2i_zoo.models.blocks.conv import ConvNormAct
from i2i_zoo.models.generators.base import Generator, Sampler, Stages, Translation
from i2i_zoo.models.init import initialize_weights
from i2i_zoo.registry import Cfg
from i2i_zoo.structures.condition import Condition
from i2i_zoo.structures.pixels import convert_channels

# Yields the taps, and returns the content: the feature maps, each (B, C, h, w), that the decoder reads.
EncoderStages = abc.Generator[tuple[str, Tensor], None, list[Tensor]]


class ModulatedGenerator(Generator):
    """A generator whose noise, style code and domain set a scale and a shift for each norm of its decoder.

    A subclass builds `up` and `to_image`, calls `finish_building`, and implements `encode` and `decode`. The domain is
    not concatenated to the input, because an instance norm removes such constant channels.

    Args:
        input_skip: Start as the identity and learn a change to the input. No paper does; it learns color much sooner.
            True adds the change before the tanh. "gated" can also attenuate the input, and so replace a part of it.
        noise_dim: The number of noise entries that the decoder is conditioned on.
        style_dim: The length of the style code that the decoder is conditioned on. The attribute `noise_dim` includes
            this many more entries, which serve as the style code when none is given.
        num_domains: The number of target domains that the decoder is conditioned on. Each call must then give one.
        noise_gain: The scales start at 1 and the shifts at 0, plus this multiple of the output of the MLP that computes
            them. None starts with that output alone.
        mapping_width: The hidden width of that MLP; None for four times `width`.
    """

    up: nn.ModuleList
    to_image: Any

    def __init__(
        self,
        *,
        input_skip: bool | str = False,
        noise_dim: int = 0,
        style_dim: int = 0,
        num_domains: int = 0,
        noise_gain: float | None = 0.2,
        mapping_width: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        for name, count in dict(noise_dim=noise_dim, style_dim=style_dim, num_domains=num_domains).items():
            check_count(f"The generator's {name}", count, minimum=0)
        if input_skip not in (False, True, "gated"):
            raise UserError(f"The generator's input_skip must be True, False or 'gated', not {input_skip!r}.")
        self.noise_dim, self.style_dim, self.num_domains = noise_dim + style_dim, style_dim, num_domains
        self.input_skip, self.noise_gain, self.mapping_width = input_skip, noise_gain, mapping_width

    @abstractmethod
    def encode(self, image: Tensor) -> EncoderStages:
        """Yield the taps of `image`, and return its content. Neither depends on the noise or the condition."""

    @abstractmethod
    def decode(self, content: Sequence[Tensor], stage_styles: Iterator[list[Tensor]]) -> Tensor:
        """Return the input of `to_image`. `stage_styles` yields the extra arguments of each stage of `up`, in order."""

    def build_decoder_stage(self, conv: nn.Module, channels: int, norm_cfg: Cfg | None, act_cfg: Cfg) -> nn.Module:
        """Return `conv` with `channels` outputs, followed by a norm (AdaIN if conditioned) and an activation."""
        return (AdaINConv if self.noise_dim or self.num_domains else ConvNormAct)(conv, channels, norm_cfg, act_cfg)

    def finish_building(self, width: int, init: str | None, init_gain: float) -> None:
        """Build the MLP for the AdaIN layers of `up`, and initialize all weights as `initialize_weights` does."""
        self.style_counts = [len(get_adain_widths(stage)) for stage in self.up]
        self.mapping = None
        if latent_dim := self.noise_dim + self.num_domains:
            hidden_width = self.mapping_width or 4 * width
            self.mapping = NoiseMapping(latent_dim, get_adain_widths(self.up), hidden_width, self.noise_gain)
        initialize_weights(self, init, init_gain)
        if self.input_skip:
            nn.init.zeros_(self.to_image.conv.weight)
            nn.init.zeros_(self.to_image.conv.bias)

    def stages(self, image: Tensor, noise: Tensor | None, condition: Condition | None = None) -> Stages:
        content = yield from self.encode(image)
        yield "output", self._compute_raw_output(content, image, noise, condition or Condition())

    def encode_content(self, image: Tensor, taps: Sequence[str] = ()) -> tuple[list[Tensor], list[Tensor]]:
        """Return the content of `image`, for `decode_content`, and the feature maps named by `taps`."""
        self.check_size(*image.shape[2:])
        content: list[Tensor] = []

        def run_encoder() -> Stages:
            content.extend((yield from self.encode(convert_channels(image, self.in_channels))))
            yield "content", image

        return content, self._collect_taps(run_encoder(), [*taps, "content"])[:-1]

    def decode_content(
        self, content: Sequence[Tensor], image: Tensor, noise: Tensor | None = None, condition: Condition | None = None
    ) -> Translation:
        """Decode the `content` of `image`, which may come from another generator's encoder, as in MUNIT.

        `image` is the base of `input_skip` and of the focus head. If `noise` is None, it is drawn.
        """
        noise = self.draw_noise(image) if noise is None else noise
        condition = self.resolve_condition(image, noise, condition)
        return self._create_translation(image, self._compute_raw_output(content, image, noise, condition))

    def sampler(self, image: Tensor, taps: Sequence[str] = ()) -> Sampler:
        if self.mapping is None:
            return super().sampler(image, taps)
        content, feature_maps = self.encode_content(image, taps)
        return lambda noise, condition=None: self.decode_content(content, image, noise, condition)._replace(
            taps=feature_maps
        )

    def _compute_raw_output(
        self, content: Sequence[Tensor], image: Tensor, noise: Tensor | None, condition: Condition
    ) -> Tensor:
        styles = iter(() if self.mapping is None else self.mapping(self._create_latent(noise, condition)))
        x = self.decode(content, (list(islice(styles, count)) for count in self.style_counts))
        if not self.input_skip:
            return self.to_image(x)
        image = convert_channels(image, self.out_channels)
        return self.to_image(x, image if self.focus is None else self.focus.encode_identity(image))

    def _create_latent(self, noise: Tensor | None, condition: Condition) -> Tensor:
        """Return the MLP's input, (B, noise_dim + num_domains)."""
        parts = []
        if noise is not None and self.noise_dim > self.style_dim:
            parts.append(noise[:, : -self.style_dim] if self.style_dim else noise)
        if condition.style is not None:
            parts.append(condition.style)
        if condition.domain is not None:
            # Scaled so that a one-hot vector has the mean square of the noise.
            parts.append(condition.domain * self.num_domains**0.5)
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
