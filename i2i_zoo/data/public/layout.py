"""Creating a public data set's directories. They are staged and then renamed, so that none is ever incomplete."""

import os
import shlex
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from zlib import crc32

from filelock import FileLock, Timeout
from PIL import Image
from tqdm import tqdm

from i2i_zoo.data.file_discovery import find_images
from i2i_zoo.data.public.catalogue import PUBLIC_DATASETS, PublicDataset
from i2i_zoo.data.public.orientation import compare_domains
from i2i_zoo.data.public.sources import CorruptArchiveError, Files, SourceFile, Sources
from i2i_zoo.errors import UserError, check_choice
from i2i_zoo.utils.downloads import INCOMPLETE_SUFFIX, DownloadError, download_file

_SCHEMES = ("http://", "https://")


def prepare_dataset(name: str, root: Path, sources: Sequence[str] = ()) -> dict[str, int]:
    """Create the directories of a public data set, and return the number of images in each.

    Args:
        name: A key of `PUBLIC_DATASETS`.
        root: The output directory. Images that it already holds are never replaced.
        sources: Paths of archives, directories and lists, or URLs of archives. By default, the set's own URL.
    """
    check_choice("data set", name, PUBLIC_DATASETS)
    dataset, staging_directory = PUBLIC_DATASETS[name], root / f".{name}.preparing"
    _check_orientation(name, root)
    if (
        sources
        or staging_directory.exists()
        or not all((root / directory).exists() for directory in dataset.directory_names)
    ):
        if not sources and not dataset.origin.startswith(_SCHEMES):
            raise UserError(f"{name} cannot be downloaded automatically. Pass --source with {dataset.origin}.")
        staging_directory.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(staging_directory / ".lock", timeout=0):
                _build_directories(name, root, staging_directory, sources or [dataset.origin])
        except Timeout:
            raise UserError(f"Another process is preparing '{root}'.") from None
        except UserError:
            # Keep the staging directory only if the next attempt can reuse a download.
            if not any(path.suffix in (".zip", INCOMPLETE_SUFFIX) for path in staging_directory.iterdir()):
                shutil.rmtree(staging_directory)
            raise
        shutil.rmtree(staging_directory)
    return {directory: len(find_images(root / directory)) for directory in dataset.directory_names}


def _check_orientation(name: str, root: Path) -> None:
    """Raise `UserError` if `root` already holds the set `name` with its domains swapped."""
    score_source, directories = PUBLIC_DATASETS[name].score_source, [root / "trainA", root / "trainB"]
    if score_source is None or not all(directory.is_dir() for directory in directories):
        return
    first, second = ({path.name: SourceFile(path) for path in find_images(directory)} for directory in directories)
    if compare_domains(first, second, score_source) < 0:
        raise UserError(
            f"'{root}' holds {name} with A and B swapped. Prepare it in a new directory: "
            f"i2i-zoo prepare {name} NEW_DIRECTORY --source {shlex.quote(str(root))}"
        )


def _build_directories(name: str, root: Path, staging_directory: Path, sources: Sequence[str]) -> None:
    dataset = PUBLIC_DATASETS[name]
    paths = [
        _download_archive(each, staging_directory) if each.startswith(_SCHEMES) else Path(each).expanduser()
        for each in sources
    ]
    try:
        with Sources(paths, name) as source_files:
            plan = dict(zip(dataset.directory_names, dataset.select_files(source_files), strict=True))
            for directory, files in plan.items():
                _check_destination(root / directory, files)
            plan = {directory: files for directory, files in plan.items() if not (root / directory).exists()}
            for directory, files in plan.items():
                _populate_directory(staging_directory / directory, files, dataset)
    except CorruptArchiveError:
        for download in staging_directory.glob("*.zip"):
            download.unlink()
        raise
    # Rename trainA last, so that training cannot start on an incomplete data set.
    for directory in reversed(plan):
        (staging_directory / directory).rename(root / directory)


def _download_archive(url: str, staging_directory: Path) -> Path:
    path = staging_directory / f"download-{crc32(url.encode()):08x}.zip"
    try:
        download_file(url, path)
    except DownloadError as error:
        raise UserError(f"{error} Run the command again to resume, or name a copy with --source.") from None
    return path


def _check_destination(directory: Path, files: Files) -> None:
    if not files:
        raise UserError(f"The sources have no images for {directory.name}.")
    if directory.exists() and {str(path.relative_to(directory)) for path in find_images(directory)} != files.keys():
        raise UserError(f"'{directory}' already holds other images. Choose another directory.")


def _populate_directory(directory: Path, files: Files, dataset: PublicDataset) -> None:
    """Write `files` to `directory`. Files from an interrupted attempt may be stale, so are deleted."""
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    convert_fn = dataset.conversions.get(directory.name)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        # Threads speed up decoding, while links and copies would only contend for the disk.
        results = (pool.map if convert_fn else map)(
            lambda name: _write_file(files[name], directory / name, convert_fn), files
        )
        try:
            for _ in tqdm(results, directory.name, len(files), leave=False, unit="image", disable=None):
                pass
        finally:
            pool.shutdown(cancel_futures=True)


def _write_file(file: SourceFile, path: Path, convert_fn: Callable[[Image.Image], Image.Image] | None) -> None:
    if convert_fn is not None:
        convert_fn(file.open_image()).save(path, compress_level=1)
    elif file.archive is not None:
        path.write_bytes(file.open().getbuffer())
    else:
        try:
            path.hardlink_to(file.path.resolve())
        except OSError:  # A hard link survives the deletion of its source, but cannot cross file systems.
            path.symlink_to(file.path.resolve())
