"""Converting the inputs of `Translator` to planes, and its outputs back to the same types."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from i2i_zoo.data.arrays import IMAGE_CHANNEL_COUNTS, convert_depth, convert_to_pil
from i2i_zoo.data.images import Plane, check_pixel_count, convert_from_pil, open_raster
from i2i_zoo.data.images.pictures import split_picture
from i2i_zoo.data.images.raster import find_no_data
from i2i_zoo.data.images.samples import normalize_samples
from i2i_zoo.data.images.values import create_picture, decode_plane, encode_plane, is_picture_domain
from i2i_zoo.errors import UserError
from i2i_zoo.evaluation.reports import convert_to_array
from i2i_zoo.structures.domains import DomainSpec
from i2i_zoo.structures.pixels import FULL_RANGE


class InputImage(NamedTuple):
    """One image of a call.

    Attributes:
        load_plane: Returns its values. It may run in any thread.
        is_float: It was an array of floats, in which a picture's white is 1 whatever the model's white level.
        is_pil: It was a path or a PIL image, so the output becomes a PIL image if it is a picture.
    """

    load_plane: Callable[[], Plane]
    is_float: bool = False
    is_pil: bool = False

    def adapt_specs(self, specs: Sequence[DomainSpec]) -> list[DomainSpec]:
        """Return the source and the target `specs` as they apply to this image."""
        ignores_white = self.is_float and not specs[0].has_units
        return [
            replace(each, value_range=FULL_RANGE) if ignores_white and not each.has_units else each for each in specs
        ]

    def convert_output(self, plane: Plane, spec: DomainSpec) -> Any:
        """Return the pixels `plane` of the domain `spec` as a PIL image, or as an HWC array of values."""
        if not (self.is_pil and is_picture_domain(spec)):
            return decode_plane(plane, spec, as_float=plane.no_data is not None)
        # Pillow has 16 bits only for opaque gray.
        keeps_values = spec.channels == 1 and plane.alpha is None and plane.no_data is None
        return convert_to_pil(create_picture(plane, spec, keeps_values))


# Takes the results of `convert_output` for its own images from the iterator, and returns them in the input's type.
Repack = Callable[[Iterator[Any]], Any]


def unpack_images(item: Any, images: list[InputImage], spec: DomainSpec) -> Repack:
    """Append every image in `item`, which is of the domain `spec`, to `images`, and return the inverse function."""
    match item:
        case list() | tuple():
            parts = [unpack_images(each, images, spec) for each in item]
            return lambda outputs: (tuple if isinstance(item, tuple) else list)([part(outputs) for part in parts])
        case str() | Path():
            path = Path(item).expanduser()
            images.append(InputImage(lambda: open_raster(path, spec.channels).read_single_plane(), is_pil=True))
            return next
        case Image.Image():
            # Not in a worker thread: a list may repeat one image, whose lazy decoding is not thread-safe.
            pixels = np.array(item) if spec.has_units and item.mode in ("F", "I") else convert_from_pil(item)
            _check_array(pixels, spec)
            images.append(InputImage(partial(_convert_to_plane, pixels, spec), is_pil=True))
            return next
        case np.ndarray() if item.ndim == 4 and len(item):
            repack = unpack_images(list(item), images, spec)
            return lambda outputs: np.stack(repack(outputs))
        case np.ndarray():
            _check_array(item, spec)
            images.append(InputImage(partial(_convert_to_plane, item, spec), is_float=item.dtype.kind == "f"))
            return lambda outputs: _convert_like(item, next(outputs))
        case Tensor() if item.ndim in (3, 4) and item.shape[-3] in _list_channel_counts(spec):
            values = item.detach().float() if item.is_floating_point() else item
            array = values.cpu().movedim(-3, -1).numpy()
            repack = unpack_images(array, images, spec)

            def repack_tensor(outputs: Iterator[Any]) -> Tensor:
                output = torch.from_numpy(repack(outputs)).movedim(-1, -3)
                return output.to(item.device, item.dtype if output.dtype == values.dtype else None)

            return repack_tensor
        case Tensor():
            raise UserError(f"A tensor must be CHW or NCHW with {_describe_channels(spec)}, not {[*item.shape]}.")
    raise UserError(f"Translator takes PIL images, arrays, tensors and paths, not a {type(item).__name__}.")


def convert_for_display(plane: Plane, rgb_bands: Sequence[int] | None = None) -> Image.Image:
    """Return the pixels `plane` as an 8-bit image, with no-data transparent. `rgb_bands` selects its bands."""
    color = convert_to_array(torch.tensor(plane.values).permute(2, 0, 1), rgb_bands)
    picture = create_picture(plane._replace(values=color), DomainSpec("", color.shape[2]), keeps_values=False)
    return convert_to_pil(convert_depth(picture, np.uint8))


def convert_input_for_display(plane: Plane, spec: DomainSpec, rgb_bands: Sequence[int] | None = None) -> Image.Image:
    """Like `convert_for_display`, for the file values `plane` of the domain `spec`."""
    return convert_for_display(plane._replace(values=encode_plane(plane._replace(alpha=None), spec)), rgb_bands)


def _list_channel_counts(spec: DomainSpec) -> Sequence[int]:
    """A second or fourth channel of a picture is alpha."""
    if spec.channels not in IMAGE_CHANNEL_COUNTS:
        return [spec.channels]
    return IMAGE_CHANNEL_COUNTS if spec.has_units else range(1, 5)


def _describe_channels(spec: DomainSpec) -> str:
    counts = _list_channel_counts(spec)
    return "1 to 4 channels" if isinstance(counts, range) else f"{' or '.join(map(str, counts))} channels"


def _check_array(array: np.ndarray, spec: DomainSpec) -> None:
    if array.ndim not in (2, 3) or (*array.shape, 1)[2] not in _list_channel_counts(spec):
        raise UserError(f"An array must be HW, or HWC or NHWC with {_describe_channels(spec)}, not {array.shape}.")
    check_pixel_count(array.shape[1], array.shape[0], spec.channels)
    if spec.has_units and array.dtype.kind in "iuf":
        return
    is_float = array.dtype.kind == "f"
    if not (array.min() >= 0 and array.max() <= 1 if is_float else array.dtype.name in ("uint8", "uint16")):
        raise UserError(
            f"An array must be uint8, uint16, or float in [0, 1], and so must a tensor; "
            f"not {array.dtype} from {array.min()} to {array.max()}."
        )


def _convert_to_plane(array: np.ndarray, spec: DomainSpec) -> Plane:
    # The dtype's name selects the native byte order.
    values, alpha, _ = split_picture(np.atleast_3d(array.astype(array.dtype.name, copy=False)), spec.channels)
    return Plane(values, None if alpha is None else normalize_samples(alpha, 8 * alpha.itemsize), find_no_data(values))


def _convert_like(array: np.ndarray, output: np.ndarray) -> np.ndarray:
    output = output[..., 0] if array.ndim == 2 and output.shape[2] == 1 else output
    return output.astype(array.dtype, copy=False) if output.dtype.name == array.dtype.name else output
