"""A video's audio streams: copied if the output container supports their codec, and otherwise re-encoded."""

import io
import warnings
from itertools import islice
from pathlib import Path
from typing import Any

from i2i_zoo.inference.video.containers import VideoFormat, open_video

# Every one of the encoders accepts these. Other channel counts are mixed down to stereo.
_SAMPLE_RATE, _LAYOUTS = 48_000, {1: "mono", 6: "5.1", 8: "7.1"}
_BITS_PER_SECOND_PER_CHANNEL = 96_000
_TRIAL_PACKET_COUNT = 8


class AudioTrack:
    """One audio stream of the output.

    Args:
        source_stream: The input's `av.AudioStream`.
        writer: The output container, to which the stream is added.
        codec: The encoder's name, or None to copy the packets.
    """

    def __init__(self, source_stream: Any, writer: Any, codec: str | None) -> None:
        self.is_copied = codec is None
        if self.is_copied:
            self.stream = writer.add_stream_from_template(source_stream)
        else:
            self.stream = writer.add_stream(
                codec, _SAMPLE_RATE, layout=_LAYOUTS.get(source_stream.codec_context.channels, "stereo")
            )
            self.stream.codec_context.bit_rate = _BITS_PER_SECOND_PER_CHANNEL * self.stream.codec_context.channels
            self.stream.metadata.update(
                {key: value for key, value in source_stream.metadata.items() if key == "language"}
            )

    def convert_packet(self, packet: Any) -> list[Any]:
        """Return the output packets for a source `packet`. The last packet is empty and flushes the codecs."""
        if self.is_copied:
            packet.stream = self.stream
            return [packet] if packet.size else []
        frames = [*packet.decode(), *([] if packet.size else [None])]
        return [encoded for frame in frames for encoded in self.stream.encode(frame)]


def add_audio_tracks(source: Path, reader: Any, writer: Any, output_format: VideoFormat) -> dict[int, AudioTrack]:
    """Add a track to `writer` for each audio stream of `reader`, which reads `source`. Return them by stream index."""
    tracks = {}
    for stream in reader.streams.audio:
        if stream.codec_context is None:
            warnings.warn(
                f"Stream {stream.index} of '{source}' has an unknown audio codec. It is left out.", stacklevel=1
            )
        else:
            can_copy = _can_copy(source, stream.index, output_format.container)
            tracks[stream.index] = AudioTrack(stream, writer, None if can_copy else output_format.audio_codec)
    return tracks


def _can_copy(source: Path, stream_index: int, container: str) -> bool:
    """Test a stream copy in memory. Muxers list codecs that they then reject, or store under another codec's tag."""
    import av

    try:
        with open_video(source) as reader:
            stream = reader.streams[stream_index]
            codec_id = stream.codec_context.codec.id
            with av.open(buffer := io.BytesIO(), "w", container) as writer:
                track = AudioTrack(stream, writer, None)
                for packet in islice(reader.demux(stream), _TRIAL_PACKET_COUNT):
                    writer.mux(track.convert_packet(packet))
        buffer.seek(0)
        with av.open(buffer, "r") as copy:
            return copy.streams.audio[0].codec_context.codec.id == codec_id
    except (av.FFmpegError, ValueError, IndexError, AttributeError):
        return False
