"""Applying a list of transforms to the aligned entries of an item, with the same random parameters for each."""

import copy
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from mmcv import transforms as mmcv_transforms
from torch import Tensor

from i2i_zoo.data.transforms import (
    BaseResize,
    CenterCrop,
    RandomCrop,
    RandomFlip,
    RandomQuarterTurn,
    Resize,
    ResizeShortSide,
    SharedTransform,
)
from i2i_zoo.errors import UserError
from i2i_zoo.registry import TRANSFORMS, Cfg
from i2i_zoo.structures.batch import is_mask_key
from i2i_zoo.structures.sizes import Size, get_sides
from i2i_zoo.utils.seeding import restore_random_state

# A resize to at most this multiple of the crop size only jitters the crop's position, as CUT's 286 for 256 does.
MAX_JITTER_RATIO = 1.25
MMCV_RESIZES = mmcv_transforms.Resize, mmcv_transforms.RandomResize, mmcv_transforms.RandomChoiceResize
# Aligned (H, W, C) arrays of one height and width, by their keys in the item.
Entries = Mapping[str, np.ndarray]
# mmcv's `results` dict for each entry.
_Results = dict[str, dict[str, Any]]

# A distinct RGB color for each mask label. Label 0 is black, which is what padding adds.
_LABEL_COLORS = np.stack([np.random.RandomState(seed).permutation(255) + 1 for seed in range(3)], axis=1)
_LABEL_COLORS = np.vstack([(0, 0, 0), _LABEL_COLORS]).astype(np.uint8)
_LABELS_BY_RED = _LABEL_COLORS[:, 0].argsort().astype(np.uint8)


class Pipeline:
    """A sequence of transforms, from (H, W, C) arrays to (C, H, W) tensors of the same dtype.

    Args:
        transforms: The configs of the transforms, in order.
        image_size: Passed to each transform that has a parameter of this name.
        crop: Replace every resize and crop with one RandomCrop of `image_size` at the start.

    Attributes:
        prefix_length: The number of leading transforms that are deterministic, so that their result can be cached.
        suffix_only_slices: Whether the remaining transforms only crop, flip and turn, and so never modify their input.
    """

    def __init__(self, transforms: Sequence[Cfg], image_size: Size, crop: bool = False) -> None:
        if not isinstance(transforms, list | tuple):
            raise UserError(f"A pipeline is a list of transforms, not {transforms!r}.")
        self.transforms = [TRANSFORMS.build(cfg, optional_kwargs=dict(image_size=image_size)) for cfg in transforms]
        if crop:
            kept = [each for each in self.transforms if not isinstance(each, (BaseResize, RandomCrop, *MMCV_RESIZES))]
            self.transforms = [RandomCrop(image_size), *kept]
        # Compare exact types, because a subclass may draw random numbers or modify its input.
        types = [type(transform) for transform in self.transforms]
        self.prefix_length = len(list(takewhile(lambda cls: cls in (Resize, ResizeShortSide, CenterCrop), types)))
        self.suffix_only_slices = {*types[self.prefix_length :]} <= {
            RandomCrop,
            CenterCrop,
            RandomFlip,
            RandomQuarterTurn,
        }

    def __call__(self, image: np.ndarray) -> Tensor:
        """Transform one uint8 or uint16 (H, W, C) `image`, and return it as a (C, H, W) tensor."""
        return self.transform_entries(dict(image=image))["image"]

    def transform_entries(self, entries: Entries) -> dict[str, Tensor]:
        """Transform aligned arrays with the same random parameters.

        Args:
            entries: (H, W, C) or (H, W) arrays of one height and width. A key that ends in `_mask` marks uint8 labels,
                which are never interpolated and which color transforms skip.

        Returns:
            A (C, H, W) tensor for each key.
        """
        entries = {key: np.atleast_3d(array) for key, array in entries.items()}
        if len({array.shape[:2] for array in entries.values()}) > 1:
            shapes = ", ".join(f"{key} is {array.shape}" for key, array in entries.items())
            raise UserError(f"Aligned entries must have one height and width, but {shapes}.")
        for key, array in entries.items():
            if is_mask_key(key) and (array.dtype, array.shape[2]) != (np.uint8, 1):
                raise UserError(f"{key} must be a uint8 (H, W) or (H, W, 1) array, not {array.dtype} {array.shape}.")
        return self.apply_suffix(self.apply_prefix(entries))

    def apply_prefix(self, entries: Entries) -> dict[str, np.ndarray]:
        """Apply the first `prefix_length` transforms to (H, W, C) `entries`."""
        return _apply_transforms(self.transforms[: self.prefix_length], entries)

    def apply_suffix(self, entries: Entries) -> dict[str, Tensor]:
        """Apply the remaining transforms to the result of `apply_prefix`, which is not modified."""
        if not self.suffix_only_slices:
            entries = {key: array.copy() for key, array in entries.items()}
        entries = _apply_transforms(self.transforms[self.prefix_length :], entries)
        return {key: torch.from_numpy(array.transpose(2, 0, 1).copy()) for key, array in entries.items()}

    def remove_jitter(self) -> "Pipeline":
        """Return a pipeline whose Resize equals its RandomCrop in size, or `self` if their margin is not jitter."""
        sizes = {type(each): each.size for each in self.transforms if type(each) in (Resize, RandomCrop)}
        if len(sizes) < 2 or not is_jitter(sizes[Resize], sizes[RandomCrop]):
            return self
        pipeline = copy.copy(self)
        pipeline.transforms = [Resize(sizes[RandomCrop]) if type(each) is Resize else each for each in self.transforms]
        return pipeline


