"""Preserving frame timestamps between any two supported containers."""

from collections import deque
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from i2i_zoo.inference.video.containers import open_video

_MILLISECOND = Fraction(1, 1000)


def select_avi_time_base(source: Path, stream_index: int, frame_rate: Fraction) -> Fraction:
    """Return the longest time base `1 / (n * frame_rate)` that represents each frame time of `source` within 1 ms.

    AVI has one chunk for each tick of its time base, and an empty chunk repeats the previous frame.
    """
    with open_video(source) as reader:
        stream, is_avi = reader.streams[stream_index], reader.format.name == "avi"
        timestamps = [packet.dts if is_avi else packet.pts for packet in reader.demux(stream) if packet.size]
        seconds = np.array([timestamp for timestamp in timestamps if timestamp is not None]) * float(stream.time_base)
    for divisor in range(1, int(1000 / frame_rate) + 1):
        ticks = (seconds - seconds[:1]) * float(frame_rate * divisor)
        if (abs(ticks - ticks.round()) <= float(_MILLISECOND * frame_rate * divisor)).all():
            return 1 / (frame_rate * divisor)
    return min(_MILLISECOND, 1 / frame_rate)


class TimedDecoder:
    """Decodes a video stream, and gives its frames strictly increasing timestamps in `time_base`.

    Args:
        stream: The input's `av.VideoStream`.
        time_base: The unit of the output timestamps, in seconds.
        frame_rate: Frames per second, for frames that have no timestamp.
        origin: The time in seconds that becomes timestamp 0, for an output that cannot start later. None keeps times.
    """

    def __init__(self, stream: Any, time_base: Fraction, frame_rate: Fraction, origin: Fraction | None) -> None:
        self.stream, self.time_base, self.frame_duration, self.origin = stream, time_base, 1 / frame_rate, origin
        self.previous: tuple[Fraction, int] | None = None
        self.offset = Fraction(0)
        # AVI has no presentation times, and FFmpeg's estimates are wrong: frame n is shown at the time of chunk n.
        self.is_avi = stream.container.format.name == "avi"
        self.chunk_timestamps: deque[int] = deque()
        # Frame threads would delay frames beyond the reorder depth.
        stream.codec_context.thread_type = "SLICE"

    def decode_packet(self, packet: Any) -> Iterator[tuple[Any, int]]:
        """Yield each frame that `packet` completes, with its output timestamp."""
        if self.is_avi and packet.size:
            self.chunk_timestamps.append(packet.dts)
        for frame in packet.decode():
            # Drop the timestamps of chunks that produced no frame.
            while len(self.chunk_timestamps) > self.stream.codec_context.reorder_depth + 1:
                self.chunk_timestamps.popleft()
            yield (
                frame,
                self._convert_timestamp(self.chunk_timestamps.popleft() if self.chunk_timestamps else frame.pts),
            )

    def _convert_timestamp(self, source_timestamp: int | None) -> int:
        if source_timestamp is not None:
            seconds = source_timestamp * Fraction(self.stream.time_base)
        else:
            seconds = self.previous[0] + self.frame_duration if self.previous else Fraction(0)
        if self.previous is None and self.origin is not None:
            # The first frame falls exactly on a tick, so that rounding does not disturb the later ones.
            self.offset = seconds - max((seconds - self.origin) // self.time_base, 0) * self.time_base
        timestamp = round((seconds - self.offset) / self.time_base)
        self.previous = seconds, timestamp if self.previous is None else max(timestamp, self.previous[1] + 1)
        return self.previous[1]
