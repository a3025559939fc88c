"""The items of a config's data sets, as training and validation read them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from mmengine.config import Config
from torch import Tensor

from i2i_zoo.checkpoint.preprocessing import describe_images, get_value_ranges
from i2i_zoo.checkpoint.restoring import build_method
from i2i_zoo.data.held_out import NoHeldOutImagesError
from i2i_zoo.engine.builders import build_dataloader
from i2i_zoo.errors import UserError
from i2i_zoo.evaluation.reports import check_rgb_bands, select_evenly_spaced
from i2i_zoo.structures.batch import is_mask_key
from i2i_zoo.utils.seeding import check_seed

Rows = dict[str, list[Tensor]]


def collect_preview_rows(cfg: Config, item_count: int, log_fn: Callable[[str], None]) -> Rows:
    """Return a labeled row of (C, H, W) pixels for each image or mask entry of the training and held-out items.

    Args:
        cfg: The config. The training items are the first that a run with its seed draws, or with seed 0.
        item_count: The number of items in each row.
        log_fn: Receives a description of each data set and entry.
    """
    if "model" not in cfg:
        raise UserError("The config has no 'model'. Is its _base_ missing?")
    check_seed(seed := cfg.get("randomness", {}).get("seed") or 0)
    model = build_method(cfg.model, skip_pretrained_download=True)
    loader: Any = build_dataloader(cfg, "train_dataloader", model, seed)
    dataset, messages = loader.dataset.dataset, list[str]()
    value_range = get_value_ranges(describe_images(cfg, dataset, messages))
    if cfg.get("rgb_bands") is not None:
        check_rgb_bands(cfg.rgb_bands, max(model.source_channels, model.target_channels))
    loader.batch_sampler.stop = item_count
    indices = list(islice((index for batch in loader.batch_sampler for index in batch), item_count))
    stages = {"train": 0.0}
    if getattr(dataset, "late_pipeline", None) not in (None, getattr(dataset, "pipeline", None)):
        stages[f"train from {dataset.late_from:.0%}"] = dataset.late_from
    rows: Rows = {}
    for label, progress in stages.items():
        items = [loader.dataset[index._replace(progress=progress)] for index in indices]
        log_fn(f"{label}: {len(dataset)} items")
        rows |= _create_rows(label, items, log_fn)
    if cfg.get("val_dataloader") is not None:
        try:
            held_out: Any = build_dataloader(cfg, "val_dataloader", model, value_range=value_range).dataset
            log_fn(f"held out: {len(held_out)} items")
            items = [held_out[index] for index in select_evenly_spaced(item_count, len(held_out))]
            rows |= _create_rows("held out", items, log_fn)
        except NoHeldOutImagesError as error:
            messages.append(str(error))
    for message in messages:
        log_fn(message)
    if not rows:
        raise UserError("The items of train_dataloader.dataset have no uint8 or uint16 (C, H, W) entry to show.")
    return rows


def _create_rows(label: str, items: Sequence[Mapping[str, Any]], log_fn: Callable[[str], None]) -> Rows:
    rows = {}
    for key in items[0]:
        values = [item[key] for item in items if key in item]
        if all(map(_is_image, values)):
            log_fn(f"  {key}: {_join_distinct(map(_describe_image, values))}")
            # A step receives every label other than 0 as 1.
            rows[f"{label}\n{key}"] = [value.ne(0).byte() * 255 for value in values] if is_mask_key(key) else values
        else:
            log_fn(f"  {key}: {', '.join(map(_describe_value, values))}")
    return rows


def _is_image(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 3 and value.dtype in (torch.uint8, torch.uint16)


def _describe_image(pixels: Tensor) -> str:
    channel_count, height, width = pixels.shape
    return f"{width}x{height} with {channel_count} x {str(pixels.dtype).removeprefix('torch.')}"


def _describe_value(value: Any) -> str:
    if isinstance(value, Tensor):
        return str(value.item()) if value.numel() == 1 else f"{value.dtype} {tuple(value.shape)}"
    return str(value)


def _join_distinct(texts: Iterable[str]) -> str:
    return "; ".join(dict.fromkeys(texts))
