"""The naming convention for the entries of an item or a batch."""

MASK_SUFFIX = "_mask"
# A step receives the stored labels of `source_mask` as `source_labels`.
LABELS_SUFFIX = "_labels"


def is_mask_key(key: str) -> bool:
    """Return whether the entry `key` is a label mask: uint8 labels, (1, H, W) in an item, never interpolated."""
    return key.endswith(MASK_SUFFIX)
