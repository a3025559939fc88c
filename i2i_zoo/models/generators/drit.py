"""The generator of DRIT++ (Lee et al., 2019, arXiv 1905.01270), as its released code builds it."""

from typing import Any

from torch import nn

from i2i_zoo.errors import UserError, check_choice, check_count
from i2i_zoo.models.blocks.adain import NoiseMapping
from i2i_zoo.models.blocks.code_injection import CodeConcatenation, CodeRepetition, FeatureWiseBlock
from i2i_zoo.models.blocks.conv import Conv, ConvNormAct, PointwiseConv, TappedConvNormAct
from i2i_zoo.models.blocks.resample import build_upsample_conv
from i2i_zoo.models.blocks.residual import ResidualBlock
from i2i_zoo.models.blocks.to_image import GatedEdit, ToImage
from i2i_zoo.models.generators.encoder_decoder import EncoderDecoder
from i2i_zoo.models.init import initialize_weights
from i2i_zoo.registry import MODELS, Cfg

_DECODER_NORM: Cfg = dict(type="SpatialLayerNorm")


@MODELS.register_module()
class DRITGenerator(EncoderDecoder):
    """DRIT++'s generator: a residual content encoder, and a decoder that takes an attribute code. 10.5 M parameters.

    Args:
        conditioning: "concat" appends the code to the decoder's feature maps as constant channels. "feature_wise"
            passes it through an MLP into each residual block, which the authors advise when shapes change.
        block: The config of the body's block. It is given `dim`, and must keep its input's shape.
        act_cfg: The activation of the downsampling stages and the decoder.
        upsample: "nearest", "bilinear" or "transposed".
        num_blocks: The number of blocks in the body, and of residual blocks at the start of the decoder.
        norm_cfg: The normalization of the downsampling stages; None for none.
        padding_mode: The padding outside the body and the upsampling: "reflect", "replicate", "circular" or "zeros".
        style_dim: The length of the attribute code. The attribute `noise_dim` includes this many more entries, which
            serve as the code when none is given.
        noise_gain: Must be None, since this decoder has no AdaIN.
        mapping_width: The hidden width of the MLP of "feature_wise"; None for four times `width`.
        init: The weight initialization: "xavier", "normal", "kaiming", or None for PyTorch's default.
    """

    min_body_size = 2
    mapping: Any

    def __init__(
        self,
        conditioning: str = "concat",
        block: Cfg = dict(type="ResidualBlock"),
        act_cfg: Cfg = dict(type="ReLU"),
        upsample: str = "transposed",
        num_blocks: int = 4,
        padding_mode: str = "reflect",
        style_dim: int = 8,
        noise_gain: float | None = None,
        init: str | None = "normal",
        **kwargs: Any,
    ) -> None:
        check_choice("DRITGenerator's conditioning", conditioning, ("concat", "feature_wise"))
        if noise_gain is not None:
            raise UserError(f"DRITGenerator has no AdaIN, so its noise_gain must be None, not {noise_gain}.")
        if not (kwargs.get("noise_dim") or kwargs.get("num_domains")):
            check_count("DRITGenerator's style_dim", style_dim)
        # The base class's constructor calls the methods that read these.
        self.concatenates, self.padding_mode = conditioning == "concat", padding_mode
        kwargs |= dict(num_blocks=num_blocks, padding_mode=padding_mode, style_dim=style_dim, noise_gain=noise_gain)
        super().__init__(block=block, act_cfg=act_cfg, upsample=upsample, init=init, **kwargs)
        self.stem.norm, self.stem.act = nn.Identity(), nn.LeakyReLU()
        # The submodules that the generators of the two directions share under the method DRIT.
        self.shared_module_names = (f"blocks.{num_blocks - 1}", *["up.0"] * self.concatenates)

    def build_downsample_stage(
        self, in_channels: int, out_channels: int, norm_cfg: Cfg | None, act_cfg: Cfg
    ) -> TappedConvNormAct:
        conv = Conv(in_channels, out_channels, 3, stride=2, padding=1, padding_mode=self.padding_mode)
        return TappedConvNormAct(conv, out_channels, norm_cfg, act_cfg)

    def build_decoder(self, widths: list[int], upsample: str, norm_cfg: Cfg | None, act_cfg: Cfg) -> list[nn.Module]:
        channels, stages = 2 * widths[0], list[nn.Module]()

        def append_code() -> None:
            nonlocal channels
            if self.concatenates:
                stages.append(CodeConcatenation())
                channels += self.noise_dim + self.num_domains

        block_class = ResidualBlock if self.concatenates else FeatureWiseBlock
        for index in range(len(self.blocks)):
            stages.append(block_class(channels, padding_mode=self.padding_mode, act_cfg=act_cfg))
            if index == 0:
                append_code()
        for _ in widths:
            append_code()
            conv, channels = build_upsample_conv(channels, channels // 2, upsample), channels // 2
            stages.append(ConvNormAct(conv, channels, _DECODER_NORM, act_cfg))
        append_code()
        self.decoder_channels = channels
        return stages

    def finish_building(self, width: int, init: str | None, init_gain: float) -> None:
        """Build the output layer, which the code may widen, and the mapping to each stage's code. Then initialize."""
        self.to_image = (
            GatedEdit(self.decoder_channels, self.raw_channels, self.padding_mode)
            if self.input_skip == "gated"
            else ToImage(PointwiseConv(self.decoder_channels, self.raw_channels))
        )
        # Before the mapping is built, which keeps PyTorch's initialization.
        initialize_weights(self, init, init_gain)
        if self.input_skip:
            for parameter in self.to_image.parameters():
                nn.init.zeros_(parameter)
        self.style_counts = [int(isinstance(stage, CodeConcatenation | FeatureWiseBlock)) for stage in self.up]
        count, latent_dim = sum(self.style_counts), self.noise_dim + self.num_domains
        if self.concatenates:
            self.mapping = CodeRepetition(count)
        else:
            # NoiseMapping gives two entries for each unit of a width, and a block takes one for each channel.
            widths = [width * self.size_multiple // 2] * count
            self.mapping = NoiseMapping(latent_dim, widths, self.mapping_width or 4 * width, gain=None)
