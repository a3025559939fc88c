"""Decoding, translating and encoding a video's frames."""

from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from i2i_zoo.data.arrays import composite_on_white, convert_color
from i2i_zoo.data.images import check_pixel_count
from i2i_zoo.data.provenance import encode_provenance
from i2i_zoo.data.video_color import BT709, FrameConverter, get_accurate_interpolation
from i2i_zoo.errors import UserError
from i2i_zoo.inference.video.audio import add_audio_tracks
from i2i_zoo.inference.video.containers import FORMATS, VideoFormat, check_complete, open_video
from i2i_zoo.inference.video.timing import TimedDecoder, select_avi_time_base
from i2i_zoo.utils.files import open_atomic

TranslateFn = Callable[[np.ndarray], np.ndarray]
_LIMITED_RANGE = 1


def translate_video(
    translate_fn: TranslateFn,
    source: Path,
    destination: Path,
    announce_size_fn: Callable[[int, int, int], None] | None = None,
    provenance: str | None = None,
) -> int:
    """Translate every frame of a video, keeping timestamps and audio, and return the frame count.

    Args:
        translate_fn: Maps a uint8 (H, W, 3) frame, with its rotation applied, to a uint8 (H, W, 1 or 3) frame.
        source: The input file.
        destination: The output file, written atomically. Its suffix selects one of `FORMATS`.
        announce_size_fn: Called before the first frame with the width, the height and the approximate frame count.
        provenance: Stored for `read_video_provenance`.
    """
    import av

    output_format = FORMATS[destination.suffix.lower()]
    try:
        with open_video(source) as reader:
            check_complete(source, reader.format.name)
            if (video := reader.streams.best("video")) is None or video.codec_context is None:
                raise UserError(f"'{source}' holds no video in a known codec.")
            size = video.codec_context.width, video.codec_context.height
            check_pixel_count(*size)
            if announce_size_fn is not None:
                seconds = (reader.duration or 0) / av.time_base
                announce_size_fn(*size, video.frames or round(seconds * _get_frame_rate(video)))
            with (
                open_atomic(destination) as file,
                av.open(
                    file, "w", output_format.container, container_options=output_format.container_options
                ) as writer,
            ):
                if provenance is not None:
                    writer.metadata["comment"] = encode_provenance(provenance)
                return _transcode(translate_fn, source, video, writer, output_format)
    except av.FFmpegError as error:
        raise UserError(f"Cannot translate the video '{source}': {error.strerror}.") from None


def _get_frame_rate(video: Any) -> Fraction:
    return Fraction(video.guessed_rate or video.average_rate or 25)


def _transcode(translate_fn: TranslateFn, source: Path, video: Any, writer: Any, output_format: VideoFormat) -> int:
    reader, frame_rate = video.container, _get_frame_rate(video)
    is_avi = output_format.container == "avi"
    time_base = select_avi_time_base(source, video.index, frame_rate) if is_avi else Fraction(video.time_base)
    stream = writer.add_stream(output_format.video_codec, frame_rate, output_format.video_options, time_base=time_base)
    audio_tracks = add_audio_tracks(source, reader, writer, output_format)
    origin = Fraction(reader.start_time or 0, 1_000_000) if is_avi else None
    converter, decoder = FrameConverter(), TimedDecoder(video, time_base, frame_rate, origin)

    frame_count, audio_packets = 0, []
    with tqdm(total=video.frames or None, unit="frame", disable=None, leave=False) as bar:
        for packet in reader.demux(video, *(reader.streams[index] for index in audio_tracks)):
            if packet.stream is not video:
                audio_packets += audio_tracks[packet.stream.index].convert_packet(packet)
            for frame, timestamp in decoder.decode_packet(packet) if packet.stream is video else ():
                pixels, is_transposed = _apply_display_matrix(converter.convert_to_rgb(frame), frame)
                if not frame_count:
                    _configure_encoder(stream.codec_context, pixels, video.sample_aspect_ratio, is_transposed)
                output = _convert_to_yuv(translate_fn(pixels), stream.codec_context.pix_fmt)
                output.pts, output.time_base = timestamp, time_base
                writer.mux(stream.encode(output))
                frame_count += 1
                bar.update()
            # The first packet writes the header, which needs the first frame's size.
            if frame_count:
                writer.mux(audio_packets)
                audio_packets.clear()
    if not frame_count:
        raise UserError(f"No frame of '{source}' can be read.")
    writer.mux(stream.encode())
    return frame_count


def _apply_display_matrix(pixels: np.ndarray, frame: Any) -> tuple[np.ndarray, bool]:
    """Rotate and mirror to the nearest right angle. Also returns whether width and height were swapped."""
    if (side_data := frame.side_data.get("DISPLAYMATRIX")) is None:
        return pixels, False
    # The matrix maps (x, y) to (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(side_data, np.int32)[:5].tolist()
    is_transposed = abs(b) > abs(a)
    if is_transposed:
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1], is_transposed


def _configure_encoder(encoder: Any, pixels: np.ndarray, aspect_ratio: Fraction | None, is_transposed: bool) -> None:
    encoder.height, encoder.width = pixels.shape[:2]
    # 4:2:0 subsampling, which every player decodes, needs an even width and height.
    encoder.pix_fmt = "yuv444p" if encoder.height % 2 or encoder.width % 2 else "yuv420p"
    encoder.colorspace = encoder.color_primaries = encoder.color_trc = BT709
    encoder.color_range = _LIMITED_RANGE
    if aspect_ratio:
        encoder.sample_aspect_ratio = 1 / aspect_ratio if is_transposed else aspect_ratio


def _convert_to_yuv(pixels: np.ndarray, pixel_format: str) -> Any:
    from av import VideoFrame

    frame = VideoFrame.from_ndarray(np.ascontiguousarray(convert_color(composite_on_white(pixels), 3)), "rgb24")
    return frame.reformat(
        format=pixel_format, dst_colorspace="ITU709", dst_color_range="MPEG", interpolation=get_accurate_interpolation()
    )
