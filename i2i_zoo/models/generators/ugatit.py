"""The generator of U-GAT-IT (Kim et al., 2020, arXiv 1907.10830), as its released PyTorch code builds it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from i2i_zoo.errors import check_count
from i2i_zoo.models.blocks.adalin import AdaLINResidualBlock
from i2i_zoo.models.blocks.cam import CAMAttention
from i2i_zoo.models.blocks.conv import Conv, TappedConvNormAct
from i2i_zoo.models.blocks.resample import UpsampleConv, build_upsample_conv
from i2i_zoo.models.blocks.residual import ResidualBlock
from i2i_zoo.models.generators.encoder_decoder import EncoderDecoder
from i2i_zoo.models.init import initialize_weights, remove_conv_biases
from i2i_zoo.ops.precision import upcast_to_float32
from i2i_zoo.ops.resample import pad_feature_map
from i2i_zoo.registry import MODELS, Cfg

# At the default width, this is a linear layer of 1.07 billion weights.
_MAX_STYLE_GRID_SIZE = 128


@MODELS.register_module()
class UGATITGenerator(EncoderDecoder):
    """U-GAT-IT's generator: a residual encoder, CAM attention, and an AdaLIN decoder. 10.6 M parameters if light.

    `cam.classifier` computes the CAM logits from the tap that the attribute `cam_tap` names.

    Args:
        block: The config of the encoder's block. It is given `dim`, and must keep its input's shape.
        act_cfg: The activation outside the encoder's blocks.
        upsample: "nearest", "bilinear" or "transposed".
        num_blocks: The number of blocks in the encoder, and of AdaLIN residual blocks in the decoder.
        upsample_norm_cfg: The normalization of the upsampling stages; None for none.
        style_grid_size: None computes AdaLIN's style from the mean of the attended feature map: the light form. A
            number flattens that map at this height and width: the full form, which has 64 for images of 256 pixels,
            and then 279.0 M parameters. A map of another size is resized bilinearly for this purpose alone.
        init: The weight initialization: "xavier", "normal", "kaiming", or None for PyTorch's default.
        init_gain: The gain of "xavier", or the standard deviation of "normal".
    """

    min_body_size = 2

    def __init__(
        self,
        block: Cfg = dict(type="ResidualBlock"),
        act_cfg: Cfg = dict(type="ReLU"),
        upsample: str = "nearest",
        num_blocks: int = 4,
        upsample_norm_cfg: Cfg | None = dict(type="LayerInstanceNorm"),
        style_grid_size: int | None = None,
        init: str | None = None,
        init_gain: float = 0.02,
        **kwargs: Any,
    ) -> None:
        if style_grid_size is not None:
            check_count("UGATITGenerator's style_grid_size", style_grid_size, maximum=_MAX_STYLE_GRID_SIZE)
        self.upsample_norm_cfg = upsample_norm_cfg
        kwargs |= dict(num_blocks=num_blocks, init=init, init_gain=init_gain)
        super().__init__(block=block, act_cfg=act_cfg, upsample=upsample, **kwargs)
        self.cam_tap = f"block{num_blocks}"
        dim = self.tap_channels[self.cam_tap]
        self.cam = CAMAttention(dim, act_cfg)
        self.style_mlp = _StyleMLP(dim, style_grid_size)
        self.adalin_blocks = nn.ModuleList(AdaLINResidualBlock(dim, act_cfg) for _ in range(num_blocks))
        initialize_weights(nn.ModuleList([self.cam, self.style_mlp, self.adalin_blocks]), init, init_gain)

        residual_blocks = [each for each in self.blocks if type(each) is ResidualBlock]
        remove_conv_biases(self.stem, self.down, *residual_blocks, self.adalin_blocks, self.up, self.to_image)

    def build_downsample_stage(
        self, in_channels: int, out_channels: int, norm_cfg: Cfg | None, act_cfg: Cfg
    ) -> TappedConvNormAct:
        conv = Conv(in_channels, out_channels, 3, stride=2, padding=1, padding_mode="reflect")
        return TappedConvNormAct(conv, out_channels, norm_cfg, act_cfg)

    def build_decoder(self, widths: list[int], upsample: str, norm_cfg: Cfg | None, act_cfg: Cfg) -> list[nn.Module]:
        build_conv = _ReflectedUpsampleConv if upsample == "nearest" else build_upsample_conv
        return [
            self.build_decoder_stage(build_conv(2 * dim, dim, upsample), dim, self.upsample_norm_cfg, act_cfg)
            for dim in widths
        ]

    def decode(self, content: Sequence[Tensor], stage_styles: Iterator[list[Tensor]]) -> Tensor:
        x = self.cam(content[0])
        style = self.style_mlp(x)
        for block in self.adalin_blocks:
            x = block(upcast_to_float32(x), style)
        return super().decode([x], stage_styles)


class _ReflectedUpsampleConv(UpsampleConv):
    """Nearest-neighbor upsampling by 2, then a reflection-padded 3x3 convolution.

    Reflecting the upsampled map by one pixel equals replicating the input's border, so the base's tuned form applies.
    """

    def forward(self, x: Tensor, add_bias: bool = True) -> Tensor:
        return super().forward(pad_feature_map(x, 1, "replicate"), add_bias)[..., 2:-2, 2:-2]


class _StyleMLP(nn.Module):
    """Maps an (N, dim, H, W) feature map to AdaLIN's style, (N, 2 * dim). `grid_size` is `style_grid_size`.

    Attributes:
        context_fn: If set, it is called instead of `context`. Tiles share their style through it.
    """

    context_fn: Callable[[Tensor], Tensor] | None = None

    def __init__(self, dim: int, grid_size: int | None) -> None:
        super().__init__()
        self.grid_size = grid_size
        self.layers = nn.Sequential(
            nn.Linear(dim * (grid_size or 1) ** 2, dim, bias=False),
            nn.ReLU(),
            nn.Linear(dim, dim, bias=False),
            nn.ReLU(),
            nn.Linear(dim, 2 * dim, bias=False),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.context(x) if self.context_fn is None else self.context_fn(x)

    def context(self, x: Tensor) -> Tensor:
        """Return the style of `x`."""
        if self.grid_size is None:
            return self.layers(x.mean((2, 3)))
        # At the size of the grid this is the identity, so an exported graph needs no branch.
        return self.layers(F.interpolate(x, (self.grid_size, self.grid_size), mode="bilinear").flatten(1))
