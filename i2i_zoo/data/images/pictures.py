"""The formats for display: still pictures, and animations."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageSequence

from i2i_zoo.data.arrays import IMAGE_CHANNEL_COUNTS, split_alpha
from i2i_zoo.data.images.checks import report_read_errors
from i2i_zoo.data.images.pillow import DECODERS, convert_from_pil
from i2i_zoo.data.images.raster import ArrayRaster, Plane


class PictureRaster(ArrayRaster):
    """A still picture. `decoder` returns it as uint8 or uint16 (H, W, C): gray or RGB, with or without alpha."""

    def __init__(self, path: Path, channels: int, decoder: Callable[[Path], np.ndarray]) -> None:
        super().__init__(path, channels)
        self.decoder, self.is_picture, self.dtype = decoder, True, np.dtype(np.uint8)

    @cached_property
    def size(self) -> tuple[int, int]:  # type: ignore[override]
        """The width and the height. Only a format that Pillow cannot open has to be decoded for them."""
        with report_read_errors(self.path):
            try:
                with Image.open(self.path, formats=DECODERS) as image:
                    # The PNG plugin's own method decodes the pixels, to search for EXIF data behind them.
                    is_transposed = Image.Image.getexif(image).get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
                    return (image.height, image.width) if is_transposed else image.size
            except Image.UnidentifiedImageError:
                height, width, _ = self.load_array().shape
                return width, height

    def load_array(self) -> np.ndarray:
        return self.decoder(self.path)

    def create_plane(self, samples: np.ndarray) -> Plane:
        return split_picture(samples, self.channels)


class AnimationRaster(ArrayRaster):
    """An animated GIF, WebP, AVIF or PNG file, of which `image` is the opened header.

    Attributes:
        loop: The number of repetitions, 0 for no end, or None to play once.
        durations: The milliseconds of each frame. They are set when the frames are decoded.
    """

    def __init__(self, path: Path, channels: int, image: Image.Image) -> None:
        super().__init__(path, channels)
        self.set_shape((getattr(image, "n_frames", 1), image.height, image.width, 4), np.uint8)
        self.own_suffix, self.loop, self.durations = path.suffix.lower(), image.info.get("loop"), list[float]()

    def load_array(self) -> np.ndarray:
        frames, durations = [], []
        with Image.open(self.path, formats=DECODERS) as image:
            for frame in ImageSequence.Iterator(image):
                frames.append(convert_from_pil(frame.convert("RGBA")))
                durations.append(frame.info.get("duration", 0))
        array, self.durations = np.stack(frames), durations
        return array[..., :3] if self.channels in IMAGE_CHANNEL_COUNTS and array[..., 3].min() == 255 else array

    def create_plane(self, samples: np.ndarray) -> Plane:
        return split_picture(samples, self.channels)


def split_picture(pixels: np.ndarray, channels: int) -> Plane:
    """Return (H, W, C) `pixels` with a second or fourth channel as alpha, unless `channels` is C."""
    return Plane(pixels) if pixels.shape[2] == channels or pixels.shape[2] > 4 else Plane(*split_alpha(pixels))
