"""Building validated components from the sections of a config. Nothing here writes to the disk."""

import copy
import importlib.util
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dist import get_backend, is_distributed, sync_random_seed
from mmengine.evaluator import Evaluator
from mmengine.hooks import Hook
from torch.utils.data import DataLoader

from i2i_zoo.checkpoint.format import Checkpoint
from i2i_zoo.data.loading import build_loader
from i2i_zoo.engine.config import get_config_section
from i2i_zoo.errors import UserError, check_count, create_missing_path_error, find_nearest_name
from i2i_zoo.evaluation import Metric
from i2i_zoo.models import Method
from i2i_zoo.registry import DATASETS, HOOKS, METRICS, VISBACKENDS, check_arguments, get_component
from i2i_zoo.runtime.fast_path import FastPath, select_precision
from i2i_zoo.structures.sizes import check_size
from i2i_zoo.utils.devices import get_default_device
from i2i_zoo.utils.seeding import check_seed

DEFAULT_HOOKS = dict(
    param_scheduler="ParamSchedulerHook",
    progress="ProgressHook",
    samples="SampleHook",
    collapse="CollapseHook",
    checkpoint="CheckpointHook",
)
_BACKEND_PACKAGES = {
    f"{name}VisBackend": name.lower()
    for name in ("Tensorboard", "MLflow", "Wandb", "ClearML", "Neptune", "DVCLive", "Aim")
}


def build_fast_path(cfg: Config, model: Method) -> FastPath:
    """Return the `FastPath` of the config's `fast_path` and `amp`, after it has moved `model` to the device."""
    fast_path, device = FastPath.from_config(cfg.get("fast_path", True)), get_default_device()
    if cfg.get("amp") and fast_path.precision in ("auto", "float32"):
        is_bfloat16 = device.type == "cpu" or select_precision(device) == "bfloat16"
        fast_path.precision = "bfloat16" if is_bfloat16 else "float16"
    if device.type == "cuda" and is_distributed() and get_backend() == "gloo":
        # gloo reduces gradients on the host, which a CUDA graph cannot capture.
        fast_path.cuda_graphs = False
    fast_path.prepare_model(model, device)
    return fast_path


def build_dataloader(
    cfg: Config, name: str, model: Method, seed: int | None = None, **optional_kwargs: Any
) -> DataLoader:
    """Return the data loader of the config section `name`.

    Args:
        cfg: The config. The data set gets its `data_root`, `image_size`, `white_level`, `value_range` and `crop`, if
            it takes them.
        name: "train_dataloader", "val_dataloader" or "test_dataloader".
        model: The method, whose `channels` and `domain_names` the data set gets likewise.
        seed: The seed of a training loader. None gives every item once, in order.
        **optional_kwargs: Further arguments for the data set, passed only if it takes them.
    """
    training_keys = ["cache_gb"] if name == "train_dataloader" else []
    loader_cfg = get_config_section(
        cfg, name, ["dataset", "batch_size", "num_workers", "pin_memory", "prefetch_factor", *training_keys]
    )
    if "dataset" not in loader_cfg:
        raise UserError(f"The config has no {name}.dataset.")
    dataset_kwargs: dict[str, Any] = dict(channels=model.channels, domain_names=model.domain_names)
    if "image_size" in cfg:
        check_size("image_size", cfg.image_size)
    keys = "image_size", "white_level", "value_range", "crop"
    dataset_kwargs |= {key: cfg[key] for key in keys if cfg.get(key) is not None} | optional_kwargs
    if "data_root" in cfg:
        if not (root := Path(cfg.data_root).expanduser()).exists():
            raise UserError(
                f"{create_missing_path_error('data directory', root)} "
                "--data-root names the parent of trainA and trainB."
            )
        dataset_kwargs["data_root"] = str(root)
    dataset = DATASETS.build(loader_cfg.pop("dataset"), optional_kwargs=dataset_kwargs)
    pin_memory, prefetch_factor = loader_cfg.pop("pin_memory", True), loader_cfg.pop("prefetch_factor", None)
    if not isinstance(pin_memory, bool):
        raise UserError(f"{name}.pin_memory must be True or False, not {pin_memory!r}.")
    loader = build_loader(dataset, seed=seed, replicate_across_ranks=model.member_hosts > 1, **loader_cfg)
    # Memory is pinned only for a GPU.
    loader.pin_memory = loader.pin_memory and pin_memory
    if prefetch_factor is not None:
        check_count(f"{name}.prefetch_factor", prefetch_factor)
        loader.prefetch_factor = prefetch_factor if loader.num_workers else None
    return loader


