"""U-Net generators: pix2pix's (Isola et al., 2017, arXiv 1611.07004), or the same decoder on a timm encoder."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from i2i_zoo.errors import UserError, check_count
from i2i_zoo.models.blocks.conv import LEAKY_RELU, Conv, ConvNormAct, TappedConvNormAct, build_same_conv
from i2i_zoo.models.blocks.norm import INSTANCE_NORM
from i2i_zoo.models.blocks.resample import build_upsample_conv
from i2i_zoo.models.blocks.to_image import GatedEdit, ToImage
from i2i_zoo.models.blocks.unet_conv import UNetDownConv, UNetUpConv
from i2i_zoo.models.generators.modulated import EncoderStages, ModulatedGenerator
from i2i_zoo.models.generators.timm_encoder import TimmEncoder
from i2i_zoo.registry import MODELS, Cfg

_PIX2PIX_LAYER_COUNT = 8


@MODELS.register_module()
class UNetGenerator(ModulatedGenerator):
    """A U-Net: pix2pix's, with 54.4 M parameters, or one on any timm encoder.

    Its taps are `input`, and `down1` onwards for the encoder's feature maps. Each resolution that a timm encoder lacks,
    such as all below a ViT's patch size, gets a skip connection from a small convolutional stem.

    Args:
        encoder: The name of a timm model; None for pix2pix's strided convolutions.
        encoder_layers: The indices of timm's feature levels to use; None for its default ones.
        encoder_pretrained: Start from timm's weights, which are downloaded once and then stored in checkpoints. The
            encoder's batch norms then keep their pretrained statistics.
        encoder_weights: A local file to load instead of the download.
        freeze_encoder: Train only the stem and the decoder.
        num_layers: The number of encoder levels. Without `encoder` each downsamples by 2, so image sides must be
            multiples of 2 ** num_layers, and None is pix2pix's 8. With `encoder`, its first levels are used.
        width: The channels at half resolution. They double at each lower resolution, up to 8 times `width`, or 4 times
            with `encoder`.
        upsample: "transposed", "nearest" or "bilinear". None is "transposed" without `encoder`, and "nearest" with it.
        norm_cfg: The normalization outside a timm encoder; None for none.
        act_cfg: The decoder's activation.
        dropout: The dropout probability, in training, after the decoder stages at 1/32 resolution and below, except the
            innermost. pix2pix uses 0.5.
        init: The weight initialization outside a timm encoder: "xavier", "normal", "kaiming", or None for PyTorch's.
        init_gain: The gain of "xavier", or the standard deviation of "normal".
    """

    def __init__(
        self,
        encoder: str | None = None,
        encoder_layers: Sequence[int] | None = None,
        encoder_pretrained: bool = True,
        encoder_weights: str | None = None,
        freeze_encoder: bool = False,
        num_layers: int | None = None,
        width: int = 64,
        upsample: str | None = None,
        norm_cfg: Cfg | None = INSTANCE_NORM,
        act_cfg: Cfg = dict(type="ReLU"),
        dropout: float = 0.0,
        init: str | None = "normal",
        init_gain: float = 0.02,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_count("The generator's width", width)
        if num_layers is not None:
            check_count("The generator's num_layers", num_layers, minimum=2 if encoder is None else 1)
        if encoder is None and (encoder_layers is not None or encoder_weights is not None or freeze_encoder):
            raise UserError("encoder_layers, encoder_weights and freeze_encoder need `encoder`, a timm model's name.")
        if encoder_layers is not None and num_layers is not None:
            raise UserError("UNetGenerator takes encoder_layers or num_layers, not both. Set one of them to None.")
        self.width, self.max_width = width, width * (8 if encoder is None else 4)

        self.encoder = None
        self.down, self.stem = nn.ModuleList(), nn.ModuleList()
        if encoder is None:
            # The downsampling factor and the channels of each feature map of the content.
            levels = self._build_plain_encoder(num_layers or _PIX2PIX_LAYER_COUNT, norm_cfg)
            tap_widths = [channels for _, channels in levels]
        else:
            layers = encoder_layers if num_layers is None else list(range(num_layers))
            self.encoder = TimmEncoder(
                encoder, self.in_channels, layers, encoder_pretrained, encoder_weights, freeze_encoder
            )
            tap_widths = self.encoder.channels
            levels = self._build_stem(min(self.encoder.reductions), norm_cfg)
            levels += zip(self.encoder.reductions, tap_widths, strict=True)
        self.reductions = [reduction for reduction, _ in levels]
        self.size_multiple = max(self.reductions)
        self.min_size = max(self.size_multiple, 1 if self.encoder is None else self.encoder.min_input_size)

        upsample = upsample or ("transposed" if encoder is None else "nearest")
        self._build_decoder(levels, upsample, norm_cfg, act_cfg)
        self._set_dropout(dropout)
        self.finish_building(width, init, init_gain)
        self.tap_channels = dict(input=self.in_channels) | {f"down{n}": dim for n, dim in enumerate(tap_widths, 1)}
        # Five taps, as in CUT. Deeper levels have too few positions for PatchNCE.
        self.default_taps = tuple(self.tap_channels)[:5]

    def _get_width(self, reduction: int) -> int:
        """Return the channels of this network's own layers at 1 / `reduction` of the input's resolution."""
        return max(min(self.width * reduction // 2, self.max_width), 1)

    def _build_plain_encoder(self, layer_count: int, norm_cfg: Cfg | None) -> list[tuple[int, int]]:
        levels, in_channels = [], self.in_channels
        for index in range(layer_count):
            channels = self._get_width(2 ** (index + 1))
            # The outermost layer must keep absolute colors, and the innermost may have a single position.
            layer_norm_cfg = norm_cfg if 0 < index < layer_count - 1 else None
            conv = UNetDownConv(in_channels, channels)
            self.down.append(TappedConvNormAct(conv, channels, layer_norm_cfg, LEAKY_RELU))
            levels.append((2 ** (index + 1), in_channels := channels))
        return levels

    def _build_stem(self, encoder_reduction: int, norm_cfg: Cfg | None) -> list[tuple[int, int]]:
        levels, in_channels = [], self.in_channels
        for index in range(encoder_reduction.bit_length() - 1):
            channels = self._get_width(2**index)
            conv = Conv(in_channels, channels, 3, stride=2 if index else 1, padding=1)
            self.stem.append(ConvNormAct(conv, channels, norm_cfg if index else None, LEAKY_RELU))
            levels.append((2**index, in_channels := channels))
        return levels

    def _build_decoder(self, levels: list[tuple[int, int]], upsample: str, norm_cfg: Cfg | None, act_cfg: Cfg) -> None:
        def count_skip_channels(reduction: int) -> int:
            return sum(channels for level_reduction, channels in levels if level_reduction == reduction)

        def build_conv(in_channels: int, out_channels: int) -> Any:
            if upsample == "transposed":
                return UNetUpConv(in_channels, out_channels)
            return build_upsample_conv(in_channels, out_channels, upsample)

        # pix2pix's last upsampling is its output layer.
        is_pix2pix = self.encoder is None and upsample == "transposed" and self.input_skip != "gated"
        self.up = nn.ModuleList()
        reduction, channels = self.size_multiple, count_skip_channels(self.size_multiple)
        while reduction > (2 if is_pix2pix else 1):
            reduction //= 2
            width = self._get_width(reduction)
            self.up.append(self.build_decoder_stage(build_conv(channels, width), width, norm_cfg, act_cfg))
            channels = width + count_skip_channels(reduction)
        if not self.up:
            raise UserError("UNetGenerator's encoder needs a level that downsamples. Use more of its levels.")
        if self.input_skip == "gated":
            self.to_image = GatedEdit(channels, self.raw_channels, "zeros")
        elif is_pix2pix:
            self.to_image = ToImage(build_conv(channels, self.raw_channels))
        else:
            self.to_image = ToImage(build_same_conv(channels, self.raw_channels, 3))

    def _set_dropout(self, probability: float) -> None:
        if not 0 <= probability < 1:
            raise UserError(f"UNetGenerator's dropout must be at least 0 and below 1, not {probability}.")
        self.dropout = probability
        self.dropout_stages = tuple(i for i in range(1, len(self.up)) if probability and self.size_multiple >> i >= 32)
        if probability and not self.dropout_stages:
            raise UserError("UNetGenerator's dropout needs an encoder that downsamples by 64 or more. Set it to 0.")

    def check_size(self, height: int, width: int) -> None:
        try:
            super().check_size(height, width)
        except UserError as error:
            raise UserError(f"{error} A smaller model.generator.num_layers accepts more sizes.") from None

    def encode(self, image: Tensor) -> EncoderStages:
        yield "input", image
        x, content = image, []
        if self.encoder is None:
            for number, stage in enumerate(self.down, 1):
                x, tap = stage(x)
                yield f"down{number}", tap
                # pix2pix applies a ReLU to each skip connection.
                content.append(x.relu())
            return content
        feature_maps = self.encoder(image)
        for number, feature_map in enumerate(feature_maps, 1):
            yield f"down{number}", feature_map
        for stage in self.stem:
            x = stage(x)
            content.append(x)
        return content + feature_maps

    def decode(self, content: Sequence[Tensor], stage_styles: Iterator[list[Tensor]]) -> Tensor:
        def concatenate_skips(reduction: int, *decoded: Tensor) -> Tensor:
            skips = [
                x for x, level_reduction in zip(content, self.reductions, strict=True) if level_reduction == reduction
            ]
            dtype = (decoded or skips)[0].dtype
            return torch.cat([*(skip.to(dtype) for skip in skips), *decoded], dim=1)

        x = concatenate_skips(self.size_multiple)
        for index, (stage, styles) in enumerate(zip(self.up, stage_styles, strict=True)):
            x = stage(x, *styles)
            if index in self.dropout_stages:
                x = nn.functional.dropout(x, self.dropout, self.training)
            x = concatenate_skips(self.size_multiple >> (index + 1), x)
        return x
