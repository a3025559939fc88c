"""Translating a video, frame by frame. PyAV is imported lazily, so that image commands start faster."""

from i2i_zoo.inference.video.containers import FORMATS, read_video_provenance
from i2i_zoo.inference.video.transcoding import translate_video

__all__ = ["FORMATS", "read_video_provenance", "translate_video"]
