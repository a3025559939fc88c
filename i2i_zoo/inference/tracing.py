"""What the exports to ONNX and to a `torch.export` archive share: the traced network, and the check of the result."""

import contextlib
import io
import logging
import statistics
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from i2i_zoo.errors import UserError
from i2i_zoo.models import Condition, Generator
from i2i_zoo.structures.condition import encode_domain

# The (batch, height, width) of each check. They differ from the traced input, also in how many lines DPSA selects.
CHECKED_SHAPES = (3, 64, 48), (3, 150, 101), (1, 37, 90)
# Half of an 8-bit level.
TOLERANCE = 1 / 255


class ExportedGenerator(nn.Module):
    """A generator for images of any size, whose inputs are tensors in the order of `input_names`.

    Args:
        generator: The network.
        is_domain_fixed: Translate into its `default_domain`, so that there is no input `domain`.
        style: A (1, style_dim) code for all images, in place of the style in `noise`.
        style_encoder: Computes the style from a further input, `style_image`.

    Attributes:
        input_names: `image`, and those of `noise`, `domain` and `style_image` that the generator needs.
        output_names: `output`, and `masks` with a focus head. A single output is not wrapped in a tuple.
    """

    style: Tensor | None

    def __init__(
        self,
        generator: Generator,
        is_domain_fixed: bool = False,
        style: Tensor | None = None,
        style_encoder: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.generator, self.style_encoder = generator, style_encoder
        self.register_buffer("style", style)
        has_style = style is not None or style_encoder is not None
        is_input = dict(
            image=True,
            noise=generator.noise_dim > generator.style_dim * has_style,
            domain=generator.num_domains > 0 and not is_domain_fixed,
            style_image=style_encoder is not None,
        )
        self.input_names = [name for name in is_input if is_input[name]]
        self.output_names = ["output"] if generator.focus is None else ["output", "masks"]
        self.eval()

    def forward(self, image: Tensor, *others: Tensor) -> Any:
        inputs, batch_size = dict(zip(self.input_names[1:], others, strict=True)), image.shape[0]
        style = None if self.style is None else self.style.expand(batch_size, -1)
        if self.style_encoder is not None:
            style = self.style_encoder(inputs["style_image"])
        noise, domain = inputs.get("noise"), inputs.get("domain")
        if noise is None and self.generator.noise_dim:
            noise = image.new_zeros(batch_size, self.generator.noise_dim)
        condition = None if style is None and domain is None else Condition(style, domain)
        output, masks, _ = self.generator.translate(image, noise, condition)
        return output if masks is None else (output, masks)

    def create_example_inputs(self, batch: int = 2, height: int = 70, width: int = 83) -> tuple[Tensor, ...]:
        """Return seeded inputs for `batch` smooth images of `height` and `width`. The defaults are for tracing."""
        generator, rng = self.generator, torch.Generator().manual_seed(0)

        def create_images(channels: int, height: int, width: int) -> Tensor:
            low_resolution = torch.rand(batch, channels, height // 3, width // 3, generator=rng)
            return F.interpolate(2 * low_resolution - 1, (height, width), mode="bilinear")

        image, domain_count = create_images(generator.in_channels, height, width), generator.num_domains or 1
        inputs: dict[str, Any] = dict(
            image=image,
            noise=generator.create_seeded_noise(range(batch), image),
            domain=encode_domain(torch.arange(batch) % domain_count, domain_count, image.dtype),
            style_image=create_images(generator.out_channels, width + 8, height + 8),
        )
        return tuple(inputs[name] for name in self.input_names)

    def get_dynamic_shapes(self) -> tuple[Any, ...]:
        """Return the `dynamic_shapes` of `torch.export`: the batch size, and the height and width of each image."""
        image, *others = (
            dict.fromkeys([0, 2, 3] if name.endswith("image") else [0], torch.export.Dim.DYNAMIC)
            for name in self.input_names
        )
        return (image, tuple(others)) if others else (image,)


def measure_export_error(network: ExportedGenerator, run_fn: Callable[..., Any], format_name: str) -> float:
    """Return the largest absolute difference between the outputs of `network` and of its export, at `CHECKED_SHAPES`.

    Args:
        network: The original.
        run_fn: Runs the export on the same input tensors.
        format_name: Names the export in the `UserError` that is raised if it fails, or differs above `TOLERANCE`.
    """
    max_error = 0.0
    for batch, height, width in CHECKED_SHAPES:
        inputs = network.create_example_inputs(batch, height, width)
        try:
            with torch.no_grad():
                results = run_fn(*inputs), network(*inputs)
            actual, expected = (each if isinstance(each, Tensor) else each[0] for each in results)
            errors = (actual - expected).abs().flatten(1).amax(1)
        except Exception as error:  # The runtimes' errors share no base.
            raise UserError(
                f"The {format_name} model fails at {width}x{height}, so it is not written: {error}"
            ) from None
        # The median, because rounding can reorder two nearly tied rows of DPSA, and so change one image.
        if not (median := statistics.median(errors.tolist())) <= TOLERANCE:
            raise UserError(
                f"At {width}x{height} the {format_name} output differs by {median:.2g} from PyTorch's, "
                "so it is not written."
            )
        max_error = max(max_error, float(errors.max()))
    return max_error


@contextlib.contextmanager
def silence_exporter() -> Iterator[None]:
    """Suppress the exporter's logs and warnings, which are about its internals."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)
