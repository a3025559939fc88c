"""Scoring images that no generator makes here: files, and the two reference rows beside a model's scores."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from mmengine.dist import get_dist_info
from torch import Tensor

from i2i_zoo.data.loading import collate_items
from i2i_zoo.errors import UserError
from i2i_zoo.evaluation.base import DistributionMetric, Metric, get_batch_size
from i2i_zoo.evaluation.reports import format_markdown_table
from i2i_zoo.structures.pixels import convert_to_uint8
from i2i_zoo.utils.parallel import group_into_batches

Item = dict[str, Any]
# The reference rows' keys in a report's `protocol["references"]`, and their labels.
REFERENCE_LABELS = dict(inputs="untranslated inputs", real_train="real training images")


def count_item_bytes(item: Item | None) -> int:
    """Return the memory that the tensors of `item` hold."""
    return sum(value.nbytes for value in (item or {}).values() if isinstance(value, Tensor))


def score_items(metrics: Sequence[Metric], items: Iterable[Item]) -> tuple[dict[str, float], int]:
    """Return the scores of `items`, and their number.

    Args:
        metrics: They are already prepared.
        items: Each has `output` and what else the metrics read, as uint8 or uint16 (C, H, W) tensors of one height and
            width. In a distributed run, every process passes all items, and measures its share of them.
    """
    rank, world_size = get_dist_info()
    item_count = 0

    def select_items() -> Iterator[Item]:
        nonlocal item_count
        for item_count, item in enumerate(items, 1):
            if item_count % world_size == rank:
                yield {key: convert_to_uint8(each) if isinstance(each, Tensor) else each for key, each in item.items()}

    groups = group_into_batches(
        select_items(), lambda item: item["output"].shape, lambda item: get_batch_size(item["output"]), count_item_bytes
    )
    try:
        with torch.no_grad():
            for batch, metric in ((batch, metric) for batch in map(collate_items, groups) for metric in metrics):
                metric.process(batch, [dict(output=image) for image in batch["output"]])
        for metric in metrics:
            if item_count < (minimum := getattr(metric, "min_image_count", 1)):
                raise UserError(f"{type(metric).__name__} needs at least {minimum} readable images, not {item_count}.")
        return dict(itertools.chain(*(metric.evaluate(item_count).items() for metric in metrics))), item_count
    finally:
        for metric in metrics:
            metric.results = []


def score_references(
    metrics: Sequence[Metric], inputs: Iterable[Item] | None, real_train: Iterable[Item] | None, messages: list[str]
) -> dict[str, Any]:
    """Return the entries `num_real_train` and `references` of a report's protocol.

    Args:
        metrics: They are already prepared. Each row uses those for which its images are meaningful.
        inputs: Items whose `output` is the untranslated input, or None.
        real_train: Items whose `output` is a real training image of the target domain, or None.
        messages: The reason why a row cannot be scored is appended to this list.
    """
    rows = dict(
        inputs=(inputs, [metric for metric in metrics if metric.scores_inputs]),
        real_train=(real_train, [metric for metric in metrics if isinstance(metric, DistributionMetric)]),
    )
    references, counts = {}, {}
    for key, (items, row_metrics) in rows.items():
        if items is not None and row_metrics:
            try:
                references[key], counts[key] = score_items(row_metrics, items)
            except UserError as error:
                messages.append(f"The {REFERENCE_LABELS[key]} are not scored. {error}")
    return dict(num_real_train=counts.get("real_train"), references=references)


def find_training_directory(held_out: Path) -> Path | None:
    """Return the directory that the usual layouts pair with `held_out`: trainB for testB, or train/dog for val/dog."""
    parts = Path(os.path.abspath(held_out)).parts
    for index in range(len(parts) - 1, max(len(parts) - 3, 0), -1):
        name = re.sub(r"^(test|val)(?![a-z])", "train", parts[index])
        if name != parts[index] and (directory := Path(*parts[:index], name, *parts[index + 1 :])).is_dir():
            return directory
    return None


def format_score_table(scores: Mapping[str, float], protocol: Mapping[str, Any]) -> str:
    """Return a Markdown table with a row for the outputs' `scores`, and one for each reference in `protocol`."""
    rows = {"outputs": scores} | {REFERENCE_LABELS[key]: row for key, row in protocol["references"].items()}
    return format_markdown_table([{"images": label, **row} for label, row in rows.items()])


def describe_counts(protocol: Mapping[str, Any]) -> str:
    """Return a sentence with the numbers of images in `protocol`, on which distribution metrics depend."""
    labels = dict(num_outputs="outputs", num_real="real images", num_real_train=REFERENCE_LABELS["real_train"])
    return f"Counts: {', '.join(f'{protocol[key]} {label}' for key, label in labels.items() if protocol[key])}."
