"""Running generators on preprocessed images: batches, tiles, the fast path and CUDA graphs."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from i2i_zoo.errors import check_count
from i2i_zoo.inference.graph_calls import CUDAGraphCalls
from i2i_zoo.inference.precision import disable_tf32
from i2i_zoo.inference.transfers import Download, convert_to_tensor, upload_batch
from i2i_zoo.inference.working_images import WorkingImage
from i2i_zoo.models import Condition, Generator
from i2i_zoo.models.heads.focus import compute_mask_coverage
from i2i_zoo.runtime.cuda_graphs import CAPTURE_FUNCTIONS
from i2i_zoo.runtime.fast_path import FastPath, convert_to_channels_last
from i2i_zoo.runtime.tiling import Translate, select_tile_side, translate_in_tiles
from i2i_zoo.structures.pixels import denormalize_pixels, normalize_pixels
from i2i_zoo.utils.devices import get_default_device, resolve_device
from i2i_zoo.utils.limits import MAX_IMAGE_SIZE
from i2i_zoo.utils.parallel import group_into_batches

# The maximum pixels per batch, by device type. A CPU gains only while the feature maps fit in its cache.
BATCH_PIXELS = dict(cpu=128 * 128, cuda=1024 * 1024, mps=512 * 512)
_MAX_BATCH_IMAGES = 32
# Work is pixels x generator parameters. For ITTR at 256 px, these are 200 and 500 images, and then 10,000.
_MIN_WORK_FOR_FAST_PATH = dict(cpu=1.1e14, cuda=2.75e14)
_MIN_WORK_TO_COMPILE_ON_GPU = 5.5e15
# Capturing a CUDA graph is amortized from this many images.
_MIN_IMAGES_TO_CAPTURE = 20


class Request(NamedTuple):
    """One translation to compute. `tag` is any value by which the caller identifies the result."""

    image: WorkingImage
    seed: int
    member: int
    tag: Any


class BatchTranslator:
    """The part of `Translator` that runs on the device.

    Args:
        members: The generators.
        tile, device, fast: As for `Translator`.

    Attributes:
        conditions: For each member, the style and the domain of all requests, each with one row or None.
        skips_blank: Whether the statistics that tiles share come only from regions that are not blank.
    """

    skips_blank = False

    def __init__(
        self, members: Sequence[Generator], tile: int | None, device: str | torch.device | None, fast: bool | None
    ) -> None:
        if tile is not None:
            check_count("The tile's side", tile, minimum=32, maximum=MAX_IMAGE_SIZE)
        self.device = get_default_device() if device is None else resolve_device(device)
        self.members, self.tile, self.fast = list(members), tile, fast
        self.conditions = [Condition()] * len(members)
        for member in self.members:
            convert_to_channels_last(member.eval().to(self.device))
        self._parameter_count = sum(parameter.numel() for parameter in self.members[0].parameters())
        # An `eval()` batch norm without running statistics would mix the images of a batch.
        self._mixes_images = any(
            isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.running_mean is None
            for layer in self.members[0].modules()
        )
        self._fast_path: FastPath | None = None
        self._replays: CUDAGraphCalls | None = None

    def prepare_for_pixels(self, pixel_count: int, count: int) -> None:
        """Announce `count` images of `pixel_count` working pixels each, so that a long job starts on the fast path."""
        work = count * pixel_count * self._parameter_count
        if self.fast is None:
            if work >= _MIN_WORK_FOR_FAST_PATH.get(self.device.type, math.inf):
                self.fast = True
            elif count >= _MIN_IMAGES_TO_CAPTURE and self.device.type in CAPTURE_FUNCTIONS and not self._replays:
                self._copy_generators_for_capture()
        if self.fast and self._fast_path is None:
            self._start_fast_path(work)

    def launch_requests(
        self, requests: Iterable[Request], mask: bool = False, conditions: Sequence[Condition] | None = None
    ) -> Iterator[tuple[Request, Callable[[], np.ndarray]]]:
        """Run the generator on batches of one working size, and yield the requests in the order that they ran.

        Each comes with a function that waits for the device and returns the HWC output at the working size.
        `conditions` replaces the attribute of that name.
        """
        for batch in group_into_batches(
            requests,
            lambda request: (request.image.pixels.shape, request.image.pixels.dtype, request.member),
            lambda request: self._get_batch_size(request.image.pixels),
            lambda request: request.image.pixels.nbytes + getattr(request.image.alpha, "nbytes", 0),
        ):
            download = Download(self._run_batch(batch, mask, (conditions or self.conditions)[batch[0].member]))
            yield from ((request, partial(download.wait_for_item, index)) for index, request in enumerate(batch))

    def create_tile_function(self, member: int, seed: int, mask: bool, condition: Condition) -> Translate:
        """Return a function that runs `member` on one image with the noise of `seed`. It is never replayed."""
        compute_signal, vectors = self._create_signal_function(member, [seed], mask, condition)
        return lambda pixels: compute_signal(pixels.to(self.device)[None], *vectors.values())[0]

    def _start_fast_path(self, work: float) -> None:
        members, self._fast_path = self._copy_generators_for_capture(), FastPath(compile=False)
        allowed_tf32 = torch.backends.cudnn.allow_tf32 if self.device.type == "cuda" else None
        self._fast_path.prepare_model(members, self.device)
        if allowed_tf32 is not None:
            # `prepare_model` sets this flag for a whole training process.
            torch.backends.cudnn.allow_tf32 = allowed_tf32
        # A shorter job on a GPU has CUDA graphs alone, which start sooner.
        if self.device.type == "cpu" or (self.device.type == "cuda" and work >= _MIN_WORK_TO_COMPILE_ON_GPU):
            self._fast_path.compile_model(members, any_size=True)

    def _copy_generators_for_capture(self) -> nn.ModuleList:
        """Replace `members` with copies, since the caller may change the originals, and enable CUDA graphs."""
        self.members = copy.deepcopy(self.members)
        if capture_fn := CAPTURE_FUNCTIONS.get(self.device.type):
            self._replays = CUDAGraphCalls(capture_fn)
        return nn.ModuleList(self.members)

    def _get_batch_size(self, pixels: np.ndarray) -> int:
        # Batches of one and of several compile separately, and a CPU would not amortize the second compilation.
        is_compiled_for_cpu = self._fast_path is not None and self.device.type == "cpu"
        if self._mixes_images or is_compiled_for_cpu or select_tile_side(pixels.shape[0], pixels.shape[1], self.tile):
            return 1
        return min(max(BATCH_PIXELS[self.device.type] // math.prod(pixels.shape[:2]), 1), _MAX_BATCH_IMAGES)

    def _create_signal_function(
        self, member: int, seeds: Sequence[int], mask: bool, condition: Condition
    ) -> tuple[Callable[..., Tensor], dict[str, Tensor]]:
        """Return a function from NCHW pixels and further inputs to the signal, and those inputs for `seeds` by name."""
        generator = self.members[member]
        noise = generator.create_seeded_noise(seeds, torch.empty(0))
        conditions = {key: rows.expand(len(seeds), -1) for key, rows in condition._asdict().items() if rows is not None}
        vectors = conditions if noise is None else conditions | dict(noise=noise)

        def compute_signal(images: Tensor, *inputs: Tensor) -> Tensor:
            named = dict(zip(vectors, inputs, strict=True))
            noise = named.pop("noise", None)
            signal = normalize_pixels(images).clone(memory_format=torch.channels_last)
            with self._fast_path.use_step_context() if self._fast_path else disable_tf32(self.device):
                output, masks, _ = generator.translate(signal, noise, Condition(**named) if named else None)
            return 2 * compute_mask_coverage(masks) - 1 if mask and masks is not None else output

        return compute_signal, {key: upload_batch(list(rows.numpy()), self.device) for key, rows in vectors.items()}

    @torch.no_grad()
    def _run_batch(self, batch: list[Request], mask: bool, condition: Condition) -> Tensor:
        """Return the NHWC output pixels, which the device may still be computing."""
        member, pixels = batch[0].member, batch[0].image.pixels
        generator, seeds = self.members[member], [request.seed for request in batch]
        if tile := select_tile_side(pixels.shape[0], pixels.shape[1], self.tile):
            translate_tile = self.create_tile_function(member, seeds[0], mask, condition)
            output = translate_in_tiles(generator, translate_tile, convert_to_tensor(pixels), tile, self.skips_blank)
            return output.permute(1, 2, 0)[None]
        compute_signal, vectors = self._create_signal_function(member, seeds, mask, condition)

        def compute_pixels(images: Tensor, *inputs: Tensor) -> Tensor:
            return denormalize_pixels(compute_signal(images, *inputs), images.dtype).permute(0, 2, 3, 1).contiguous()

        images = upload_batch([request.image.pixels for request in batch], self.device).permute(0, 3, 1, 2)
        # Partial batches come in many sizes and seldom recur, so they are not captured.
        if self._replays is None or len(batch) not in (1, self._get_batch_size(pixels)):
            return compute_pixels(images, *vectors.values())
        return self._replays((generator, mask, *vectors), compute_pixels, images, *vectors.values())
