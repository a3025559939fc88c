"""Converting the entries of a batch, and passing them to a step."""

import inspect
import itertools
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from i2i_zoo.errors import UserError
from i2i_zoo.structures.batch import LABELS_SUFFIX, MASK_SUFFIX, is_mask_key
from i2i_zoo.structures.pairs import PAIRED_PREFIX
from i2i_zoo.structures.pixels import normalize_pixels

Batch = Mapping[str, Any]
_IMAGE_KEYS = ("source", "target", "truth")
# The images of the source domain, and of the target domain.
_DOMAIN_KEYS = ("source", f"{PAIRED_PREFIX}source"), ("target", "truth", f"{PAIRED_PREFIX}truth")
_PIXEL_DTYPES = (torch.uint8, torch.uint16)
# `self`, `source`, `target`, `optimizers` and `iteration`.
_FIXED_PARAMETER_COUNT = 5


def convert_batch(data: Batch, like: Tensor, is_inverted: tuple[bool, bool]) -> dict[str, Any]:
    """Return `convert_entry` of each entry of `data`, with the images of each domain in `is_inverted` negated.

    An integer mask such as `source_mask` also gives `source_labels`, its stored values as int64.
    """
    batch = {key: convert_entry(key, value, like) for key, value in data.items()}
    for key in itertools.chain(*itertools.compress(_DOMAIN_KEYS, is_inverted)):
        if key in batch:
            batch[key] = -batch[key]
    for key, value in data.items():
        if is_mask_key(key) and isinstance(value, Tensor) and not value.is_floating_point():
            labels = value.to(like.device, non_blocking=True).long()
            batch.setdefault(key.removesuffix(MASK_SUFFIX) + LABELS_SUFFIX, labels)
    return batch


def convert_entry(key: str, value: Any, like: Tensor) -> Any:
    """Return the batch entry `key` as a step receives it, on the device of `like`.

    A mask, whose key is "mask" or "*_mask", becomes 1 wherever it is not 0, unless it is floating-point. An image is
    scaled to [-1, 1]: `source`, `target`, `truth` and any other (N, C, H, W) tensor of uint8 or uint16. Both get the
    dtype of `like`. Other entries, such as labels, keep their values and dtype.
    """
    if not isinstance(value, Tensor):
        return value
    value = value.to(like.device, non_blocking=True)
    if key == "mask" or is_mask_key(key):
        # Files store the foreground as 255, as 1, or as class indices.
        return value.to(like.dtype) if value.is_floating_point() else value.to(like.dtype).ne_(0)
    if key in _IMAGE_KEYS or (value.dtype in _PIXEL_DTYPES and value.ndim == 4):
        return normalize_pixels(value, like.dtype)
    return value


def reverse_batch(batch: Batch) -> dict[str, Any]:
    """Return the entries for the direction BtoA: `source` and `target` swap, as do `source_*` and `target_*`.

    Other entries, such as `truth`, describe AtoB and are omitted.
    """
    opposites, reversed_batch = dict(source="target", target="source"), {}
    for key, value in batch.items():
        role, separator, suffix = key.partition("_")
        if role in opposites:
            reversed_batch[opposites[role] + separator + suffix] = value
    return reversed_batch


def select_step_arguments(step_fn: Callable[..., Any], batch: Batch) -> dict[str, Any]:
    """Return the entries of `batch` that the unbound method `step_fn` names after `iteration`.

    Raises:
        UserError: If `batch` lacks an entry for a parameter that has no default.
    """
    arguments = {}
    for parameter in _list_extra_parameters(step_fn):
        if parameter.name in batch:
            arguments[parameter.name] = batch[parameter.name]
        elif parameter.default is parameter.empty:
            raise UserError(
                f"{step_fn.__qualname__} requires the batch entry '{parameter.name}', but the items of "
                f"train_dataloader.dataset have only {', '.join(batch)}."
            )
    return arguments


@cache
def _list_extra_parameters(step_fn: Callable[..., Any]) -> list[inspect.Parameter]:
    return [
        parameter
        for index, parameter in enumerate(inspect.signature(step_fn).parameters.values())
        if parameter.kind is parameter.KEYWORD_ONLY
        or (parameter.kind is parameter.POSITIONAL_OR_KEYWORD and index >= _FIXED_PARAMETER_COUNT)
    ]
