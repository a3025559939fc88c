"""Translating videos: frames, timestamps, color and audio."""

import random
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest

from i2i_zoo import Translator
from i2i_zoo.errors import UserError
from i2i_zoo.inference.video import FORMATS, read_video_provenance, translate_video
from tests.helpers import NTSC, make_test_image, write_test_video


def decode_video(path):
    with av.open(path) as file:
        frames = list(file.decode(video=0))
        pixels = np.stack([frame.to_ndarray(format="rgb24") for frame in frames]).astype(float)
        return pixels, [frame.time for frame in frames], file.streams.video[0].guessed_rate


def make_frames(count, width=64, height=48):
    return [np.array(make_test_image(width, height, seed)) for seed in range(count)]


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("size", [(96, 64), (65, 47)])
def test_every_frame_keeps_its_index_size_and_colors(suffix, size):
    # Uniform colors, which compression does not blur.
    frames = [np.tile(frame[:1, :1], (*size[::-1], 1)) for frame in make_frames(7)]
    assert translate_video(lambda x: 255 - x, write_test_video("in.mp4", frames), Path(f"out{suffix}")) == 7
    pixels, times, frame_rate = decode_video(f"out{suffix}")
    assert abs(pixels - (255 - np.stack(frames))).mean((1, 2)).max() <= 4
    assert float(frame_rate) == pytest.approx(NTSC, rel=1e-3)
    assert np.diff(times) == pytest.approx(float(1 / NTSC), abs=1e-3)
    assert translate_video(lambda x: x, Path(f"out{suffix}"), Path("again.mp4")) == 7


def test_a_phones_clip_keeps_its_timestamps_and_audio_and_is_rotated():
    frames = make_frames(5)
    clip = write_test_video("in.MOV", frames, times=[0, 1, 4, 5, 11], rotation=-90, has_audio=True)
    translate_video(lambda x: x, clip, Path("out.mp4"))
    pixels, times, _ = decode_video("out.mp4")
    assert abs(pixels - np.rot90(frames, -1, axes=(1, 2))).mean() < 5
    assert times == pytest.approx(decode_video(clip)[1])
    audio_packets = [[bytes(packet) for packet in av.open(path).demux(audio=0)] for path in (clip, "out.mp4")]
    assert audio_packets[0] == audio_packets[1] and len(audio_packets[0]) > 3


def test_one_member_and_one_noise_serve_the_whole_clip(run_cli, council_run):
    write_test_video("in.mkv", make_frames(1) * 4)
    assert "4 frames into out/in_1.mkv" in run_cli(
        "translate", council_run, "in.mkv", "out", "--samples", 2, "--seed", 3
    )
    first_frame, clips = (
        decode_video("in.mkv")[0][0].astype(np.uint8),
        [decode_video(f"out/in_{n}.mkv")[0] for n in (0, 1)],
    )
    errors = [
        [abs(frame - Translator.from_checkpoint(council_run)(first_frame, seed)).mean() for frame in clips[1]]
        for seed in (3, 4)
    ]
    assert max(errors[1]) < min(errors[0]) / 3


def test_a_non_video_is_rejected_and_writes_nothing(run_cli_expect_error, trained_run):
    contents = write_test_video("intact.mp4", make_frames(3)).read_bytes()
    Path("cut.mp4").write_bytes(contents[:500])
    Path("list.mp4").write_text("ffconcat version 1.0\nfile intact.mp4\n")
    for name in ("cut.mp4", "list.mp4"):
        with pytest.raises(UserError, match=name):
            translate_video(lambda x: x, Path(name), Path("out.mp4"))
    assert "overwrite an input" in run_cli_expect_error("translate", trained_run, "intact.mp4", ".")
    assert "end in one of .mp4" in run_cli_expect_error("translate", trained_run, "intact.mp4", "out.png")
    assert sorted(path.name for path in Path().iterdir()) == ["cut.mp4", "intact.mp4", "list.mp4"]


@pytest.mark.parametrize("suffix", FORMATS)
def test_provenance_round_trips(suffix):
    clip = write_test_video("in.mp4", make_frames(2))
    translate_video(lambda x: x, clip, output := Path(f"out{suffix}"), provenance="source=0f3a; seed 1")
    assert read_video_provenance(output) == "source=0f3a; seed 1"
    output.write_bytes(b"corrupt")
    assert [read_video_provenance(path) for path in (clip, output, Path("missing.mp4"))] == [None] * 3


