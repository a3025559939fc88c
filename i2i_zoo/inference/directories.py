"""Translating image files."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from i2i_zoo.data.images import ImageError, Raster, open_raster
from i2i_zoo.data.images.checks import report_read_errors
from i2i_zoo.data.images.translation_writing import check_writable, write_translation
from i2i_zoo.inference.batching import Request
from i2i_zoo.inference.slices import FileJob, is_streamed, translate_volume
from i2i_zoo.inference.translator import Translator
from i2i_zoo.inference.working_images import WorkingImage
from i2i_zoo.utils.files import clean_up_on_sigterm
from i2i_zoo.utils.overwriting import compute_digest
from i2i_zoo.utils.parallel import map_in_threads


class _Input(NamedTuple):
    """An opened file. `image` is None if it is part of a volume, or is streamed."""

    raster: Raster
    image: WorkingImage | None
    digest: str


@clean_up_on_sigterm()
def translate_files(translator: Translator, plan: dict[Path, list[Path]], seed: int = 0) -> list[ImageError]:
    """Translate image files. Worker threads decode, resize and encode; the calling thread launches the batches.

    Volumes and streamed files follow the others, one at a time.

    Args:
        translator: The model.
        plan: The result of `plan_outputs`.
        seed: The seed of each input's first sample. Each further sample adds 1.

    Returns:
        The error of each input that could not be read, or could not be written in the format of its output.
    """
    failures: dict[Path, ImageError] = {}
    volumes: dict[object, list[_Input]] = {}
    source, target = translator.specs

    def read_input(path: Path) -> _Input | ImageError:
        try:
            raster, output, image = open_raster(path, source.channels), plan[path][0], None
            if not (raster.slice_count > 1 or raster.series_id or is_streamed(translator, raster, output)):
                plane = raster.read_plane()
                with report_read_errors(path):
                    image = translator.preprocess_image(plane)
            check_writable(output, raster, target.band_count, raster.size if image is None else image.size)
            return _Input(raster, image, compute_digest([path]))
        except ImageError as error:
            # A new error, since a traceback would keep the decoder's buffers.
            return ImageError(str(error))

    def count_input_bytes(loaded: _Input | ImageError) -> int:
        return 0 if isinstance(loaded, ImageError) or loaded.image is None else loaded.image.count_bytes()

    def create_requests(inputs: Iterable[_Input | ImageError]) -> Iterator[Request]:
        for index, (loaded, (path, outputs)) in enumerate(zip(inputs, plan.items(), strict=True)):
            if isinstance(loaded, ImageError):
                failures[path] = loaded
            elif loaded.image is None:
                volumes.setdefault((loaded.raster.series_id or path, loaded.raster.size), []).append(loaded)
            else:
                translator.prepare_for_images(*loaded.image.size, (len(plan) - index) * len(outputs))
                for sample_seed, output in enumerate(outputs, seed):
                    job = FileJob(loaded.raster, output, loaded.digest)
                    yield Request(loaded.image, sample_seed, translator.select_member(sample_seed), job)

    def write_output(launched: tuple[Request, Callable[[], np.ndarray]]) -> int:
        (image, _, _, job), wait_for_output = launched
        write_translation(
            job.output, job.raster, [image.restore_output(wait_for_output())], image.output_spec, job.digest
        )
        return image.count_bytes()

    images = map_in_threads(read_input, plan, count_input_bytes)
    launches = translator.launch_requests(create_requests(images))
    written = map_in_threads(write_output, launches, lambda byte_count: byte_count)
    with closing(images), closing(written):
        for _ in tqdm(written, total=sum(map(len, plan.values())), unit="image", disable=None, leave=False):
            pass
    for files in volumes.values():
        files.sort(key=lambda each: each.raster.position)
        for index in range(len(plan[files[0].raster.path])):
            jobs = [FileJob(each.raster, plan[each.raster.path][index], each.digest) for each in files]
            failures |= translate_volume(translator, jobs, seed + index)
    return list(failures.values())
