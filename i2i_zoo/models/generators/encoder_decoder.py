"""The architecture that the generators of ITTR, CUT, CycleGAN and Council-GAN share."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from i2i_zoo.errors import UserError, check_count
from i2i_zoo.models.blocks.conv import Conv, ConvNormAct, TappedConvNormAct, build_same_conv
from i2i_zoo.models.blocks.norm import INSTANCE_NORM
from i2i_zoo.models.blocks.resample import build_upsample_conv
from i2i_zoo.models.blocks.to_image import GatedEdit, ToImage
from i2i_zoo.models.generators.modulated import EncoderStages, ModulatedGenerator
from i2i_zoo.models.init import mark_loaded_modules
from i2i_zoo.ops.precision import upcast_to_float32
from i2i_zoo.registry import MODELS, Cfg


class EncoderDecoder(ModulatedGenerator):
    """A 7x7 stem, downsampling stages, a body of identical blocks, upsampling stages, and an output convolution.

    Its taps are `input`, `down1` onwards (those convolutions' outputs, before their norms), and `block1` onwards.

    Args:
        block: The config of the body's block. It is given `dim`, and must keep its input's shape.
        act_cfg: The activation outside the body. The block has its own.
        upsample: "nearest", "bilinear" or "transposed".
        width: The stem's channels. Each downsampling stage doubles them.
        num_blocks: The number of blocks in the body.
        num_downsamples: The number of stages that downsample by 2, and of those that upsample.
        norm_cfg: The normalization outside the body; None for none. The block has its own.
        padding_mode: The padding of the 7x7 convolutions: "reflect", "replicate", "circular" or "zeros".
        guide: A module, such as BackboneGuide, that is given `dim`, and adds features of the input image to the body
            after the first block. The default taps then end with that block.
        init: The weight initialization: "xavier", "normal", "kaiming", or None for PyTorch's default.
        init_gain: The gain of "xavier", or the standard deviation of "normal".
    """

    # The minimum height and width of the body's feature maps.
    min_body_size = 1

    def __init__(
        self,
        *,
        block: Cfg,
        act_cfg: Cfg,
        upsample: str,
        width: int = 64,
        num_blocks: int = 9,
        num_downsamples: int = 2,
        norm_cfg: Cfg | None = INSTANCE_NORM,
        padding_mode: str = "reflect",
        guide: Cfg | None = None,
        init: str | None = "xavier",
        init_gain: float = 0.02,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_count("The generator's width", width)
        check_count("The generator's num_blocks", num_blocks)
        check_count("The generator's num_downsamples", num_downsamples, maximum=5)
        self.size_multiple = 2**num_downsamples
        # Reflection padding of a 7x7 convolution needs 4 pixels.
        self.min_size = max(self.min_body_size * self.size_multiple, 4)
        stage_widths, body_width = [width * 2**index for index in range(num_downsamples)], width * self.size_multiple
        self.stem = ConvNormAct(build_same_conv(self.in_channels, width, 7, padding_mode), width, norm_cfg, act_cfg)
        self.down = nn.ModuleList(self.build_downsample_stage(dim, 2 * dim, norm_cfg, act_cfg) for dim in stage_widths)
        with mark_loaded_modules():
            blocks = [MODELS.build(block, default_args=dict(dim=body_width)) for _ in range(num_blocks)]
        self.blocks = nn.ModuleList(blocks)
        self.guide = None if guide is None else MODELS.build(guide, default_args=dict(dim=body_width))
        self.up = nn.ModuleList(self.build_decoder(stage_widths[::-1], upsample, norm_cfg, act_cfg))
        self.to_image = (
            GatedEdit(width, self.raw_channels, padding_mode)
            if self.input_skip == "gated"
            else self.build_output_layer(width, padding_mode)
        )
        self.finish_building(width, init, init_gain)

        outer_taps = dict(input=self.in_channels) | {f"down{n}": 2 * dim for n, dim in enumerate(stage_widths, 1)}
        self.tap_channels = outer_taps | {f"block{number}": body_width for number in range(1, num_blocks + 1)}
        # CUT's choice for nine blocks: the first and the middle one.
        middle_number = num_blocks // 2 + 1 if guide is None else 1
        self.default_taps = tuple(dict.fromkeys([*outer_taps, "block1", f"block{middle_number}"]))

    def build_downsample_stage(
        self, in_channels: int, out_channels: int, norm_cfg: Cfg | None, act_cfg: Cfg
    ) -> TappedConvNormAct:
        """Return a stage from (B, in_channels, H, W) to (B, out_channels, H / 2, W / 2)."""
        conv = Conv(in_channels, out_channels, 3, stride=2, padding=1)
        return TappedConvNormAct(conv, out_channels, norm_cfg, act_cfg)

    def build_decoder(self, widths: list[int], upsample: str, norm_cfg: Cfg | None, act_cfg: Cfg) -> list[nn.Module]:
        """Return the stages after the body. `widths` has the channels after each upsampling."""
        return [
            self.build_decoder_stage(build_upsample_conv(2 * dim, dim, upsample), dim, norm_cfg, act_cfg)
            for dim in widths
        ]

    def build_output_layer(self, width: int, padding_mode: str) -> ToImage:
        """Return the layer from (B, width, H, W) to (B, raw_channels, H, W) in [-1, 1]."""
        return ToImage(build_same_conv(width, self.raw_channels, 7, padding_mode))

    def get_input_tap(self, image: Tensor) -> Tensor:
        """Return the tap named `input`."""
        return image

    def encode(self, image: Tensor) -> EncoderStages:
        yield "input", self.get_input_tap(image)
        x = self.stem(image)
        for number, stage in enumerate(self.down, 1):
            x, tap = stage(x)
            yield f"down{number}", tap
        for number, block in enumerate(self.blocks, 1):
            # The residual stream stays in float32, because bfloat16 would round away a block's small update.
            x, shape = block(upcast_to_float32(x)), x.shape
            if x.shape != shape:
                name = type(block).__name__
                raise UserError(f"A block must keep its input's shape, but {name} mapped {[*shape]} to {[*x.shape]}.")
            yield f"block{number}", x
            if number == 1 and self.guide is not None:
                x = self.guide(x, image)
        return [x]

    def decode(self, content: Sequence[Tensor], stage_styles: Iterator[list[Tensor]]) -> Tensor:
        (x,) = content
        for stage, styles in zip(self.up, stage_styles, strict=True):
            x = stage(x, *styles)
        return x