def is_jitter(size: Size, crop_size: Size) -> bool:
    """Return whether a resize to `size` only leaves a small margin around a crop of `crop_size`."""
    sides = zip(get_sides(size), get_sides(crop_size), strict=True)
    return size != crop_size and all(crop <= side <= MAX_JITTER_RATIO * crop for side, crop in sides)


def _apply_transforms(transforms: Sequence[Any], entries: Entries) -> dict[str, np.ndarray]:
    results: _Results = {key: dict(img=array) for key, array in entries.items()}
    # The transform that left the integer dtypes. A later transform may still convert back.
    converter, dtypes = None, set()
    for transform in transforms:
        keys = [key for key in results if not is_mask_key(key) or getattr(transform, "is_geometric", True)]
        # A subclass that overrides `transform` may do anything there, so it counts as an opaque transform.
        is_shared = getattr(type(transform), "transform", None) is SharedTransform.transform
        if keys:
            (_apply_shared_transform if is_shared else _apply_opaque_transform)(transform, results, keys)
        for result in results.values():
            # OpenCV drops the channel axis of single-channel images.
            result["img"] = np.atleast_3d(result["img"])
        dtypes = {result["img"].dtype.type for result in results.values()} - {np.uint8, np.uint16}
        converter = (converter or transform) if dtypes else None
    if converter is not None:
        raise UserError(
            f"{type(converter).__name__} makes {dtypes.pop().__name__} images, but a pipeline must return uint8 or "
            "uint16. Remove it: i2i_zoo scales images to [-1, 1] itself."
        )
    return {key: result["img"] for key, result in results.items()}


def _apply_shared_transform(transform: SharedTransform, results: _Results, keys: Sequence[str]) -> None:
    parameters = transform.draw_parameters(*results[keys[0]]["img"].shape[:2])
    for key in keys:
        transform_fn = transform.transform_mask if is_mask_key(key) else transform.transform_image
        results[key]["img"] = transform_fn(results[key]["img"], parameters)


def _apply_opaque_transform(transform: Any, results: _Results, keys: Sequence[str]) -> None:
    """Call a transform that knows only `results["img"]` once per entry, from the same state of the generators."""

    def transform_entry(key: str) -> None:
        results[key] = _transform_labels(transform, key, results[key]) if is_mask_key(key) else transform(results[key])

    # The last call advances the generators. It is the first entry's, so later draws do not depend on the others.
    for key in keys[1:]:
        with restore_random_state():
            transform_entry(key)
    transform_entry(keys[0])


def _transform_labels(transform: Any, key: str, result: dict[str, Any]) -> dict[str, Any]:
    """Pass a mask through an opaque transform as an RGB image, in which any change of value can be detected."""
    result = transform({**result, "img": _LABEL_COLORS[result["img"][..., 0]]})
    colors = np.atleast_3d(result["img"])
    labels = _LABELS_BY_RED[colors[..., 0].astype(np.uint8)]
    if not np.array_equal(_LABEL_COLORS[labels], colors):
        raise UserError(
            f"{type(transform).__name__} changes pixel values, which would corrupt the labels of {key}. If it changes "
            "only colors, set `is_geometric = False` in its class. If it interpolates, subclass "
            "i2i_zoo.data.SharedTransform and override `transform_mask`."
        )
    return {**result, "img": labels[..., None]}
