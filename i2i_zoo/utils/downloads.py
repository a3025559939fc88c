"""Downloading a file, with a timeout, retries and resumption. It serves both data sets and weights."""

import hashlib
import time
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from ssl import SSLError
from urllib.error import HTTPError, URLError
from urllib.request import Request, urlopen

from filelock import FileLock
from tqdm import tqdm

from i2i_zoo.errors import UserError

TIMEOUT_SECONDS = 30
# The delay before each retry. An attempt that downloads more than any earlier one resets the sequence.
RETRY_DELAYS_SECONDS: tuple[float, ...] = (1, 2, 4, 8, 16)
INCOMPLETE_SUFFIX = ".incomplete"
_CHUNK_BYTES = 2**20


class DownloadError(UserError):
    """A download has failed, after any retries."""


def download_file(url: str, path: Path, sha256_prefix: str = "") -> None:
    """Download `url` to `path`, unless that exists. A later call resumes an interrupted download.

    Raises:
        DownloadError: The retries are exhausted, or the file's SHA-256 does not start with `sha256_prefix`.
    """
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    incomplete, validator_file = Path(f"{path}{INCOMPLETE_SUFFIX}"), Path(f"{path}.validator")
    # The processes of a distributed run all request the same weights.
    with FileLock(f"{path}.lock"):
        if path.exists():
            return
        tqdm.write(f"Downloading {url}")
        _transfer_with_retries(url, incomplete, validator_file)
        validator_file.unlink(missing_ok=True)
        if sha256_prefix:
            with incomplete.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            if not digest.startswith(sha256_prefix):
                incomplete.unlink()
                raise DownloadError(f"Cannot download {url} (invalid hash: expected {sha256_prefix}, got {digest}).")
        incomplete.replace(path)


def _transfer_with_retries(url: str, incomplete: Path, validator_file: Path) -> None:
    delays, initial_size = iter(RETRY_DELAYS_SECONDS), _get_size(incomplete)
    largest_size = initial_size
    while True:
        try:
            return _transfer(url, incomplete, validator_file)
        except (OSError, HTTPException, ValueError) as error:
            if (size := _get_size(incomplete)) > largest_size:
                delays, largest_size = iter(RETRY_DELAYS_SECONDS), size
            delay = next(delays, None)
            if delay is None or not _is_transient(error, has_connected=largest_size > initial_size):
                raise DownloadError(f"Cannot download {url} ({error}).") from None
            tqdm.write(f"The download failed ({error}). Retrying in {delay} s.")
            time.sleep(delay)


def _get_size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _is_transient(error: Exception, has_connected: bool) -> bool:
    if isinstance(error, HTTPError):
        return error.code >= 500 or error.code in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
    if isinstance(error, URLError):
        # Fail immediately if the machine has been offline from the start.
        return has_connected or isinstance(error.reason, TimeoutError | ConnectionResetError)
    return isinstance(error, TimeoutError | ConnectionError | SSLError | HTTPException)


def _transfer(url: str, incomplete: Path, validator_file: Path) -> None:
    """Make one attempt. With `If-Range`, the server sends the rest of an unchanged file, or else the whole file."""
    offset = _get_size(incomplete)
    validator = validator_file.read_text("latin-1") if offset and validator_file.exists() else ""
    headers = {"Range": f"bytes={offset}-", "If-Range": validator} if validator else {}
    try:
        response = urlopen(Request(url, headers=headers | {"User-Agent": "i2i_zoo"}), timeout=TIMEOUT_SECONDS)
    except HTTPError as error:
        error.close()
        if not validator or error.code != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            raise
        validator_file.unlink()
        return _transfer(url, incomplete, validator_file)
    offset = offset if response.status == HTTPStatus.PARTIAL_CONTENT else 0
    with response, incomplete.open("ab" if offset else "wb") as file:
        if not offset:
            # `If-Range` does not accept a weak ETag.
            etag = response.headers.get("ETag", "W/")
            validator = response.headers.get("Last-Modified", "") if etag.startswith("W/") else etag
            validator_file.write_text(validator, "latin-1")
        total = offset + int(length) if (length := response.headers.get("Content-Length")) else None
        with tqdm(total=total, initial=offset, unit="B", unit_scale=True, disable=None, leave=False) as bar:
            while chunk := response.read1(_CHUNK_BYTES):
                bar.update(file.write(chunk))
        if total is not None and file.tell() < total:
            raise ConnectionError(f"the connection closed after {file.tell():,} of {total:,} bytes")
