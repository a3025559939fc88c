"""Grad-CAM and DPSA's token selection for one image, (1, C, H, W) in [-1, 1], of a size that the generator accepts."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from matplotlib import colormaps
from torch import Tensor

from i2i_zoo.errors import check_choice
from i2i_zoo.models import DPSA, Generator, TokenSparseAttention
from i2i_zoo.structures.pixels import convert_channels, denormalize_pixels
from i2i_zoo.utils.attributes import override_attribute


class AttentionMaps(NamedTuple):
    """The result of `compute_attention_maps`.

    Attributes:
        output: The translation, (1, C, H, W) in [-1, 1].
        grad_cams: For each tap, its Grad-CAM, (h, w) in [0, 1].
        selections: For each DPSA by module name, (heads, h, w): 2 for a selected token, 1 for any other token in a
            selected row or column, and 0 elsewhere.
    """

    output: Tensor
    grad_cams: dict[str, Tensor]
    selections: dict[str, Tensor]


def compute_attention_maps(generator: Generator, image: Tensor, taps: Sequence[str] = ()) -> AttentionMaps:
    """Run `generator` once on `image`, with the noise of seed 0, and return its output and attention maps.

    Grad-CAM (Selvaraju et al., 2017) is of the mean squared difference between output and input. `taps` defaults to the
    first three blocks or, if the generator has none, to its `default_taps`.
    """
    taps = taps or [name for name in generator.tap_channels if name.startswith("block")][:3] or generator.default_taps
    for name in taps:
        check_choice("tap", name, generator.tap_channels)
    selections: dict[str, Tensor] = {}

    def record_selection(name: str, layer: DPSA, token_indices: Tensor, height: int, width: int) -> None:
        selected = token_indices.new_zeros(layer.num_heads, height * width).scatter(1, token_indices[0], 1)
        selected = selected.view(-1, height, width)
        lines = selected.amax(1, keepdim=True) | selected.amax(2, keepdim=True)
        selections[name] = selected + (selected if isinstance(layer, TokenSparseAttention) else lines)

    with ExitStack() as stack:
        for name, layer in generator.named_modules():
            if isinstance(layer, DPSA):
                stack.enter_context(override_attribute(layer, "selection_hook", partial(record_selection, name, layer)))
        noise = generator.create_seeded_noise([0], image)
        output, _, feature_maps = generator.run(image.clone().requires_grad_(), noise, taps)
    change = (output - convert_channels(image, output.shape[1])).square().mean()
    grad_cams = {}
    for name, features, gradient in zip(taps, feature_maps, torch.autograd.grad(change, feature_maps), strict=True):
        cam = (gradient.mean((2, 3), keepdim=True) * features.detach()).sum(1)[0].relu()
        grad_cams[name] = cam / cam.max().clamp(min=torch.finfo(cam.dtype).tiny)
    return AttentionMaps(output.detach(), grad_cams, selections)


def overlay_heatmap(image: Tensor, heatmap: Tensor) -> Tensor:
    """Return (3, H, W) uint8 pixels of `image` blended with the (h, w) `heatmap`, from blue at 0 to red at 1."""
    heatmap = F.interpolate(heatmap[None, None], image.shape[2:], mode="bilinear")[0, 0]
    colors = torch.from_numpy(colormaps["turbo"](heatmap.cpu().numpy())[..., :3]).permute(2, 0, 1)
    return denormalize_pixels(0.4 * convert_channels(image, 1)[0].cpu() + 0.6 * (2 * colors - 1))


def overlay_tokens(image: Tensor, selection: Tensor) -> Tensor:
    """Return (3, H, W) uint8 pixels of `image`, dark where one head's (h, w) `selection` is 0 and yellow at 2."""
    selection = F.interpolate(selection[None, None].float(), image.shape[2:], mode="nearest-exact")[0]
    rgb = convert_channels(image, 3)[0]
    rgb = torch.where(selection == 0, 0.35 * rgb - 0.65, 0.75 * rgb + 0.25)
    return denormalize_pixels(torch.where(selection == 2, rgb.new_tensor([1, 0.9, -1])[:, None, None], rgb)).cpu()
