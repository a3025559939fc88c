"""The generator of MUNIT (Huang et al., 2018, arXiv 1804.04732), UNIT and I2ISA, as their released code builds it."""

from typing import Any

from torch import Tensor, nn

from i2i_zoo.models.blocks.adain import AdaINResidualBlock
from i2i_zoo.models.blocks.conv import Conv, ConvNormAct, TappedConvNormAct
from i2i_zoo.models.blocks.resample import build_upsample_conv
from i2i_zoo.models.blocks.residual import ResidualBlock
from i2i_zoo.models.generators.encoder_decoder import EncoderDecoder
from i2i_zoo.ops.upsampled_conv import convolve_upsampled_5x5
from i2i_zoo.registry import MODELS, Cfg

_DECODER_NORM: Cfg = dict(type="SpatialLayerNorm", munit_variant=True)


@MODELS.register_module()
class MUNITGenerator(EncoderDecoder):
    """MUNIT's generator: a residual content encoder, and a decoder with AdaIN residual blocks. 12.3 M parameters.

    With `style_dim=0` it is UNIT's generator, and with SAGANAttention as `attention` it is I2ISA's.

    Args:
        block: The config of the body's block. It is given `dim`, and must keep its input's shape.
        act_cfg: The activation outside the body.
        upsample: "nearest" for MUNIT's 5x5 convolutions, or "bilinear" or "transposed" for 3x3 ones.
        num_blocks: The number of blocks in the body, and of residual blocks at the start of the decoder.
        norm_cfg: The normalization of the stem and the downsampling stages; None for none.
        padding_mode: The padding of the convolutions outside the body: "reflect", "replicate", "circular" or "zeros".
        style_dim: The length of the style code. The attribute `noise_dim` includes this many more entries, which serve
            as the style code when none is given.
        noise_gain: None starts AdaIN's scales and shifts as the MLP's output alone, as the released code does.
        attention: A block after the decoder's residual blocks; None for none. It is given `dim`.
        init: The weight initialization: "xavier", "normal", "kaiming", or None for PyTorch's default.
    """

    min_body_size = 2

    def __init__(
        self,
        block: Cfg = dict(type="ResidualBlock"),
        act_cfg: Cfg = dict(type="ReLU"),
        upsample: str = "nearest",
        num_blocks: int = 4,
        padding_mode: str = "reflect",
        style_dim: int = 8,
        noise_gain: float | None = None,
        attention: Cfg | None = None,
        init: str | None = "kaiming",
        **kwargs: Any,
    ) -> None:
        # The base class's constructor calls the methods that read these.
        self.padding_mode, self.attention_cfg = padding_mode, attention
        kwargs |= dict(num_blocks=num_blocks, padding_mode=padding_mode, style_dim=style_dim, noise_gain=noise_gain)
        super().__init__(block=block, act_cfg=act_cfg, upsample=upsample, init=init, **kwargs)

    def build_downsample_stage(
        self, in_channels: int, out_channels: int, norm_cfg: Cfg | None, act_cfg: Cfg
    ) -> TappedConvNormAct:
        conv = Conv(in_channels, out_channels, 4, stride=2, padding=1, padding_mode=self.padding_mode)
        return TappedConvNormAct(conv, out_channels, norm_cfg, act_cfg)

    def build_decoder(self, widths: list[int], upsample: str, norm_cfg: Cfg | None, act_cfg: Cfg) -> list[nn.Module]:
        block_class = AdaINResidualBlock if self.noise_dim or self.num_domains else ResidualBlock
        body_width = 2 * widths[0]
        stages: list[nn.Module] = [
            block_class(body_width, act_cfg=act_cfg, padding_mode=self.padding_mode) for _ in self.blocks
        ]
        if self.attention_cfg is not None:
            stages.append(MODELS.build(self.attention_cfg, default_args=dict(dim=body_width)))
        for dim in widths:
            conv = (
                _WideUpsampleConv(2 * dim, dim, self.padding_mode)
                if upsample == "nearest"
                else build_upsample_conv(2 * dim, dim, upsample)
            )
            stages.append(ConvNormAct(conv, dim, _DECODER_NORM, act_cfg))
        return stages


class _WideUpsampleConv(Conv):
    """Nearest-neighbor upsampling by 2, then a 5x5 convolution."""

    def __init__(self, in_channels: int, out_channels: int, padding_mode: str) -> None:
        super().__init__(in_channels, out_channels, 5, padding=2, padding_mode=padding_mode)

    def forward(self, x: Tensor, add_bias: bool = True) -> Tensor:
        return convolve_upsampled_5x5(x, self.weight, self.bias if add_bias else None, self.padding_mode)
