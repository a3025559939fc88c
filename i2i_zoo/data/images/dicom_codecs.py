"""A decoding plugin for pydicom: lossless JPEG, 12-bit JPEG and JPEG-LS through imagecodecs.

Archives often store CT and MR that way, and pydicom's own plugins for them need further packages.
"""

from typing import Any

from pydicom import uid
from pydicom.pixels import get_decoder

_JPEG_LS_SYNTAXES = uid.JPEGLSLossless, uid.JPEGLSNearLossless
# pydicom reads this attribute and `is_available` from a plugin's module.
DECODER_DEPENDENCIES = dict.fromkeys(
    [uid.JPEGLossless, uid.JPEGLosslessSV1, uid.JPEGExtended12Bit, *_JPEG_LS_SYNTAXES], ("imagecodecs",)
)


def is_available(transfer_syntax: str) -> bool:
    """Return whether `decode_frame` takes `transfer_syntax`."""
    return transfer_syntax in DECODER_DEPENDENCIES


def decode_frame(data: bytes, runner: Any) -> bytes:
    """Return the interleaved samples of one frame, in the color space that the file's tags name."""
    import imagecodecs

    if runner.transfer_syntax in _JPEG_LS_SYNTAXES:
        samples = imagecodecs.jpegls_decode(data)
    else:
        space = "RGB" if runner.samples_per_pixel == 3 else None
        samples = imagecodecs.jpeg8_decode(data, colorspace=space, outcolorspace=space)
    runner.set_option("planar_configuration", 0)
    return samples.astype(f"<u{runner.bits_allocated // 8}").tobytes()


def register_plugin() -> None:
    """Add this module to pydicom's decoders. It is tried after the plugins that are installed."""
    for transfer_syntax in DECODER_DEPENDENCIES:
        get_decoder(transfer_syntax).add_plugin("i2i_zoo", (__name__, decode_frame.__name__))
