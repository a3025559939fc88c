"""The generator of Council-GAN (Nizan and Tal, 2020, arXiv 1911.10538), as its released code builds it."""

from typing import Any

from torch import nn

from i2i_zoo.errors import check_count
from i2i_zoo.models.blocks.adain import AdaINConv, AdaINResidualBlock
from i2i_zoo.models.blocks.conv import Conv, ConvNormAct, PointwiseConv, TappedConvNormAct, build_same_conv
from i2i_zoo.models.blocks.resample import build_upsample_conv
from i2i_zoo.models.blocks.to_image import ToImage
from i2i_zoo.models.generators.encoder_decoder import EncoderDecoder
from i2i_zoo.models.heads.focus import FOCUS_HEAD
from i2i_zoo.registry import MODELS, Cfg


@MODELS.register_module()
class CouncilGenerator(EncoderDecoder):
    """Council-GAN's generator: a residual encoder, an AdaIN decoder, and a focus head. 14.6 M parameters.

    Args:
        block: The config of the body's block. It is given `dim`, and must keep its input's shape.
        act_cfg: The activation outside the body.
        upsample: "nearest", "bilinear" or "transposed".
        num_blocks: The number of blocks in the body, and of AdaIN residual blocks at the start of the decoder.
        padding_mode: The padding of the stem's 7x7 convolution.
        noise_dim: The number of noise entries. It may be 0 only with `style_dim` or `num_domains`.
        noise_gain: None starts AdaIN's scales and shifts as the MLP's output alone, as the released code does.
        focus: The config of the focus head; None for none.
        init: The weight initialization: "xavier", "normal", "kaiming", or None for PyTorch's default.
    """

    def __init__(
        self,
        block: Cfg = dict(type="ResidualBlock", padding_mode="zeros"),
        act_cfg: Cfg = dict(type="ReLU"),
        upsample: str = "nearest",
        num_blocks: int = 5,
        padding_mode: str = "zeros",
        noise_dim: int = 64,
        noise_gain: float | None = None,
        focus: Cfg | None = FOCUS_HEAD,
        init: str | None = "kaiming",
        **kwargs: Any,
    ) -> None:
        if not (kwargs.get("style_dim") or kwargs.get("num_domains")):
            check_count("CouncilGenerator's noise_dim", noise_dim)
        kwargs |= dict(num_blocks=num_blocks, padding_mode=padding_mode, noise_dim=noise_dim, noise_gain=noise_gain)
        super().__init__(block=block, act_cfg=act_cfg, upsample=upsample, focus=focus, init=init, **kwargs)

    def build_downsample_stage(
        self, in_channels: int, out_channels: int, norm_cfg: Cfg | None, act_cfg: Cfg
    ) -> TappedConvNormAct:
        conv = Conv(in_channels, out_channels, 4, stride=2, padding=1)
        return TappedConvNormAct(conv, out_channels, norm_cfg, act_cfg)

    def build_decoder(self, widths: list[int], upsample: str, norm_cfg: Cfg | None, act_cfg: Cfg) -> list[nn.Module]:
        stages: list[nn.Module] = [AdaINResidualBlock(2 * widths[0], act_cfg) for _ in self.blocks]
        for dim in widths:
            convs = build_upsample_conv(2 * dim, dim, upsample), build_same_conv(dim, dim, 3)
            stages += [AdaINConv(conv, dim, norm_cfg, act_cfg) for conv in convs]
        return stages + [ConvNormAct(PointwiseConv(dim, dim), dim, None, act_cfg) for _ in range(2)]

    def build_output_layer(self, width: int, padding_mode: str) -> ToImage:
        return ToImage(PointwiseConv(width, self.raw_channels))
