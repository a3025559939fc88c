"""ITTR (Zheng et al., 2022, arXiv 2203.16015), equations 6 to 8."""

from typing import Any

from i2i_zoo.models.generators.encoder_decoder import EncoderDecoder
from i2i_zoo.registry import MODELS, Cfg


@MODELS.register_module()
class ITTRGenerator(EncoderDecoder):
    """ITTR: strided convolutions around a body of hybrid perception blocks. 8.5 M parameters.

    Args:
        block: The config of the body's block. It is given `dim`, and must keep its input's shape.
        act_cfg: The activation outside the body.
        upsample: "nearest", "bilinear" or "transposed".
    """

    def __init__(
        self,
        block: Cfg = dict(type="HybridPerceptionBlock"),
        act_cfg: Cfg = dict(type="GELU"),
        upsample: str = "nearest",
        **kwargs: Any,
    ) -> None:
        super().__init__(block=block, act_cfg=act_cfg, upsample=upsample, **kwargs)
