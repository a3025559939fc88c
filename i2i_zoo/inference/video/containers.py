"""The supported containers, and parsing of their headers."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from i2i_zoo.data.provenance import decode_provenance
from i2i_zoo.errors import UserError

_H264_OPTIONS = dict(crf="16", preset="veryfast")


class VideoFormat(NamedTuple):
    """FFmpeg's names for an output's muxer and encoders. `audio_codec` is for audio that cannot be copied."""

    container: str
    video_codec: str = "libx264"
    video_options: dict[str, str] = _H264_OPTIONS
    audio_codec: str = "aac"
    container_options: dict[str, str] | None = None


# By the output's suffix.
FORMATS = {
    ".mp4": VideoFormat("mp4"),
    ".m4v": VideoFormat("mp4"),
    ".mov": VideoFormat("mov"),
    ".mkv": VideoFormat("matroska"),
    ".webm": VideoFormat("webm", "libvpx-vp9", {"crf": "20", "b": "0", "cpu-used": "4"}, "libopus"),
    # AVI stores frames in decoding order without presentation times, so it gets no B-frames. Nor may an audio
    # encoder's delay shift the video, which would lengthen its first frame.
    ".avi": VideoFormat(
        "avi", "libx264", _H264_OPTIONS | dict(bf="0"), "pcm_s16le", dict(avoid_negative_ts="disabled")
    ),
}
# A file's content selects the demuxer. The allowlist excludes playlists, which can name other files and hosts.
_DEMUXERS = dict(format_whitelist="mov,matroska,avi")
# The top-level elements that hold media. Phones append other data, whose bytes are not a valid length.
_MEDIA_ELEMENTS = b"mdat", b"moov", b"moof", b"RIFF", b"\x18\x53\x80\x67"


@contextmanager
def open_video(path: Path) -> Iterator[Any]:
    """Open `path` as a PyAV input container, with only the supported demuxers."""
    import av

    with path.open("rb") as file, av.open(file, "r", container_options=_DEMUXERS) as reader:
        yield reader


def read_video_provenance(path: Path) -> str | None:
    """Return the `provenance` that `translate_video` stored in the header of `path`, or None for any other file."""
    import av

    try:
        with open_video(path) as reader:
            return decode_provenance(reader.metadata.get("comment") or reader.metadata.get("COMMENT"))
    except (av.FFmpegError, OSError, ValueError):
        return None


def check_complete(path: Path, demuxer: str) -> None:
    """Raise `UserError` if `path` is shorter than its headers declare. FFmpeg reports that as a normal end of file."""
    offset, file_size = 0, path.stat().st_size
    with path.open("rb") as file:
        while offset < file_size:
            file.seek(offset)
            name, length = _read_element_header(file, demuxer)
            if length is None:
                return
            offset += length
            if offset > file_size and name in _MEDIA_ELEMENTS:
                raise UserError(
                    f"'{path}' is truncated: it has {file_size:,} of at least {offset:,} bytes. Copy it again, or "
                    "keep the intact part with: ffmpeg -i INPUT -c copy OUTPUT"
                )


def _read_element_header(file: BinaryIO, demuxer: str) -> tuple[bytes, int | None]:
    """Return a top-level element's name and total length, which is None if undeclared, as in a live recording."""
    header = file.read(16).ljust(16, b"\0")
    if "avi" in demuxer:
        length = int.from_bytes(header[4:8], "little")
        return header[:4], 8 + length if 0 < length < 2**32 - 1 else None
    if "matroska" in demuxer:
        # An EBML length's leading zeros give its width, and all ones mean that it is unknown.
        width = 9 - header[4].bit_length()
        length = int.from_bytes(header[4 : 4 + width]) & (unknown := 2 ** (7 * width) - 1)
        return header[:4], 4 + width + length if length != unknown and width <= 8 else None
    length = int.from_bytes(header[:4])
    length = int.from_bytes(header[8:16]) if length == 1 else length
    return header[4:8], length if length >= 8 else None
