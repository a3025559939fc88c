"""The ResNet generators of CUT (Park et al., 2020, arXiv 2007.15651) and CycleGAN (Zhu et al., 2017)."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from i2i_zoo.models.blocks.conv import TappedConvNormAct, build_same_conv
from i2i_zoo.models.blocks.resample import BlurDown
from i2i_zoo.models.generators.encoder_decoder import EncoderDecoder
from i2i_zoo.registry import MODELS, Cfg


@MODELS.register_module()
class ResNetGenerator(EncoderDecoder):
    """CUT's generator: antialiased resampling around a body of residual blocks. 11.4 M parameters.

    Args:
        block: The config of the body's block. It is given `dim`, and must keep its input's shape.
        act_cfg: The activation outside the body.
        upsample: "nearest", "bilinear" or "transposed".
    """

    min_body_size = 2

    def __init__(
        self,
        block: Cfg = dict(type="ResidualBlock"),
        act_cfg: Cfg = dict(type="ReLU"),
        upsample: str = "bilinear",
        **kwargs: Any,
    ) -> None:
        super().__init__(block=block, act_cfg=act_cfg, upsample=upsample, **kwargs)

    def build_downsample_stage(
        self, in_channels: int, out_channels: int, norm_cfg: Cfg | None, act_cfg: Cfg
    ) -> TappedConvNormAct:
        conv = build_same_conv(in_channels, out_channels, 3)
        return TappedConvNormAct(conv, out_channels, norm_cfg, act_cfg, BlurDown(out_channels))

    def get_input_tap(self, image: Tensor) -> Tensor:
        # CUT samples the image after the stem has padded it.
        return F.pad(image, (3, 3, 3, 3), mode="reflect")


@MODELS.register_module()
class CycleGANGenerator(EncoderDecoder):
    """CycleGAN's form of the ResNet generator, with strided and transposed convolutions. 11.4 M parameters.

    Args:
        block: The config of the body's block. It is given `dim`, and must keep its input's shape.
        act_cfg: The activation outside the body.
        upsample: "nearest", "bilinear" or "transposed".
        init: The weight initialization: "xavier", "normal", "kaiming", or None for PyTorch's default.
    """

    min_body_size = 2

    def __init__(
        self,
        block: Cfg = dict(type="ResidualBlock"),
        act_cfg: Cfg = dict(type="ReLU"),
        upsample: str = "transposed",
        init: str | None = "normal",
        **kwargs: Any,
    ) -> None:
        super().__init__(block=block, act_cfg=act_cfg, upsample=upsample, init=init, **kwargs)
