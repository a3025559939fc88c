"""The metadata string that identifies the input from which an output file was made."""

_PREFIX = "i2i_zoo:"


def encode_provenance(provenance: str) -> str:
    """Return the metadata value that stores `provenance`, which must be printable ASCII."""
    if not (provenance.isascii() and provenance.isprintable()):
        raise ValueError(f"provenance must be printable ASCII, not {provenance!r}.")
    return _PREFIX + provenance


def decode_provenance(comment: object) -> str | None:
    """Invert `encode_provenance`. Return None if `comment` is any other metadata value."""
    text = comment.decode("latin-1") if isinstance(comment, bytes) else comment
    return text.removeprefix(_PREFIX) if isinstance(text, str) and text.startswith(_PREFIX) else None
