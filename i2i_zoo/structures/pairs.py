"""The entries of a pair that an item includes besides its unpaired images."""

from collections.abc import Mapping
from typing import Any

PAIRED_PREFIX = "paired_"


def select_pair_entries(batch: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return `batch` with `source`, `truth` and `source_mask` taken from its `paired_*` entries, if it has any."""
    if f"{PAIRED_PREFIX}truth" not in batch:
        return None
    return {**batch, **{key.removeprefix(PAIRED_PREFIX): batch[key] for key in batch if key.startswith(PAIRED_PREFIX)}}
