"""Listing the images in a directory, and deriving the file names of their translations."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from i2i_zoo.data.images.formats import is_image_file, is_supported, replace_suffix
from i2i_zoo.errors import UserError, create_missing_path_error

# Hidden directories, and the metadata directories of macOS, Synology and Windows.
IGNORED_PREFIXES = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN")


def find_images(directory: Path) -> list[Path]:
    """Return the sorted paths of the images in and below `directory`, or raise `UserError` if there are none.

    Hidden files are excluded. Images in unsupported formats are included, so that `open_raster` reports them.
    """
    if not directory.exists():
        raise create_missing_path_error("directory", directory)
    if not directory.is_dir():
        raise UserError(f"'{directory}' is a file, but a directory of images is expected.")
    paths = list(filter(is_image_file, find_files(directory)))
    if not paths:
        raise UserError(f"The directory '{directory}' holds no images (.jpg, .png, .tif, .nii, .dcm, .npy and others).")
    return paths


def find_files(directory: Path) -> Iterator[Path]:
    """Yield the non-hidden files in and below `directory`, following links and visiting each directory once."""
    visited = set()
    for parent, subdirectories, names in os.walk(directory, followlinks=True, onerror=_raise_error):
        if (real_path := os.path.realpath(parent)) in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith(IGNORED_PREFIXES))
        yield from (Path(parent, name) for name in sorted(names) if name[0] != ".")


def _raise_error(error: OSError) -> None:
    raise error


def get_output_names(paths: Sequence[Path], directory: Path, suffixes: Sequence[str] | None = None) -> list[Path]:
    """Return a unique path relative to `directory` for each path: `a.png` for `a.jpg`, or else `a.jpg.png`.

    `suffixes` has the suffix of each result. None is ".png" for all.
    """
    relative_paths = [path.relative_to(directory) for path in paths]
    suffixes = suffixes or [".png"] * len(paths)
    preferred_names = list(map(replace_suffix, relative_paths, suffixes))
    # An unsupported file has no output, so a raw file does not affect the name of the JPEG with the same stem.
    counts = Counter(
        str(name).casefold() for name, path in zip(preferred_names, paths, strict=True) if is_supported(path)
    )
    names, used_names = [], set()
    for path, preferred_name, suffix in zip(relative_paths, preferred_names, suffixes, strict=True):
        is_unique = is_supported(path) and counts[str(preferred_name).casefold()] == 1
        name = preferred_name if is_unique else Path(f"{path}{suffix}")
        while str(name).casefold() in used_names:
            name = Path(f"{name}{suffix}")
        used_names.add(str(name).casefold())
        names.append(name)
    return names