def write_clip(name, frames, milliseconds=None, codec="libx264", audio=None, setup=None, options={}, **tags):
    """Write RGB arrays or `av.VideoFrame`s as a video. `audio` is a codec, a sample rate and a layout."""
    milliseconds = milliseconds or [40 * index for index in range(len(frames))]
    time_base = Fraction(1, 25 if name.endswith("avi") else 1000)
    with av.open(name, "w", options=options) as file:
        if isinstance(frames[0], np.ndarray):
            frames = [av.VideoFrame.from_ndarray(pixels, "rgb24").reformat(format="yuv420p") for pixels in frames]
        stream = file.add_stream(codec, 25, dict(crf="4", preset="veryfast") if codec == "libx264" else {})
        codec_parameters = dict(width=frames[0].width, height=frames[0].height, pix_fmt=frames[0].format.name, **tags)
        for key, value in (codec_parameters | dict(time_base=time_base)).items():
            setattr(stream.codec_context, key, value)
        stream.time_base = time_base
        if setup:
            setup(stream)
        if audio:
            audio_stream = file.add_stream(audio[0], audio[1], layout=audio[2])
            samples = np.sin(2 * np.pi * 440 * np.arange(audio[1]) / audio[1]).astype(np.float32) / 2
            tone = av.AudioFrame.from_ndarray(
                np.tile(samples, (audio_stream.codec_context.channels, 1)), "fltp", audio[2]
            )
            tone.sample_rate, tone.pts = audio[1], 0
            file.mux([*audio_stream.encode(tone), *audio_stream.encode()])
        for time, frame in zip(milliseconds, frames, strict=True):
            frame.pts, frame.time_base = round(Fraction(time, 1000) / time_base), time_base
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return Path(name)


def collect_inputs(clip):
    """Return the frames that `translate_video` passes to the model."""
    inputs = []
    translate_video(lambda pixels: inputs.append(pixels) or pixels[:16, :16], clip, Path("out.mp4"))
    return np.array(inputs, float)


def encode_yuv(signal, luma_weights, bit_depth=8):
    """Encode non-linear RGB in [0, 1] as an untagged limited-range 4:4:4 frame, by the standards' equations."""
    red_weight, blue_weight = luma_weights
    luma = signal @ [red_weight, 1 - red_weight - blue_weight, blue_weight]
    chroma = [(signal[..., 2] - luma) / (2 - 2 * blue_weight), (signal[..., 0] - luma) / (2 - 2 * red_weight)]
    planes = np.rint(np.stack([16 + 219 * luma, *(128 + 224 * plane for plane in chroma)]) * 2 ** (bit_depth - 8))
    frame = av.VideoFrame(*luma.shape[::-1], "yuv444p" if bit_depth == 8 else "yuv444p10le")
    for plane, values in zip(frame.planes, planes.astype("u1" if bit_depth == 8 else "<u2"), strict=True):
        np.frombuffer(plane, values.dtype).reshape(plane.height, -1)[:, : plane.width] = values
    return frame


BT601, BT709, BT2020 = (0.299, 0.114), (0.2126, 0.0722), (0.2627, 0.0593)


@pytest.mark.parametrize(
    ("size", "luma_weights", "tags"),
    [
        ((1280, 32), BT709, {}),
        ((32, 720), BT709, {}),
        ((720, 32), BT601, {}),
        ((1280, 32), BT601, dict(colorspace=6)),
        ((64, 32), BT709, dict(colorspace=1)),
    ],
)
def test_the_color_matrix_follows_the_tag_or_else_the_size(size, luma_weights, tags):
    expected = np.full((*size[::-1], 3), (40, 200, 90))
    clip = write_clip("in.mp4", [encode_yuv(expected / 255, luma_weights)], **tags)
    assert abs(collect_inputs(clip) - expected).max() <= 2
    assert abs(decode_video("out.mp4")[0] - expected[0, 0]).max() <= 3


