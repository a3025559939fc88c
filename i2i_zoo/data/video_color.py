"""Converting FFmpeg's frames to 8-bit RGB with BT.709 primaries and standard dynamic range (SDR)."""

from functools import cache
from typing import Any

import numpy as np

# Code points of ITU-T H.273.
BT709, _UNSPECIFIED, _BT601, _BT2020 = 1, 2, 6, 9
HDR_TRANSFERS = 16, 18  # PQ and HLG.
# BT.2020, DCI-P3 and Display P3. The primaries of standard definition are within a few levels of BT.709's.
_WIDE_PRIMARIES = _BT2020, 11, 12
# Diffuse white in HDR (ITU-R BT.2408), and the fraction of it above which highlights are compressed.
_REFERENCE_WHITE_NITS, _KNEE = 203, 0.6


class FrameConverter:
    """Converts the frames of one stream. It caches its filter graph, whose color table takes seconds to compute."""

    def __init__(self) -> None:
        self._graph: Any = None
        self._graph_key: tuple[object, ...] = ()

    def convert_to_rgb(self, frame: Any) -> np.ndarray:
        """Return the `av.VideoFrame` as uint8 (H, W, 3). Its missing color tags are set to players' defaults."""
        is_hdr = frame.color_trc in HDR_TRANSFERS
        if is_hdr and frame.color_primaries == _UNSPECIFIED:
            frame.color_primaries = _BT2020
        if frame.colorspace == _UNSPECIFIED and not frame.format.is_rgb:
            frame.colorspace = _infer_color_matrix(frame)
        if not is_hdr and frame.color_primaries not in _WIDE_PRIMARIES:
            return frame.to_ndarray(format="rgb24", interpolation=get_accurate_interpolation())
        key = frame.width, frame.height, frame.format.name, frame.colorspace, frame.color_range, is_hdr
        if key != self._graph_key:
            self._graph, self._graph_key = _build_graph(frame, is_hdr), key
        if frame.color_trc == _UNSPECIFIED:
            frame.color_trc = BT709
        self._graph.push(frame)
        pixels = self._graph.pull().to_ndarray()
        return _compute_tone_curve()[pixels] if is_hdr else pixels


def get_accurate_interpolation() -> int:
    """Return swscale flags that round. Its default YUV conversion truncates, which darkens frames by 1 to 2 levels."""
    from av.video.reformatter import Interpolation

    return Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


def _infer_color_matrix(frame: Any) -> int:
    if frame.color_primaries == _BT2020:
        return _BT2020
    return BT709 if frame.width >= 1280 or frame.height > 576 else _BT601


def _build_graph(frame: Any, is_hdr: bool) -> Any:
    """Build the conversion filter graph. HDR stays 16-bit PQ, as `scale` would clip highlights or dim diffuse white."""
    from av.filter import Graph

    graph = Graph()
    source = graph.add(
        "buffer",
        video_size=f"{frame.width}x{frame.height}",
        pix_fmt=frame.format.name,
        time_base="1/1",
        colorspace=str(int(frame.colorspace)),
        range=str(int(frame.color_range)),
    )
    transfer = "smpte2084" if is_hdr else "bt709"
    scale = graph.add("scale", out_primaries="bt709", out_transfer=transfer, intent="relative_colorimetric")
    graph.link_nodes(source, scale, graph.add("format", "rgb48le" if is_hdr else "rgb24"), graph.add("buffersink"))
    graph.configure()
    return graph


@cache
def _compute_tone_curve() -> np.ndarray:
    """Return the 8-bit SDR level of each 16-bit PQ code: SMPTE ST 2084, a Reinhard shoulder, then BT.1886's gamma."""
    power = np.linspace(0, 1, 2**16) ** (32 / 2523)
    nits = 10_000 * (np.maximum(power - 107 / 128, 0) / (2413 / 128 - 299 / 16 * power)) ** (8192 / 1305)
    light = nits / _REFERENCE_WHITE_NITS
    excess = np.maximum(light - _KNEE, 0)
    light = np.minimum(light, _KNEE) + excess / (1 + excess / (1 - _KNEE))
    return np.rint(255 * light ** (1 / 2.4)).astype(np.uint8)
