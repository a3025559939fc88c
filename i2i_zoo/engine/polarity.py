"""Deciding whether a run trains on negatives of its source images.

A generator keeps bright regions bright. Given bright nuclei on black and dark nuclei on pink, it matches the target's
colors soonest by exchanging nuclei and background, and no unpaired loss detects that.
"""

from collections.abc import Mapping
from typing import Any

import torch

from i2i_zoo.data.loading import SampleIndex
from i2i_zoo.errors import UserError
from i2i_zoo.evaluation.reports import select_evenly_spaced
from i2i_zoo.models import Method
from i2i_zoo.models.losses.masks import RegionPreservationLoss
from i2i_zoo.models.losses.pixel import EdgeLoss, ImageDistance
from i2i_zoo.structures.foreground import measure_polarity

_ITEM_COUNT = 64
# A domain has a polarity if this fraction of its images has a `measure_polarity` beyond one of these. The first is
# strict, because most photographs are somewhat dark.
_MIN_AGREEMENT, _MIN_BRIGHT_POLARITY, _MAX_DARK_POLARITY = 0.8, 0.5, -0.1


def select_polarity(
    setting: Any,
    model: Method,
    items: Any,
    stored_meta: Mapping[str, Any] | None,
    is_resuming: bool,
    messages: list[str],
) -> tuple[bool, bool]:
    """Return `Method.is_inverted` for a run.

    Args:
        setting: The config's `invert_source`: True, False, "auto" to decide from `items`, or None.
        model: The method.
        items: The training data set, indexed by `SampleIndex`.
        stored_meta: That of the checkpoint that supplies the weights, if any. It decides unless `setting` is a bool.
        is_resuming: Whether the run continues that checkpoint.
        messages: An inversion is reported in this list.
    """
    if not (setting in (None, "auto") or isinstance(setting, bool)):
        raise UserError(f"invert_source must be True, False or 'auto', not {setting!r}.")
    if setting is True and model.is_domain_conditioned:
        raise UserError(f"{type(model).__name__} has one generator for all domains, so invert_source cannot be True.")
    is_inverted, reason = (setting is True, False), ""
    if stored_meta is not None and (is_resuming or not isinstance(setting, bool)):
        is_inverted, reason = (
            tuple(stored_meta["blueprint"].get("is_inverted", (False, False))),
            ", as in the checkpoint",
        )
        if isinstance(setting, bool) and setting != is_inverted[0]:
            raise UserError(f"Cannot resume: invert_source was {is_inverted[0]} and is now {setting}.")
    elif setting == "auto" and not model.is_domain_conditioned and not _compares_with_source(model):
        source, target = detect_polarities(items)
        is_inverted = source * target < 0, False
        source_tone, target_tone = ("bright", "dark")[:: 1 if source > 0 else -1]
        reason = f", because their foreground is {source_tone} and the target's is {target_tone}"
    if is_inverted[0]:
        messages.append(f"The source images are inverted inside the model{reason} (config key invert_source).")
    return is_inverted


def detect_polarities(items: Any) -> list[int]:
    """Return, for the source and the target of `items`, 1 for a bright foreground, -1 for a dark one, or else 0."""
    indices = select_evenly_spaced(_ITEM_COUNT, len(items))
    sample = [items[SampleIndex(index, serial, 0.0)] for serial, index in enumerate(indices)]
    polarities = []
    for key in ("source", "target"):
        values = torch.cat([measure_polarity(item[key][None]) for item in sample])
        bright_fraction, dark_fraction = (
            each.float().mean() for each in (values >= _MIN_BRIGHT_POLARITY, values <= _MAX_DARK_POLARITY)
        )
        polarities.append(int(bright_fraction >= _MIN_AGREEMENT) - int(dark_fraction >= _MIN_AGREEMENT))
    return polarities


def _compares_with_source(model: Method) -> bool:
    """Return whether a loss term pulls the outputs' values towards the source's, which an inversion would negate."""
    losses = [term.instances[0] for term in model.generator_terms.values() if {"output", "source"} <= {*term.inputs}]
    return any(
        isinstance(each, ImageDistance | RegionPreservationLoss) and not isinstance(each, EdgeLoss) for each in losses
    )
