"""Mapping the input paths of `translate` to its output paths."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from i2i_zoo.data.file_discovery import find_images, get_output_names
from i2i_zoo.data.images import WRITABLE_SUFFIXES, ImageError, get_suffix, open_raster, read_provenance
from i2i_zoo.data.images.formats import STILL_SUFFIXES, get_stem
from i2i_zoo.data.images.values import is_picture_domain
from i2i_zoo.errors import UserError, check_choice, check_count
from i2i_zoo.inference.video import FORMATS, read_video_provenance
from i2i_zoo.structures.domains import DomainSpec, create_domain_specs
from i2i_zoo.utils.limits import MAX_SAMPLE_COUNT
from i2i_zoo.utils.overwriting import check_not_input, check_replaceable, compute_digest
from i2i_zoo.utils.parallel import map_in_threads


def is_video(path: Path) -> bool:
    """Return whether `path` has the suffix of a video format and is not a directory."""
    return path.suffix.lower() in FORMATS and not path.is_dir()


def plan_outputs(
    source: Path,
    destination: Path,
    samples: int = 1,
    overwrite: bool = False,
    output_format: str | None = None,
    specs: Sequence[DomainSpec] = create_domain_specs(),
) -> dict[Path, list[Path]]:
    """Return the output paths of each input. No two outputs are equal, and none is an input.

    Args:
        source: An existing image, video, or directory of images.
        destination: The output file or directory.
        samples: The number of outputs for each input.
        overwrite: Allow an existing output that is not a translation of the same input.
        output_format: The suffix of the files in a `destination` directory. None selects one for each input.
        specs: The source and the target domain.
    """
    check_count("--samples", samples, maximum=MAX_SAMPLE_COUNT)
    suffixes = tuple(FORMATS) if is_video(source) else WRITABLE_SUFFIXES
    is_file_name = destination.name.lower().endswith(suffixes) and not destination.is_dir()
    suffix = None if output_format is None else f".{output_format.lower().lstrip('.')}"
    if suffix is not None:
        check_choice("--format", suffix[1:], [each[1:] for each in suffixes])
        if is_file_name and not destination.name.lower().endswith(suffix):
            raise UserError(f"--format is {output_format}, but the output '{destination}' names another format.")

    def select_suffix(path: Path) -> str:
        return suffix or (path.suffix if is_video(source) else _select_default_suffix(path, specs))

    if source.is_dir():
        if is_file_name or is_video(destination) or destination.is_file():
            raise UserError(f"The input '{source}' is a directory, so the output must be one too, not '{destination}'.")
        if destination.resolve().is_relative_to(source.resolve()):
            raise UserError(f"The output '{destination}' must be outside the input directory '{source}'.")
        inputs = find_images(source)
        outputs = [destination / name for name in get_output_names(inputs, source, [*map(select_suffix, inputs)])]
    elif is_file_name:
        inputs, outputs = [source], [destination]
    elif destination.is_dir() or not (destination.suffix or destination.exists()):
        inputs, outputs = [source], [destination / (_get_media_stem(source) + select_suffix(source))]
    else:
        raise UserError(f"The output '{destination}' must be a directory, or end in one of {', '.join(suffixes)}.")

    plan = {
        path: [output] if samples == 1 else [_number_output(output, index) for index in range(samples)]
        for path, output in zip(inputs, outputs, strict=True)
    }
    _check_existing_outputs(plan, read_video_provenance if is_video(source) else read_provenance, overwrite)
    return plan


def _select_default_suffix(path: Path, specs: Sequence[DomainSpec]) -> str:
    """Return the input's own suffix if only that keeps its structure, and else ".png" for a picture, or ".tif"."""
    # An unreadable input is reported when it is translated.
    with suppress(ImageError):
        if get_suffix(path) not in STILL_SUFFIXES and (own_suffix := open_raster(path, specs[0].channels).own_suffix):
            return own_suffix
    return ".png" if is_picture_domain(specs[1]) else ".tif"


def _get_media_stem(path: Path) -> str:
    return path.stem if is_video(path) else get_stem(path)


def _number_output(path: Path, index: int) -> Path:
    stem = _get_media_stem(path)
    return path.with_name(f"{stem}_{index}{path.name.removeprefix(stem)}")


def _check_existing_outputs(
    plan: dict[Path, list[Path]], read_digest: Callable[[Path], str | None], overwrite: bool
) -> None:
    existing = {path: paths for path, outputs in plan.items() if (paths := [*filter(Path.exists, outputs)])}
    inputs_by_identity = {_get_file_identity(path): path for path in plan if path.exists()} if existing else {}

    def check_outputs(path: Path) -> None:
        digest = ""
        # An input that cannot be read is not translated, so nothing is replaced. It is reported with the others.
        with suppress(OSError):
            digest = compute_digest([] if overwrite else [path])
        for output in existing[path] if digest else ():
            if original := inputs_by_identity.get(_get_file_identity(output)):
                check_not_input(output, [original])
            check_replaceable(output, digest, read_digest, overwrite)

    list(map_in_threads(check_outputs, existing, lambda _: 0))


def _get_file_identity(path: Path) -> tuple[int, int]:
    stat_result = path.stat()
    return stat_result.st_dev, stat_result.st_ino
