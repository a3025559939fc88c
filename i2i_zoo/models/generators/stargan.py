"""The generator of StarGAN (Choi et al., 2018, arXiv 1711.09020) and of Fixed-Point GAN (arXiv 1908.06965)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from i2i_zoo.errors import UserError, check_count
from i2i_zoo.models.blocks.conv import Conv, TappedConvNormAct, build_same_conv
from i2i_zoo.models.blocks.residual import ResidualBlock
from i2i_zoo.models.generators.base import Generator, Sampler, Stages
from i2i_zoo.models.generators.encoder_decoder import EncoderDecoder
from i2i_zoo.models.init import initialize_weights, remove_conv_biases
from i2i_zoo.registry import MODELS, Cfg
from i2i_zoo.structures.condition import Condition, append_constant_channels

_AFFINE_NORM: Cfg = dict(type="AffineInstanceNorm")


@MODELS.register_module()
class StarGANGenerator(EncoderDecoder):
    """StarGAN's ResNet, without biases, whose input has a constant channel for each domain. 8.4 M parameters.

    Args:
        num_domains: The number of target domains. The method supplies it.
        residual: Return tanh(input + change), as Fixed-Point GAN does. Unlike with `input_skip`, a change of zero is
            not the identity.
        block: The config of the body's block. It is given `dim`, and must keep its input's shape.
        act_cfg: The activation outside the body.
        upsample: "nearest", "bilinear" or "transposed", which has a 4x4 kernel here.
        width: The stem's channels. Each downsampling stage doubles them.
        num_blocks: The number of blocks in the body.
        norm_cfg: The normalization outside the body; None for none. The block has its own.
        padding_mode: The padding of the 7x7 convolutions. With `num_domains` it must be "zeros": any other padding
            keeps the domain's channels constant, and instance norm then removes them.
        init: The weight initialization: "xavier", "normal", "kaiming", or None for PyTorch's default.
        init_gain: The gain of "xavier", or the standard deviation of "normal".
    """

    min_body_size = 2

    def __init__(
        self,
        num_domains: int = 0,
        residual: bool = False,
        block: Cfg = dict(type="ResidualBlock", padding_mode="zeros", norm_cfg=_AFFINE_NORM),
        act_cfg: Cfg = dict(type="ReLU"),
        upsample: str = "transposed",
        width: int = 64,
        num_blocks: int = 6,
        norm_cfg: Cfg | None = _AFFINE_NORM,
        padding_mode: str = "zeros",
        init: str | None = None,
        init_gain: float = 0.02,
        **kwargs: Any,
    ) -> None:
        kwargs |= dict(num_blocks=num_blocks, norm_cfg=norm_cfg, padding_mode=padding_mode, init_gain=init_gain)
        # Without `num_domains`, which the base class would pass to AdaIN.
        super().__init__(width=width, block=block, act_cfg=act_cfg, upsample=upsample, init=init, **kwargs)
        check_count("The generator's num_domains", num_domains, minimum=0)
        if num_domains and padding_mode != "zeros":
            raise UserError(
                f"With padding_mode={padding_mode!r}, StarGANGenerator would ignore the domain. Use 'zeros'."
            )
        if residual and self.input_skip:
            raise UserError("StarGANGenerator takes either residual or input_skip, not both.")
        self.num_domains, self.residual, self.input_skip = num_domains, residual, self.input_skip or residual
        self.stem.conv = build_same_conv(self.in_channels + num_domains, width, 7, padding_mode)
        initialize_weights(self.stem, init, init_gain)
        residual_blocks = [each for each in self.blocks if isinstance(each, ResidualBlock)]
        remove_conv_biases(self.stem, self.down, *residual_blocks, self.up, self.to_image)

    def build_downsample_stage(
        self, in_channels: int, out_channels: int, norm_cfg: Cfg | None, act_cfg: Cfg
    ) -> TappedConvNormAct:
        return TappedConvNormAct(Conv(in_channels, out_channels, 4, 2, padding=1), out_channels, norm_cfg, act_cfg)

    def build_decoder(self, widths: list[int], upsample: str, norm_cfg: Cfg | None, act_cfg: Cfg) -> list[nn.Module]:
        if upsample != "transposed":
            return super().build_decoder(widths, upsample, norm_cfg, act_cfg)
        return [
            self.build_decoder_stage(nn.ConvTranspose2d(2 * dim, dim, 4, 2, 1), dim, norm_cfg, act_cfg)
            for dim in widths
        ]

    def get_input_tap(self, image: Tensor) -> Tensor:
        return image[:, : self.in_channels]

    def stages(self, image: Tensor, noise: Tensor | None, condition: Condition | None = None) -> Stages:
        style, domain = condition or Condition()
        content = yield from self.encode(image if domain is None else append_constant_channels(image, domain))
        yield "output", self._compute_raw_output(content, image, noise, Condition(style))

    def encode_content(self, image: Tensor, taps: Sequence[str] = ()) -> tuple[list[Tensor], list[Tensor]]:
        if self.num_domains:
            raise UserError("StarGANGenerator with num_domains has no content that is independent of the domain.")
        return super().encode_content(image, taps)

    def sampler(self, image: Tensor, taps: Sequence[str] = ()) -> Sampler:
        return Generator.sampler(self, image, taps) if self.num_domains else super().sampler(image, taps)

    def _compute_raw_output(
        self, content: Sequence[Tensor], image: Tensor, noise: Tensor | None, condition: Condition
    ) -> Tensor:
        # `input_skip` adds the atanh of this image before the tanh.
        return super()._compute_raw_output(content, torch.tanh(image) if self.residual else image, noise, condition)
