"""The limits that every decoder checks from a file's header, before it decodes any pixel, and their errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image

from i2i_zoo.errors import UserError

# Of an image that is read whole. With more than four bands, the limit is on the samples.
MAX_PIXELS = 80_000_000
# Of a file that is decoded whole, with all its slices.
MAX_VOLUME_SAMPLES = 2**30
MAX_SLICE_COUNT = 2**16
# Of a TIFF that is read by regions. Translation holds a row of tiles, so its memory grows with the width.
MAX_STREAMED_SIDE, MAX_ROW_SAMPLES = 2**18, 2**19


class ImageError(UserError):
    """One image cannot be read. Callers may skip it and continue with the others."""


class BandCountError(ImageError):
    """An image's bands do not suit the model's channels."""


def check_pixel_count(width: int, height: int, band_count: int = 1, advice: str = "") -> None:
    """Raise `ImageError`, which ends with `advice`, unless an image of this shape may be read whole."""
    limit = 4 * MAX_PIXELS // max(band_count, 4)
    if not 0 < width * height <= limit:
        raise ImageError(f"An image may have 1 to {limit:,} pixels, not {width}x{height}. {advice}".rstrip())


def check_frame_count(frame_count: int, unit: str = "frames") -> None:
    """Raise `ImageError` unless `frame_count` is 1. `unit` is the format's term for frames."""
    if frame_count != 1:
        raise ImageError(f"it has {frame_count} {unit}, and one image is expected. Save each as a separate file.")


def make_band_error(band_count: int) -> ImageError:
    """Return the error for a file whose format is read only as grayscale or RGB, but has `band_count` bands."""
    return ImageError(f"it has {band_count} bands, which are not gray or RGB with optional alpha. Save it as TIFF.")


@contextmanager
def report_read_errors(path: Path) -> Iterator[None]:
    """Raise any error of a decoder in this context as an `ImageError` that names `path`."""
    try:
        yield
    except Image.UnidentifiedImageError:
        cause = "it is not an image of a known kind" if path.stat().st_size else "it is empty"
    except Image.DecompressionBombError:
        cause = f"it has more than the limit of {MAX_PIXELS:,} pixels. Save it as a tiled TIFF"
    except BandCountError as error:
        raise BandCountError(f"Cannot read '{path}': {error}") from None
    except ImportError:
        raise
    except Exception as error:  # The decoders report corruption through exceptions that share no base.
        cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    else:
        return
    raise ImageError(f"Cannot read '{path}': {cause}.") from None
