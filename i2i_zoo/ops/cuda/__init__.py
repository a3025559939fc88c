"""Triton kernels for channels-last maps. Each computes in float32 and sums in a fixed order."""

from i2i_zoo.ops.cuda.depthwise import convolve_depthwise
from i2i_zoo.ops.cuda.dpsa import attend_pruned, supports_pruned_attention
from i2i_zoo.ops.cuda.image_conv import convolve_image, supports_image_conv
from i2i_zoo.ops.cuda.instance_norm import activate_biased, activate_normalized
from i2i_zoo.ops.cuda.layer_norm import normalize_tokens, supports_token_norm
from i2i_zoo.ops.cuda.resample import resample_map

__all__ = [
    "activate_biased",
    "activate_normalized",
    "attend_pruned",
    "convolve_depthwise",
    "convolve_image",
    "normalize_tokens",
    "resample_map",
    "supports_image_conv",
    "supports_pruned_attention",
    "supports_token_norm",
]
