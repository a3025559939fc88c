"""Rewriting a config, which describes the direction from A to B, for a test from B to A."""

from collections.abc import Mapping
from typing import Any

from mmengine.config import Config

from i2i_zoo.errors import UserError
from i2i_zoo.registry import DATASETS, get_component, get_parameters


def reverse_datasets(cfg: Config, loader_name: str) -> None:
    """Swap the source and the target of `cfg[loader_name]` and of training, and drop the former's `truth`.

    `cfg.model` must be a checkpoint's blueprint, which gives the channel counts of A and B.
    """
    dataset = (cfg.get(loader_name) or {}).get("dataset")
    if dataset is None:
        return
    if not (parameters := _swap_directories(dataset)):
        raise UserError(
            f"--direction BtoA swaps the parameters `source` and `target` of {loader_name}.dataset, which "
            f"{dataset['type']} does not have. Among three or more domains, --to NAME selects the target."
        )
    if "truth" in parameters:
        dataset["truth"] = None
    for key, default in dict(
        channels=cfg.model["channels"], white_level=cfg.white_level, value_range=cfg.value_range
    ).items():
        if key in parameters and isinstance(value := dataset.get(key, default), list | tuple):
            dataset[key] = value[::-1]
    training_set = (cfg.get("train_dataloader") or {}).get("dataset", {})
    if training_set.get("type") in DATASETS.module_dict:
        _swap_directories(training_set)


def _swap_directories(dataset: dict[str, Any]) -> Mapping[str, Any]:
    """Swap `source` and `target` in a data set's config, and return its class's parameters, or {} if it lacks them."""
    parameters = get_parameters(get_component(DATASETS, dataset)) or {}
    if not {"source", "target"} <= parameters.keys():
        return {}
    dataset["target"], dataset["source"] = (dataset.get(key, parameters[key].default) for key in ("source", "target"))
    return parameters
