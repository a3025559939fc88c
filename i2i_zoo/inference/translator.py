"""Translating images of any size and type with a trained generator."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from i2i_zoo.checkpoint.format import open_checkpoint
from i2i_zoo.checkpoint.preprocessing import get_value_ranges, orient_images
from i2i_zoo.checkpoint.restoring import restore_generators
from i2i_zoo.data.images import Plane
from i2i_zoo.errors import UserError, check_choice
from i2i_zoo.inference.batching import BatchTranslator, Request
from i2i_zoo.inference.containers import InputImage, convert_for_display, convert_input_for_display, unpack_images
from i2i_zoo.inference.styles import compute_style_codes, get_style_encoders
from i2i_zoo.inference.working_images import WorkingImage, compute_working_size, create_working_image
from i2i_zoo.models import Condition, Generator, Method
from i2i_zoo.structures.domains import DomainSpec, ValueRanges, create_domain_specs
from i2i_zoo.structures.pixels import WHITE_16, PerDomain
from i2i_zoo.structures.sizes import Size, check_size
from i2i_zoo.utils.parallel import map_in_threads
from i2i_zoo.utils.seeding import check_seed


class Translator(BatchTranslator):
    """Translates images of any size, and returns them at that size.

    Args:
        generator: A generator, or the members of a council.
        size: Images are resized to this side, or width and height, translated, and resized back. None translates them
            at their own scale.
        tile: Translate in squares of this side. None does so only for images above a megapixel.
        device: Where the generator runs. None selects a GPU if there is one.
        resize: "area" keeps an image's shape, with about `size` x `size` pixels. "short_side" keeps it with a shorter
            side of `size`, as the transform ResizeShortSide does. "square" is exactly `size` x `size`, as Resize is.
        white_level: The value that is white in 16-bit images: one value, or the input's and the output's.
        fast: Compile, and compute in bfloat16 where the hardware supports it, as training did. False is plain float32.
            None starts in float32, and switches once the announced work is enough to amortize the fast path.
        domain_names: The name of each of the generator's `num_domains` domains, for `to`.
        style_encoders: For each member, the network that maps an image of its target domain to a style code.
        value_range: The values that are black and white, instead of `white_level`: [low, high], or the input's and the
            output's. dict(low=..., high=..., dtype=...) also sets the output's dtype, which is otherwise float32.

    Attributes:
        specs: The domains of the inputs and of the outputs.
    """

    # The file that `from_checkpoint` opened.
    checkpoint: Path | None = None
    # The bands that `create_previews` shows.
    rgb_bands: Sequence[int] | None = None

    def __init__(
        self,
        generator: Generator | Sequence[Generator],
        size: Size | None = None,
        tile: int | None = None,
        device: str | torch.device | None = None,
        resize: str = "area",
        white_level: PerDomain = WHITE_16,
        fast: bool | None = None,
        domain_names: Sequence[str] = (),
        style_encoders: Sequence[nn.Module] = (),
        value_range: ValueRanges = None,
    ) -> None:
        if size is not None:
            check_size("The size", size)
        check_choice("resize", resize, ("area", "short_side", "square"))
        members = [generator] if isinstance(generator, Generator) else list(generator)
        first = members[0]
        if len(domain_names) not in (0, first.num_domains) or len(style_encoders) not in (0, len(members)):
            raise UserError("domain_names needs a name for each domain, and style_encoders an encoder for each member.")
        super().__init__(members, tile, device, fast)
        self.size, self.resize = size, resize
        self.specs = create_domain_specs([first.in_channels, first.out_channels], white_level, value_range=value_range)
        self.domain_names = tuple(domain_names)
        self.style_encoders = [encoder.eval().to(self.device) for encoder in style_encoders]
        self._style_scale = size, resize

    @classmethod
    def from_checkpoint(
        cls,
        checkpoint: str | Path,
        size: Size | str = "auto",
        tile: int | None = None,
        member: int | None = None,
        direction: str = "AtoB",
        device: str | torch.device | None = None,
        fast: bool | None = None,
        to: str | None = None,
        style: Any = None,
    ) -> "Translator":
        """Open a .pth or .safetensors file, the latest in a work directory, a pretrained model, or `hf://OWNER/NAME`.

        Args:
            checkpoint: The path, name or URL.
            size: "auto" resizes images as training did, and "native" keeps each image's own scale. A number N gives
                about N x N pixels, in the image's own shape.
            tile, device, fast: As for the constructor.
            member: The index of the council member to use. None leaves the choice to each call's seed.
            direction: "AtoB", or "BtoA" for the reverse direction, if the method learns it.
            to: The name of the target domain, in place of `direction`. By default it is the second domain.
            style: An image of the target domain, whose style the outputs get. None draws a style from each seed.

        Returns:
            A translator with the checkpoint's preprocessing, and its averaged weights if it has any.
        """
        path, contents = open_checkpoint(checkpoint)
        model = restore_generators(contents)
        translator = cls.from_model(model, contents["meta"], size, tile, member, direction, device, fast, to, style)
        translator.checkpoint = path
        return translator

    @classmethod
    def from_model(
        cls,
        model: Method,
        meta: Mapping[str, Any],
        size: Size | str = "auto",
        tile: int | None = None,
        member: int | None = None,
        direction: str = "AtoB",
        device: str | torch.device | None = None,
        fast: bool | None = None,
        to: str | None = None,
        style: Any = None,
    ) -> "Translator":
        """Like `from_checkpoint`, for the restored `model` and the `meta` of a checkpoint that is already open."""
        if isinstance(size, str) and size not in ("auto", "native"):
            raise UserError(f"The size must be 'auto', 'native' or a number, not {size!r}.")
        direction = model.resolve_direction(direction, to)
        members = model.get_inference_generators(direction, member, to)
        images = orient_images(meta["images"], direction)
        scale = images["size"] if size == "auto" else None if isinstance(size, str) else size
        resize = images["resize"] if size == "auto" and scale else "area"
        domain_names = model.domain_names if model.is_domain_conditioned else ()
        encoders = get_style_encoders(model, direction, member)
        translator = cls(
            members,
            scale,
            tile,
            device,
            resize,
            images["white_level"],
            fast,
            domain_names,
            encoders,
            get_value_ranges(images),
        )
        translator.skips_blank, translator.rgb_bands = images.get("crop", False), images.get("rgb_bands")
        # A style code depends on the scale, so style images keep that of training whatever `size` is.
        translator._style_scale = images["size"], images["resize"] or "area"
        translator.conditions = translator._create_conditions(None, style)
        return translator

    @property
    def target_name(self) -> str | None:
        """The name of the domain into which a call without `to` translates, or None without `domain_names`."""
        index = self.members[0].default_domain
        return self.domain_names[index] if self.domain_names and index is not None else None

    def __call__(
        self, images: Any, seed: int = 0, member: int | None = None, to: str | None = None, style: Any = None
    ) -> Any:
        """Translate an image, or a list or batch of them, and return the same type. A path gives a PIL image.

        An array is HW, HWC or NHWC, and a tensor CHW or NCHW. Pictures are in RGB order, and are uint8, uint16, or
        float in [0, 1]. A domain with a value range takes any real dtype, with NaN as no-data, and gives its own.

        `seed` determines the noise, if the generator takes any. Unless `member` is given, it also selects the
        council member `seed % member_count`. All images of one call get the same noise and member. `to`, one of
        `domain_names`, and `style`, an image, replace those of `from_checkpoint` for this call.
        """
        return self._translate_images(images, seed, member, to, style, mask=False)

    def mask(
        self, images: Any, seed: int = 0, member: int | None = None, to: str | None = None, style: Any = None
    ) -> Any:
        """Like `__call__`, but return gray images of the fraction of each pixel that the focus head replaces."""
        if self.members[0].focus is None:
            raise UserError(f"{type(self.members[0]).__name__} has no focus head, so it has no mask.")
        return self._translate_images(images, seed, member, to, style, mask=True)

    def prepare_for_images(self, width: int, height: int, count: int) -> None:
        """Announce `count` images of about `width` x `height`, so that a long job starts on the fast path."""
        self.prepare_for_pixels(math.prod(compute_working_size(width, height, self.size, self.resize)), count)

    def select_member(self, seed: int, member: int | None = None) -> int:
        """Return `member` after validating it or, if it is None, the index of the member that `seed` selects."""
        check_seed(seed)
        if member is not None and member not in range(len(self.members)):
            raise UserError(f"There is no member {member}, only 0 to {len(self.members) - 1}.")
        return seed % len(self.members) if member is None else member

    def preprocess_image(self, plane: Plane, specs: Sequence[DomainSpec] | None = None) -> WorkingImage:
        """Preprocess the values `plane`, in any thread. `specs` replaces the attribute of that name."""
        return create_working_image(plane, specs or self.specs, self.size, self.resize)

    def create_previews(
        self, plane: Plane, seed: int = 0, member: int | None = None, to: str | None = None, style: Any = None
    ) -> tuple[Image.Image, Image.Image]:
        """Return 8-bit pictures of the values `plane` and of their translation. The rest is as for `__call__`."""
        specs = self.get_specs(to)
        request = Request(self.preprocess_image(plane, specs), seed, self.select_member(seed, member), None)
        ((_, wait_for_output),) = self.launch_requests([request], False, self._create_conditions(to, style))
        before = convert_input_for_display(plane, specs[0], self.rgb_bands)
        after = request.image.restore_output(wait_for_output())
        return before, convert_for_display(after, self.rgb_bands)

    def get_specs(self, to: str | None = None) -> list[DomainSpec]:
        """Return `specs` for a call with `to`. Of two domains, the other target reverses them, and more share one."""
        is_reversed = self.target_name is not None and to not in (None, self.target_name)
        return self.specs[::-1] if is_reversed else self.specs

    def _create_conditions(self, to: str | None, style: Any) -> list[Condition]:
        """Return `conditions`, with the domain named `to` and the style of the image `style`, where those are given."""
        conditions = self.conditions
        if to is not None:
            if not self.domain_names:
                raise UserError("This generator has one target domain. Pass `to` or `direction` to from_checkpoint.")
            check_choice("domain", to, self.domain_names)
            domain = torch.tensor([[name == to for name in self.domain_names]], dtype=torch.float32)
            conditions = [each._replace(domain=domain) for each in conditions]
        if style is not None:
            codes = compute_style_codes(self.style_encoders, style, self.get_specs(to)[1], *self._style_scale)
            conditions = [each._replace(style=code) for each, code in zip(conditions, codes, strict=True)]
        return conditions

    def _translate_images(
        self, images: Any, seed: int, member: int | None, to: str | None, style: Any, mask: bool
    ) -> Any:
        member_index, conditions = self.select_member(seed, member), self._create_conditions(to, style)
        source, target = self.get_specs(to)
        inputs: list[InputImage] = []
        repack = unpack_images(images, inputs, source)

        def create_request(index: int) -> Request:
            specs = inputs[index].adapt_specs([source, DomainSpec("mask", 1) if mask else target])
            image = self.preprocess_image(inputs[index].load_plane(), specs)
            return Request(image._replace(alpha=None, no_data=None) if mask else image, seed, member_index, index)

        def announce_request(request: Request) -> Request:
            self.prepare_for_images(*request.image.size, 1)
            return request

        def finish_request(launched: tuple[Request, Callable[[], np.ndarray]]) -> tuple[int, Any, int]:
            (image, _, _, index), output = launched[0], launched[1]()
            return (
                index,
                inputs[index].convert_output(image.restore_output(output), image.output_spec),
                image.count_bytes(),
            )

        if len(inputs) == 1:
            (launched,) = self.launch_requests([announce_request(create_request(0))], mask, conditions)
            return repack(iter([finish_request(launched)[1]]))
        with closing(
            map_in_threads(create_request, range(len(inputs)), lambda each: each.image.count_bytes())
        ) as requests:
            launches = self.launch_requests(map(announce_request, requests), mask, conditions)
            outputs = {each[0]: each[1] for each in map_in_threads(finish_request, launches, lambda each: each[2])}
        return repack(outputs.pop(index) for index in range(len(inputs)))