def build_evaluator(cfg: Config, name: str, dataset: Any, log_fn: Callable[[str], None]) -> Evaluator:
    """Return the metrics of the config section `name`, with the features of the real images of `dataset` computed.

    A metric that requires ground truth is omitted if `dataset` has none, and `log_fn` receives a message.
    """
    metric_cfgs = cfg.get(name) or []
    if isinstance(metric_cfgs, Mapping):
        metric_cfgs = (
            {"": metric_cfgs} if "type" in metric_cfgs else {k: v for k, v in metric_cfgs.items() if k != "_delete_"}
        )
        enabled = {key: value for key, value in metric_cfgs.items() if value is not None}
        for key, value in metric_cfgs.items():
            nearest_key = find_nearest_name(key, [other for other in enabled if other != key])
            if nearest_key and not (isinstance(value, Mapping) and "type" in value):
                raise UserError(f"{name} has no metric '{key}'. Did you mean '{nearest_key}'?")
        metric_cfgs = list(enabled.values())
    metrics = [METRICS.build(each) for each in metric_cfgs]
    for metric in metrics:
        if not isinstance(metric, Metric):
            raise UserError(f"{type(metric).__name__} must subclass i2i_zoo.evaluation.Metric.")
    names = [score for metric in metrics for score in metric.names]
    if duplicates := [score for score in names if names.count(score) > 1]:
        raise UserError(f"Two metrics in {name} report '{duplicates[0]}'.")
    has_truth = "truth" in dataset[0]
    for metric in [metric for metric in metrics if metric.needs_truth and not has_truth]:
        log_fn(f"{type(metric).__name__} is left out, because the data set has no ground truth.")
        metrics.remove(metric)
    for metric in metrics:
        metric.prepare(dataset)
    return Evaluator(metrics)


def build_hooks(cfg: Config, *names: str) -> list[Hook]:
    """Return the default hooks `names`, or all of them, except any that `cfg` sets to None; then its custom hooks."""
    section, hook_cfgs = get_config_section(cfg, "default_hooks", list(DEFAULT_HOOKS)), []
    for name in names or DEFAULT_HOOKS:
        if (hook_cfg := section.get(name, {})) is not None:
            if not isinstance(hook_cfg, Mapping):
                raise UserError(f"default_hooks.{name} takes a dict or None, not {hook_cfg!r}.")
            hook_cfgs.append({"type": DEFAULT_HOOKS[name], **hook_cfg})
    hooks = []
    for hook_cfg in [*hook_cfgs, *cfg.get("custom_hooks", [])]:
        hook = HOOKS.build({key: value for key, value in hook_cfg.items() if key != "priority"})
        hook.priority = hook_cfg.get("priority", hook.priority)
        hooks.append(hook)
    return hooks


def build_visualizer_config(cfg: Config) -> dict[str, Any]:
    """Return the config of mmengine's `Visualizer` for `cfg`, after validating its logging backends."""
    visualizer = get_config_section(cfg, "visualizer", ["vis_backends"])
    backends = copy.deepcopy(list(visualizer.get("vis_backends", [dict(type="LocalVisBackend")])))
    if cfg.get("tensorboard") and all(each.get("type") != "TensorboardVisBackend" for each in backends):
        backends.append(dict(type="TensorboardVisBackend"))
    for backend in backends:
        arguments = {key: value for key, value in backend.items() if key not in ("type", "name")}
        backend_class = get_component(VISBACKENDS, backend)
        check_arguments(backend_class, {"save_dir": "", **arguments})
        if (package := _BACKEND_PACKAGES.get(backend_class.__name__)) and importlib.util.find_spec(package) is None:
            raise UserError(f"{backend['type']} needs its package: pip install {package}")
        if package == "mlflow" and backend.get("tracking_uri") is None:
            # mmengine then logs to a file store in the work directory, for which MLflow 3 requires this opt-in.
            os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
            # On closing, it would copy the work directory's logs into that store, doubling them on every resume.
            backend.setdefault("artifact_suffix", ())
    return dict(type="Visualizer", vis_backends=backends)


def resolve_seed(cfg: Config, checkpoint: Checkpoint | None) -> int:
    """Return the seed of `cfg`, or else that of `checkpoint`, or else a new one, and store it in `cfg`."""
    randomness = get_config_section(cfg, "randomness", ["seed", "deterministic"])
    if (seed := randomness.get("seed")) is None:
        seed = checkpoint["meta"].get("seed", 0) if checkpoint else int(sync_random_seed())
    check_seed(seed)
    cfg.randomness = {**randomness, "seed": seed}
    return seed
