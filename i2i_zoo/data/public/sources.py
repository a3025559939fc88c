"""Uniform access to the files of a data set's sources: zip archives and directories."""

import io
import os
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from i2i_zoo.data.file_discovery import IGNORED_PREFIXES, find_files
from i2i_zoo.data.images import WRITABLE_SUFFIXES
from i2i_zoo.errors import UserError, create_missing_path_error

MAX_FILE_BYTES = 256 * 2**20
# An image file name that cannot escape the directory it is joined to, on any operating system.
IMAGE_NAME = rf"[^/:]+(?:{'|'.join(map(re.escape, WRITABLE_SUFFIXES))})"


class CorruptArchiveError(UserError):
    """A zip file is corrupt, or one of its members is."""


class SourceFile(NamedTuple):
    """A file on the disk, or the `member` of the `archive` at `path`."""

    path: Path
    archive: zipfile.ZipFile | None = None
    member: zipfile.ZipInfo | None = None

    def __str__(self) -> str:
        return str(self.path) if self.member is None else f"{self.path}/{self.member.filename}"

    @property
    def size(self) -> int:
        """The uncompressed size in bytes."""
        return self.path.stat().st_size if self.member is None else self.member.file_size

    def open(self) -> io.BytesIO:
        """Read the contents into memory, up to `MAX_FILE_BYTES`."""
        if self.size > MAX_FILE_BYTES:
            raise UserError(f"'{self}' is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB for one file.")
        if self.archive is None or self.member is None:
            return io.BytesIO(self.path.read_bytes())
        try:
            with self.archive.open(self.member) as file:
                return io.BytesIO(file.read(self.size + 1))
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise CorruptArchiveError(f"Cannot unpack '{self}': {error}.") from None

    def open_image(self) -> Image.Image:
        """Decode the file as PNG or JPEG."""
        try:
            image = Image.open(self.open(), formats=["PNG", "JPEG"])
            image.load()
        except (OSError, SyntaxError, Image.DecompressionBombError) as error:
            raise UserError(f"Cannot read '{self}': {error}") from None
        return image


# Source files by file name.
Files = dict[str, SourceFile]


class Sources(ExitStack):
    """An index of the files in directories and zip archives. As a context manager, it closes the archives on exit.

    Args:
        paths: Files, archives and directories. Archives inside the directories are indexed too.
        hint: If `paths` hold several data sets of one layout, the one whose path contains this is selected.
    """

    def __init__(self, paths: Sequence[Path], hint: str) -> None:
        super().__init__()
        self.paths, self.hint = paths, hint
        self.archive_errors: list[str] = []
        self.files = [each for path in paths for each in self._list_files(Path(os.path.abspath(path)))]

    def _list_files(self, path: Path) -> Iterator[tuple[str, SourceFile]]:
        if not path.exists():
            raise create_missing_path_error("source", path)
        for file in find_files(path) if path.is_dir() else [path]:
            if file.suffix.lower() != ".zip":
                yield file.as_posix(), SourceFile(file)
                continue
            try:
                archive = self.enter_context(zipfile.ZipFile(file))
            except zipfile.BadZipFile:
                self.archive_errors.append(f" '{file}' is truncated, or is not a zip file.")
                continue
            for member in archive.infolist():
                name = member.filename.replace("\\", "/")
                if not any(part.startswith(IGNORED_PREFIXES) for part in name.split("/") if part != "."):
                    yield f"{file.with_suffix('').as_posix()}/{name}", SourceFile(file, archive, member)

    def find_files(self, *parts: str) -> dict[str, SourceFile]:
        """Return the files whose path ends in `parts`, sorted by name. `*` is any directory or, last, any image."""
        *directories, last = parts
        name_pattern = IMAGE_NAME if last == "*" else re.escape(last).replace(r"\*", "[^/:]*")
        directory_pattern = "".join(
            "[^/]+/" if directory == "*" else f"{re.escape(directory)}/" for directory in directories
        )
        pattern = re.compile(f"/{directory_pattern}({name_pattern})$", re.IGNORECASE)
        copies: dict[tuple[str, bool], dict[str, SourceFile]] = defaultdict(dict)
        for name, file in self.files:
            if match := pattern.search(name):
                copies[name[: match.start()], file.archive is None][match[1]] = file
        if not copies:
            message = f"There is no {'/'.join(parts)} in {', '.join(map(str, self.paths))}."
            raise (CorruptArchiveError if self.archive_errors else UserError)(message + "".join(self.archive_errors))
        return dict(sorted(self._select_copy(copies).items()))

    def _select_copy(self, copies: dict[tuple[str, bool], dict[str, SourceFile]]) -> dict[str, SourceFile]:
        """Select the copy with the most files. An archive often lies beside a full or partial extraction of it."""
        hint_matches = {
            key: [self.hint in part.lower() for part in (key[0].rpartition("/")[2], key[0])] for key in copies
        }
        candidates = [key for key in copies if hint_matches[key] == max(hint_matches.values())]
        best = max(candidates, key=lambda key: (len(copies[key]), key[1]))
        for key in candidates:
            if not copies[key].keys() <= copies[best].keys():
                raise UserError(f"Both '{best[0]}' and '{key[0]}' could be the data set. Give only one as the source.")
        return copies[best]
