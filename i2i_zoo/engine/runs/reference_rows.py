"""The reference rows of a test: the scores of the untranslated inputs, and of real training images."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from mmengine.config import Config
from mmengine.dist import is_main_process
from torch.utils.data import DataLoader
from tqdm import tqdm

from i2i_zoo.data.domains import Domain, resolve_directory
from i2i_zoo.data.held_out import HeldOutImages
from i2i_zoo.data.side_by_side import open_paired_domain
from i2i_zoo.engine.scoring import load_items
from i2i_zoo.errors import UserError
from i2i_zoo.evaluation import DistributionMetric, Metric
from i2i_zoo.evaluation.references import Item, find_training_directory, score_references
from i2i_zoo.registry import Cfg
from i2i_zoo.structures.domains import derive_domain_names
from i2i_zoo.structures.pixels import convert_channels, denormalize_pixels, normalize_pixels


def score_reference_rows(
    cfg: Config, loader: DataLoader, metrics: Sequence[Metric], target_channels: int, messages: list[str]
) -> dict[str, Any]:
    """Return the entries `num_real_train` and `references` of a test's protocol. Every rank must call this.

    Args:
        cfg: The config, whose training data set names the directory of the training images.
        loader: The loader of the held-out images, whose pipeline also applies to the training images.
        metrics: They are already prepared.
        target_channels: The channel count of the outputs, to which the inputs are converted.
        messages: The reason why a row is omitted is appended to this list.
    """
    training_images = None
    if any(isinstance(metric, DistributionMetric) for metric in metrics):
        try:
            training_images = _read_training_images(cfg, loader.dataset)
        except (UserError, OSError) as error:
            messages.append(f"The real training images are not scored. {error}")
    return score_references(metrics, _read_inputs(loader, target_channels), training_images, messages)


def _read_inputs(loader: Any, channels: int) -> Iterator[Item]:
    with load_items(loader, range(len(loader.dataset))) as items:
        for item in _show_progress(items, "inputs", len(loader.dataset)):
            signal = convert_channels(normalize_pixels(item["source"][None]), channels)
            yield item | dict(output=denormalize_pixels(signal[0]))


def _read_training_images(cfg: Config, dataset: Any) -> Iterable[Item]:
    """Return a fixed sample of the target's training images, as many as `dataset` has items."""
    if not isinstance(dataset, HeldOutImages) or dataset.target is None:
        raise UserError(f"Their directory is known only for HeldOutImages, not for {type(dataset).__name__}.")
    training_set = copy.copy(dataset)
    training_set.target = _open_training_domain(cfg, dataset.target, list(getattr(dataset, "domains", ())))
    if training_set.target.directory.samefile(dataset.target.directory):
        raise UserError("They are the same as the held-out ones.")
    dataset.select_images(training_set.target, len(dataset))
    items = (dict(output=image) for image in training_set.targets())
    return _show_progress(items, "training images", len(training_set.target))


def _show_progress(items: Iterable[Item], label: str, total: int) -> Iterator[Item]:
    yield from tqdm(
        items, label, total, leave=False, unit="image", disable=None if is_main_process() else True, delay=1
    )


def _open_training_domain(cfg: Config, held_out: Domain, domain_names: Sequence[str]) -> Domain:
    """Return the directory that the config trains on if it exists, and otherwise the one beside `held_out`.

    `domain_names` is empty unless there are three or more domains.
    """
    dataset_cfg = (cfg.get("train_dataloader") or {}).get("dataset", {})
    cause = "The config does not name their directory."
    if target := _get_target_directory(dataset_cfg, held_out.spec.name, domain_names):
        open_fn = open_paired_domain if dataset_cfg["type"] == "PairedImages" else Domain
        root = resolve_directory(".", dataset_cfg.get("data_root", cfg.get("data_root", ".")))
        try:
            return open_fn(resolve_directory(root, target), held_out.spec)
        except UserError as error:
            cause = str(error)
    # A subclass of `Domain` may read only a part of each file.
    if type(held_out) is not Domain or (directory := find_training_directory(held_out.directory)) is None:
        raise UserError(cause)
    return Domain(directory, held_out.spec)


def _get_target_directory(dataset_cfg: Cfg, target_name: str, domain_names: Sequence[str]) -> str | None:
    """Return the target's directory in the config of a training data set, or None if it has no known one."""
    if not domain_names:
        is_known = dataset_cfg.get("type") in ("UnpairedImages", "PairedImages")
        return dataset_cfg.get("target", "trainB") if is_known else None
    if len(directories := dataset_cfg.get("directories", ())) != len(domain_names):
        return None
    own_names = derive_domain_names(directories)
    return directories[(own_names if set(own_names) == set(domain_names) else domain_names).index(target_name)]
