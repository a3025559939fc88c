"""Computing style codes from an example image."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from i2i_zoo.errors import UserError
from i2i_zoo.inference.containers import InputImage, unpack_images
from i2i_zoo.inference.precision import disable_tf32
from i2i_zoo.inference.transfers import upload_batch
from i2i_zoo.inference.working_images import create_working_image
from i2i_zoo.models import Method
from i2i_zoo.structures.domains import DomainSpec
from i2i_zoo.structures.pixels import normalize_pixels
from i2i_zoo.structures.sizes import Size

# An encoder cannot run in tiles, so it reads at most a central square of this side.
_MAX_SIDE = 1024


class _Negation(nn.Module):
    def forward(self, image: Tensor) -> Tensor:
        return -image


def get_style_encoders(model: Method, direction: str = "AtoB", member: int | None = None) -> list[nn.Module]:
    """Return the style encoder of each generator that `direction` and `member` select, or [] if `model` has none."""
    if "style_encoders" not in model.get_inference_modules():
        return []
    encoders = model.get_inference_module("style_encoders")
    selected = [encoders[index] for index in model.get_generator_indices(direction, member)]
    return [nn.Sequential(_Negation(), each) for each in selected] if model.get_polarity(direction)[1] else selected


def check_style_encoders(encoders: Sequence[nn.Module]) -> None:
    """Raise `UserError` if `encoders` is empty."""
    if not encoders:
        raise UserError("This model has no style encoder, so it takes no style image. MUNIT and DRIT++ have one.")


@torch.no_grad()
def compute_style_codes(
    encoders: Sequence[nn.Module], image: Any, spec: DomainSpec, size: Size | None, resize: str
) -> list[Tensor]:
    """Return the (1, style_dim) code of `image` from each of `encoders`, on the CPU.

    Args:
        encoders: Each maps a (B, `spec.channels`, H, W) image of any size to (B, style_dim).
        image: One image of the target domain, of any type that `Translator` takes.
        spec, size, resize: The preprocessing of that domain, as for `Translator`.
    """
    check_style_encoders(encoders)
    inputs: list[InputImage] = []
    unpack_images(image, inputs, spec)
    if len(inputs) != 1:
        raise UserError(f"style must be one image, not {len(inputs)}.")
    pixels = create_working_image(inputs[0].load_plane(), inputs[0].adapt_specs([spec, spec]), size, resize).pixels
    top, left = (max(side - _MAX_SIDE, 0) // 2 for side in pixels.shape[:2])
    device = next(encoders[0].parameters()).device
    batch = upload_batch([pixels[top : top + _MAX_SIDE, left : left + _MAX_SIDE]], device).permute(0, 3, 1, 2)
    with disable_tf32(device):
        return [encoder(normalize_pixels(batch)).cpu() for encoder in encoders]
