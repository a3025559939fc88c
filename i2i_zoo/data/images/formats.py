"""The file formats, by their suffixes and signatures."""

from contextlib import suppress
from pathlib import Path

# Pillow's name of each format for display that can be written.
PICTURE_FORMATS = {
    ".apng": "PNG",
    ".avif": "AVIF",
    ".bmp": "BMP",
    ".gif": "GIF",
    ".jfif": "JPEG",
    ".jpeg": "JPEG",
    ".jpg": "JPEG",
    ".pgm": "PPM",
    ".png": "PNG",
    ".ppm": "PPM",
    ".webp": "WEBP",
}
ANIMATION_SUFFIXES = (".gif", ".webp", ".avif", ".apng")
TIFF_SUFFIXES = (".tif", ".tiff", ".ome.tif", ".ome.tiff")
NIFTI_SUFFIXES = (".nii", ".nii.gz")
WRITABLE_SUFFIXES = (*PICTURE_FORMATS, *TIFF_SUFFIXES, *NIFTI_SUFFIXES, ".dcm", ".npy")
_JPEG_2000_SUFFIXES = (".j2c", ".j2k", ".jp2", ".jpf", ".jpx")
_HEIF_SUFFIXES = (".heic", ".heif", ".hif")
_READ_ONLY_PICTURES = (*_JPEG_2000_SUFFIXES, *_HEIF_SUFFIXES, ".jpe", ".jxl", ".mpo", ".pbm", ".pnm", ".qoi", ".tga")
READABLE_SUFFIXES = (*WRITABLE_SUFFIXES, *_READ_ONLY_PICTURES, ".btf", ".svs", ".dicom", ".ima")
# A file with one of these suffixes is taken to be one picture without opening it.
STILL_SUFFIXES = frozenset([*PICTURE_FORMATS, *_READ_ONLY_PICTURES]) - set(ANIMATION_SUFFIXES)
_CAMERA_RAW = ".3fr .arw .cr2 .cr3 .crw .dng .iiq .nef .nrw .orf .pef .raf .raw .rw2 .srw .x3f"
_OTHER_UNSUPPORTED = ".czi .dds .exr .fits .hdr .jxr .lif .mha .mrxs .nd2 .ndpi .nrrd .pcx .psb .psd .xcf"
# Image formats that cannot be read. `find_images` lists them anyway, so that none is skipped silently.
UNSUPPORTED_SUFFIXES = (*_CAMERA_RAW.split(), *_OTHER_UNSUPPORTED.split())
TIFF_SIGNATURES = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
# The bytes that hold the signature of every format. DICOM's ends last.
HEADER_LENGTH = 132
_DOUBLE_SUFFIXES = (".nii.gz", ".ome.tif", ".ome.tiff")
_KNOWN_SUFFIXES = frozenset(READABLE_SUFFIXES + UNSUPPORTED_SUFFIXES)


def get_suffix(path: Path) -> str:
    """Return the suffix of `path` in lowercase, such as ".nii.gz", or "" if it is not that of an image format."""
    name = path.name.lower()
    suffix = next(filter(name.endswith, _DOUBLE_SUFFIXES), path.suffix.lower())
    return suffix if suffix in _KNOWN_SUFFIXES else ""


def get_stem(path: Path) -> str:
    """Return the name of `path` without its `get_suffix`."""
    return path.name[: len(path.name) - len(get_suffix(path))]


def replace_suffix(path: Path, ending: str) -> Path:
    """Return `path` with `ending` instead of its `get_suffix`."""
    return path.with_name(get_stem(path) + ending)


def is_supported(path: Path) -> bool:
    """Return whether `path` may be readable. The suffix decides, since many raw files are TIFFs with a preview page."""
    return get_suffix(path) not in UNSUPPORTED_SUFFIXES


def is_image_file(path: Path) -> bool:
    """Return whether `path` has an image's suffix, or is DICOM under a scanner's name such as `IM0001` or a UID."""
    if get_suffix(path):
        return True
    if not path.suffix[1:].isalpha() and path.name.upper() != "DICOMDIR" and path.is_file():
        with suppress(OSError), path.open("rb") as file:
            return has_dicom_signature(file.read(HEADER_LENGTH))
    return False


def has_dicom_signature(header: bytes) -> bool:
    """Return whether `header`, the first bytes of a file, is DICOM's."""
    return header[128:132] == b"DICM"
