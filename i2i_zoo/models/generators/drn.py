"""DRN-D-22 for segmentation (Yu et al., 2017, arXiv 1705.09914). Its `state_dict` keys are the official ones."""

import re
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from i2i_zoo.errors import UserError, check_count
from i2i_zoo.models.generators.base import Generator, Stages
from i2i_zoo.ops.precision import disable_autocast, upcast_to_float32
from i2i_zoo.registry import MODELS
from i2i_zoo.structures.cityscapes import get_palette
from i2i_zoo.structures.pixels import convert_channels, normalize_pixels
from i2i_zoo.utils.pretrained import fetch_weights, skip_pretrained_download

# The channel statistics of Cityscapes' photographs, in [0, 1].
_MEAN, _STD = (0.290101, 0.328081, 0.286964), (0.182954, 0.186566, 0.184475)
_ADVICE = "Give a local copy with --cfg-options model.generator.imagenet_weights=FILE, or skip it with =None."


def _build_conv_stage(
    in_channels: int, out_channels: int, size: int = 3, stride: int = 1, dilation: int = 1
) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, size, stride, size // 2 * dilation, dilation, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels), nn.ReLU())


class _Shortcut(nn.Conv2d):
    """A strided 1x1 convolution by slicing. With few channels-last channels, oneDNN's gradient writes out of bounds."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__(in_channels, out_channels, 1, bias=False)
        self.slice_step = stride

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x[..., :: self.slice_step, :: self.slice_step])


def _build_residual_stage(in_channels: int, stride: int = 1, dilation: int = 1) -> nn.Sequential:
    from timm.models.resnet import BasicBlock  # Importing timm takes a second.

    out_channels = 2 * in_channels
    shortcut = nn.Sequential(_Shortcut(in_channels, out_channels, stride), nn.BatchNorm2d(out_channels))
    first = BasicBlock(in_channels, out_channels, stride, shortcut, dilation=dilation)
    return nn.Sequential(first, BasicBlock(out_channels, out_channels, dilation=dilation))


@MODELS.register_module()
class DRNSegmenter(Generator):
    """Translates a street scene to its Cityscapes label map. Its one tap is `logits`, (B, 19, H, W).

    Args:
        width: The first stage's channels.
        imagenet_weights: The URL or file of the official ImageNet classifier, which initializes the backbone.
    """

    size_multiple = 8
    default_taps = ("logits",)
    palette: Tensor
    statistics: Tensor
    bilinear_kernel: Tensor

    def __init__(self, width: int = 16, imagenet_weights: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_count("DRNSegmenter's width", width)
        self.base = nn.ModuleList(
            [
                *(
                    _build_conv_stage(3, width, 7),
                    _build_conv_stage(width, width),
                    _build_conv_stage(width, 2 * width, stride=2),
                ),
                *(_build_residual_stage(2 * width, stride=2), _build_residual_stage(4 * width, stride=2)),
                *(_build_residual_stage(8 * width, dilation=2), _build_residual_stage(16 * width, dilation=4)),
                *(_build_conv_stage(32 * width, 32 * width, dilation=2), _build_conv_stage(32 * width, 32 * width)),
            ]
        )
        palette = get_palette()
        self.seg = nn.Conv2d(32 * width, len(palette), 1)
        self.tap_channels = dict(logits=len(palette))
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out")
        nn.init.zeros_(self.seg.get_parameter("bias"))
        ramp = 1 - (torch.arange(16) - 7.5).abs() / 8
        self.register_buffer("bilinear_kernel", torch.outer(ramp, ramp).repeat(len(palette), 1, 1, 1), persistent=False)
        self.register_buffer("palette", palette, persistent=False)
        self.register_buffer("statistics", torch.tensor([_MEAN, _STD])[..., None, None], persistent=False)
        if imagenet_weights is not None and not skip_pretrained_download.get():
            self.load_official_weights(fetch_weights(imagenet_weights, _ADVICE), imagenet_weights, backbone_only=True)

    def stages(self, image: Tensor, noise: Tensor | None) -> Stages:  # type: ignore[override]
        mean, std = self.statistics
        x = ((convert_channels(image, 3) + 1) / 2 - mean) / std
        for stage in self.base:
            x = stage(x)
        x = upcast_to_float32(self.seg(x))
        with disable_autocast(x):
            # Bilinear upsampling with zero padding, as in the official code.
            logits = F.conv_transpose2d(x, self.bilinear_kernel, stride=8, padding=4, groups=len(self.bilinear_kernel))
        yield "logits", logits
        yield "output", normalize_pixels(self.palette, image.dtype)[logits.argmax(1)].permute(0, 3, 1, 2)

    def load_official_weights(self, saved: Any, name: str, backbone_only: bool = False) -> None:
        """Load weights that the official code saved.

        Args:
            saved: The file's contents: a `state_dict` or a training checkpoint.
            name: The file's name, for error messages.
            backbone_only: The file is the ImageNet classifier, which has no segmentation layer.
        """
        state = saved.get("state_dict", saved) if isinstance(saved, Mapping) else {}
        state = {re.sub(r"^layer", "base.", str(key).removeprefix("module.")): value for key, value in state.items()}
        model_state = self.state_dict()
        # The earliest official files predate `num_batches_tracked`.
        expected_keys = [
            key for key in model_state if "num_batches" not in key and not (backbone_only and key.startswith("seg."))
        ]
        mismatched_keys = [
            key for key in expected_keys if getattr(state.get(key), "shape", None) != model_state[key].shape
        ]
        mismatched_keys += [key for key in state if key.startswith("base.") and key not in model_state]
        if mismatched_keys:
            network = "DRN-D-22" if backbone_only else "DRN-D-22 segmenter"
            raise UserError(f"'{name}' is not a {network}: {mismatched_keys[0]} does not fit.")
        self.load_state_dict(model_state | {key: state[key] for key in expected_keys})
