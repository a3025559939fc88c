"""The preprocessing of a run. Its checkpoints store it as `meta["images"]`, which docs/checkpoints.md describes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from mmcv import transforms as mmcv_transforms
from mmengine.config import Config

from i2i_zoo.data.pipeline import MMCV_RESIZES, Pipeline, is_jitter
from i2i_zoo.data.transforms import RandomCrop, Resize, ResizeShortSide
from i2i_zoo.errors import UserError
from i2i_zoo.structures.domains import DomainSpec, create_domain_specs
from i2i_zoo.structures.pixels import WHITE_16
from i2i_zoo.structures.sizes import Size, format_size, get_sides, scale_size

# The transform of each value of `resize`.
RESIZE_TRANSFORMS: dict[str, Any] = dict(square=Resize, short_side=ResizeShortSide)
_MAX_LISTED_BANDS = 16


def describe_images(cfg: Config, dataset: Any, notes: list[str]) -> dict[str, Any]:
    """Return `meta["images"]`, the preprocessing that the training `dataset` applies.

    Args:
        cfg: The run's config. It is updated with the detected white levels, and with training's resize for validation.
        dataset: The training data set. Its optional attribute `domain_specs` gives the value ranges.
        notes: Messages for the log are appended to this list.
    """
    specs = getattr(dataset, "domain_specs", None) or create_domain_specs()
    source, target = (spec.white_level for spec in specs)
    if min(source, target) < WHITE_16:
        cfg.white_level = cfg.get("white_level") or [source, target]
        notes.append(
            f"In 16-bit images, white is {source} for the source and {target} for the target (config key white_level)."
        )
    transforms = _get_training_transforms(dataset)
    resize, size = _find_resize(transforms)
    notes.extend(
        f"Warning: checkpoints cannot record the scale of mmcv's {type(each).__name__}, so pass --size to translate."
        for each in transforms
        if isinstance(each, MMCV_RESIZES) and not _describe_resize(each)
    )
    crop_size = _find_crop_size(transforms)
    if size and crop_size and is_jitter(size, crop_size):
        size = crop_size
    images: dict[str, Any] = dict(resize=resize, size=size, crop_size=crop_size, white_level=[source, target])
    images["image_size"] = cfg.get("image_size")
    if any(spec.has_units for spec in specs):
        images["value_range"] = [spec.describe_values() for spec in specs]
        notes.extend(
            _describe_units(role, spec)
            for role, spec in zip(("source", "target"), specs, strict=True)
            if spec.has_units
        )
    if cfg.get("crop"):
        if resize or crop_size is None:
            raise UserError(f"crop=True needs a data set with that parameter, which {type(dataset).__name__} lacks.")
        images["crop"] = True
    align_pipeline(cfg, "val_dataloader", images, notes)
    return images


def _describe_units(role: str, spec: DomainSpec) -> str:
    bounds = [f"{low:.6g} to {high:.6g}" for low, high in np.broadcast(spec.value_range.low, spec.value_range.high)]
    bounds = bounds[:1] if len(set(bounds)) == 1 else bounds
    listed = ", ".join(bounds[:_MAX_LISTED_BANDS]) + ", ..." * (len(bounds) > _MAX_LISTED_BANDS)
    return f"The {role}'s values are {spec.dtype}, and are clipped to {listed} (--value-range changes that)."


def get_value_ranges(images: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the parameter `value_range` with which a data set or `Translator` reads files as `images` specifies."""
    return images.get("value_range") or [dict(dtype=None), dict(dtype=None)]


def align_pipeline(cfg: Config, loader_name: str, images: Mapping[str, Any], notes: list[str]) -> None:
    """Make the held-out pipeline of `cfg[loader_name]` resize as `images` specifies, keeping its other transforms.

    If `cfg.image_size` differs from that of training, the sizes are scaled in proportion. A change is reported in
    `notes`.
    """
    dataset = (cfg.get(loader_name) or {}).get("dataset")
    if not isinstance(dataset, Mapping) or ("pipeline" not in dataset and dataset.get("type") != "HeldOutImages"):
        return
    image_size = dataset.get("image_size", cfg.get("image_size"))
    if image_size is None:
        return
    size, crop_size = (
        _rescale_size(images[key], images["image_size"], cfg.get("image_size")) for key in ("size", "crop_size")
    )
    pipeline = dataset.get("pipeline", [])
    transforms = Pipeline(pipeline, image_size).transforms
    if _find_resize(transforms) == (images["resize"], size):
        return

    def configure_transform(name: str, size: Size) -> dict[str, Any]:
        return dict(type=name) if size == scale_size(image_size) else dict(type=name, image_size=size)

    aligned = [each for each, built in zip(pipeline, transforms, strict=True) if not _describe_resize(built)]
    if images["resize"]:
        aligned.insert(0, configure_transform(RESIZE_TRANSFORMS[images["resize"]].__name__, size))
    elif crop_size and not _find_crop_size(transforms):
        # Without the removed resize, large images would be expensive to score.
        aligned.append(configure_transform("CenterCrop", crop_size))
    cfg[loader_name].dataset.pipeline = aligned
    notes.append(f"Held-out images are taken as in training, {describe_scale(images['resize'], size)}.")


def _rescale_size(size: Size | None, old_base: Size | None, new_base: Size | None) -> Any:
    if not (size and old_base and new_base):
        return size
    sides = zip(*map(get_sides, (size, old_base, new_base)), strict=True)
    return scale_size([max(round(side * (new / old)), 1) for side, old, new in sides])


def orient_images(images: Mapping[str, Any], direction: str | None) -> dict[str, Any]:
    """Return `images` for the generator of `direction`, with the white level and the value range of its input first."""
    step = -1 if direction == "BtoA" else 1
    return {key: value[::step] if key in ("white_level", "value_range") else value for key, value in images.items()}


def describe_scale(resize: str | None, size: Size | None) -> str:
    """Return a phrase that describes `resize` to `size`, for messages. `resize` may also be `Translator`'s "area"."""
    if not (resize and size):
        return "at their own scale"
    if resize == "short_side":
        return f"resized to {'a shorter side of' if isinstance(size, int) else 'cover'} {format_size(size)} pixels"
    return f"resized to {'about ' * (resize == 'area')}{format_size(get_sides(size))} pixels"


def _get_training_transforms(dataset: Any) -> Sequence[Any]:
    """Return the transforms used at the end of training. A custom data set may keep its `Pipeline` in any attribute."""
    late = getattr(dataset, "late_pipeline", None) if getattr(dataset, "late_from", 1) < 1 else None
    candidates = [late, getattr(dataset, "pipeline", None), *vars(dataset).values()]
    return next((each.transforms for each in candidates if isinstance(each, Pipeline)), [])


def _find_resize(transforms: Sequence[Any]) -> tuple[str | None, Size | None]:
    """Return the mode and the size of the last resize in `transforms`."""
    return next(filter(None, map(_describe_resize, reversed(transforms))), (None, None))


def _describe_resize(transform: Any) -> tuple[str, Size] | None:
    """Return the mode and the size of `transform`, or None unless it is a resize that checkpoints can record."""
    if isinstance(transform, mmcv_transforms.Resize):
        return ("square", scale_size(transform.scale)) if transform.scale and not transform.keep_ratio else None
    return next(((mode, transform.size) for mode, cls in RESIZE_TRANSFORMS.items() if isinstance(transform, cls)), None)


def _find_crop_size(transforms: Sequence[Any]) -> Size | None:
    return next((each.size for each in reversed(transforms) if isinstance(each, RandomCrop)), None)