@pytest.mark.parametrize("transfer", ["hlg", pytest.param("pq", marks=pytest.mark.slow)])
def test_hdr_keeps_midtones_and_colors_and_does_not_clip_highlights(transfer):
    expected = np.array(make_test_image(64, 48)) * 0.78
    # ITU-R BT.2087's matrix from BT.709 to BT.2020, with diffuse white at 203 cd/m².
    to_bt2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    nits = 203 * (expected / 255) ** 2.4 @ to_bt2020.T
    nits[:16] = np.repeat([203, 300, 500, 1000], 16)[:, None]
    if transfer == "hlg":
        scene = nits / 1000 * (nits @ [0.2627, 0.6780, 0.0593] / 1000)[..., None] ** (-1 / 6)
        logarithm = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
        signal = np.where(scene < 1 / 12, np.sqrt(3 * scene), logarithm)
    else:
        power = (nits / 10_000) ** 0.1593018
        signal = ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    tags = dict(colorspace=9, color_primaries=9, color_trc=18 if transfer == "hlg" else 16, color_range=1)
    (pixels,) = collect_inputs(write_clip("in.mov", [encode_yuv(signal, BT2020, 10)], **tags))
    assert abs(pixels - expected)[16:].mean() < 3
    highlights = pixels[8, 8::16, 1]
    assert highlights[0] > 225 and (np.diff(highlights) > 1).all()
    with av.open("out.mp4") as file:
        output = next(file.decode(video=0))
        assert (output.colorspace, output.color_primaries, output.color_trc) == (1, 1, 1)


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_the_display_matrix_is_applied(degrees, is_mirrored):
    stored = collect_inputs(write_clip("plain.mp4", make_frames(1)))[0]
    clip = write_clip(
        "in.mp4", make_frames(1), setup=lambda stream: stream.set_display_rotation(degrees, hflip=is_mirrored)
    )
    expected = np.rot90(stored, degrees // 90)
    assert np.array_equal(collect_inputs(clip)[0], expected[:, ::-1] if is_mirrored else expected)


def read_frame_times(path):
    with av.open(path) as file:
        # An AVI's times are its chunks' positions, which FFmpeg gives as decoding times.
        key = "dts" if str(path).endswith("avi") else "pts"
        return sorted(float(getattr(packet, key) * packet.time_base) for packet in file.demux(video=0) if packet.size)


@pytest.mark.parametrize("suffix", [".avi", ".mp4", ".mkv", ".webm"])
@pytest.mark.parametrize("source", ["variable.mp4", "delayed.mkv", "dropped.avi", "h264.avi"])
@pytest.mark.parametrize("audio", [None, ("aac", 48000, "mono")])
def test_frame_times_are_kept(source, suffix, audio):
    rng = random.Random(source + suffix)
    intervals = [40 * rng.choice([1, 1, 9]) if source.endswith("avi") else rng.randint(8, 200) for _ in range(11)]
    milliseconds = np.cumsum([5000 * (source == "delayed.mkv" and not audio), *intervals]).tolist()
    clip = write_clip(source, make_frames(12), milliseconds, "mpeg4" if source == "dropped.avi" else "libx264", audio)
    assert translate_video(lambda x: x, clip, Path(f"out{suffix}")) == 12
    assert np.diff(read_frame_times(f"out{suffix}")) == pytest.approx(np.diff(read_frame_times(clip)), abs=0.0021)


def test_an_avi_with_b_frames_keeps_its_order_and_rate():
    frames = [np.roll(make_frames(1)[0], index, axis=1) for index in range(12)]
    translate_video(lambda x: x, write_clip("in.avi", frames), Path("out.mp4"))
    pixels, times, _ = decode_video("out.mp4")
    assert [abs(frame - frames).mean((1, 2, 3)).argmin() for frame in pixels] == list(range(12))
    assert times == pytest.approx(np.arange(12) / 25)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("in.mkv", {}),
        ("in.avi", {}),
        ("in.mp4", dict(movflags="faststart")),
        ("in.mov", dict(movflags="frag_keyframe+empty_moov")),
    ],
)
def test_a_truncated_file_is_rejected_and_trailing_data_is_not(name, options):
    contents = write_clip(name, make_frames(20), options=options).read_bytes()
    for fraction in (0.3, 0.5, 0.95):
        Path(name).write_bytes(contents[: int(fraction * len(contents))])
        with pytest.raises(UserError, match=f"'{name}' is truncated"):
            translate_video(lambda x: x, Path(name), Path("out.mp4"))
    assert [path.name for path in Path().iterdir()] == [name]
    Path(name).write_bytes(contents + b"a phone's own trailer")
    assert translate_video(lambda x: x, Path(name), Path("out.mp4")) == 20


def test_a_live_recording_without_a_length_is_translated():
    assert len(collect_inputs(write_clip("in.mkv", make_frames(3), options=dict(live="1")))) == 3


@pytest.mark.parametrize("suffix", [".mp4", ".mov", ".mkv", ".webm", ".avi"])
@pytest.mark.parametrize(
    ("source", "audio"),
    [
        ("in.mp4", ("aac", 44100, "stereo")),
        ("in.mkv", ("libopus", 48000, "stereo")),
        ("in.mkv", ("flac", 22050, "mono")),
        ("in.mkv", ("ac3", 48000, "5.1(side)")),
        ("in.avi", ("pcm_u8", 11025, "mono")),
        ("in.avi", ("adpcm_ms", 8000, "stereo")),
        ("in.mov", ("pcm_s24be", 96000, "stereo")),
    ],
)
def test_audio_is_preserved_in_every_container(source, audio, suffix):
    translate_video(lambda x: x, write_clip(source, make_frames(2, 16, 16), audio=audio), Path(f"out{suffix}"))
    with av.open(f"out{suffix}") as file:
        resampler = av.AudioResampler("flt", "mono", 8000)
        frames = [output for frame in file.decode(audio=0) for output in resampler.resample(frame)]
    samples = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    assert len(samples) / 8000 == pytest.approx(1, abs=0.06 if audio[1] > 8000 else 0.15)
    assert abs(np.fft.rfft(samples, 8000)).argmax() == 440 and samples.std() > 0.2
