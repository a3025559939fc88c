"""Training a config. All components are built and validated before the work directory is created or changed."""

import os
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dist import get_dist_info

from i2i_zoo.checkpoint.format import Checkpoint
from i2i_zoo.checkpoint.preprocessing import describe_images, get_value_ranges
from i2i_zoo.checkpoint.restoring import build_method
from i2i_zoo.data.held_out import NoHeldOutImagesError
from i2i_zoo.data.loading import SampleIndex
from i2i_zoo.engine import builders
from i2i_zoo.engine.config import Overrides, convert_to_plain_data, get_config_section, load_config
from i2i_zoo.engine.freezing import freeze_tensors
from i2i_zoo.engine.hooks import CheckpointHook
from i2i_zoo.engine.hooks.ema import GeneratorEMAHook
from i2i_zoo.engine.launchers import init_process_group
from i2i_zoo.engine.loops import compute_step_count
from i2i_zoo.engine.optim import build_optimizers
from i2i_zoo.engine.pair_checks import check_pairs
from i2i_zoo.engine.polarity import select_polarity
from i2i_zoo.engine.resuming import check_same_data, check_same_run, compute_data_fingerprints
from i2i_zoo.engine.runner import Runner, is_stage_hooked
from i2i_zoo.engine.schedules import build_schedulers
from i2i_zoo.engine.warm_start import is_fully_covered, load_initial_weights
from i2i_zoo.engine.work_dir import WorkDirectory
from i2i_zoo.errors import UserError, check_count
from i2i_zoo.evaluation.reports import check_rgb_bands, select_evenly_spaced
from i2i_zoo.models import Method
from i2i_zoo.registry import check_arguments
from i2i_zoo.utils.devices import get_default_device_type
from i2i_zoo.utils.seeding import Stream, seed_global_generators

# Enough to rank checkpoints. On all images of a large directory, validation could take as long as training.
_MAX_VALIDATION_IMAGES = 2000
_CHECKED_ITEM_COUNT = 8


def train(config: str | Path, overrides: Overrides | None = None) -> Runner:
    """Train a config.

    Args:
        config: A path, or the name of a shipped config.
        overrides: Values to set in the config, by dotted key.

    Returns:
        The runner, whose `model` is trained.
    """
    device_type = get_default_device_type()
    cfg, resume = _load_training_config(config, overrides, device_type)
    # Logged once the runner exists.
    messages: list[str] = []
    init_process_group(cfg)
    is_partial_load = cfg.get("load_only") is not None
    directory = WorkDirectory(Path(cfg.work_dir), resume, cfg.get("load_from"), is_partial_load, messages)
    checkpoint, directory.checkpoint = directory.checkpoint, None
    resumed_meta = checkpoint["meta"] if checkpoint and directory.is_resuming else None
    # A run keeps the settings of the device on which it started.
    if resumed_meta and (stored_type := resumed_meta.get("config_device_type", "cpu")) != device_type:
        (cfg, _), device_type = _load_training_config(config, overrides, stored_type), stored_type
    seed = builders.resolve_seed(cfg, checkpoint if resumed_meta else None)
    if resumed_meta and cfg.get("white_level") is None and "white_level" in resumed_meta["config"]:
        cfg.white_level = resumed_meta["config"]["white_level"]
    meta: dict[str, Any] = dict(
        config=convert_to_plain_data(cfg),
        config_name=Path(cfg.filename).stem,
        config_device_type=device_type,
        seed=seed,
        overrides=dict(overrides or {}),
    )
    if checkpoint and resumed_meta:
        check_same_run(checkpoint, meta)

    model = _build_model(cfg, seed, checkpoint, directory.is_resuming)
    stored_meta = checkpoint["meta"] if checkpoint and not is_partial_load else None
    frozen_parameters = freeze_tensors(model, cfg["freeze"], messages.append) if cfg.get("freeze") else set()
    if cfg.get("spread_members"):
        model.shard_members(*get_dist_info())
    fast_path = builders.build_fast_path(cfg, model)
    hooks = [*builders.build_hooks(cfg), *_build_ema_hooks(cfg, model)]
    # Weights that do not fit are refused here, unless a hook may still edit them. The runner then loads them.
    if checkpoint and not resumed_meta and not is_stage_hooked(hooks, "after_load_checkpoint"):
        load_initial_weights(model, checkpoint, cfg.get("load_only"), messages.append)
        checkpoint = None

    stored_ranges = dict(value_range=get_value_ranges(resumed_meta["images"])) if resumed_meta else {}
    loader: Any = builders.build_dataloader(cfg, "train_dataloader", model, seed, **stored_ranges)
    check_pairs(model, loader.dataset.dataset, messages.append)
    images = describe_images(cfg, loader.dataset.dataset, messages)
    if cfg.get("rgb_bands") is not None:
        images["rgb_bands"] = check_rgb_bands(cfg.rgb_bands, max(model.source_channels, model.target_channels))
    meta |= dict(config=convert_to_plain_data(cfg), images=images)
    meta["data_fingerprints"] = compute_data_fingerprints("train", loader.dataset.dataset)
    if resumed_meta:
        check_same_data(resumed_meta, meta, "train")
    height, width = _check_training_items(loader, model)
    model.is_inverted = select_polarity(
        cfg.get("invert_source"), model, loader.dataset, stored_meta, resumed_meta is not None, messages
    )
    meta["blueprint"] = convert_to_plain_data(Config(model.get_blueprint()))
    train_cfg = get_config_section(cfg, "train_cfg", ["max_iters", "max_epochs", "val_interval"])
    if (val_interval := train_cfg.pop("val_interval", None)) is not None:
        check_count("train_cfg.val_interval", val_interval)
    step_count = meta["max_iters"] = compute_step_count(loader.batch_sampler, **train_cfg)
    for key, start in model.get_loss_start_iterations().items():
        if start >= step_count:
            messages.append(f"The run ends before model.{key}={start}, so that loss will never apply.")
    if resumed_meta and resumed_meta["iter"] >= step_count:
        messages.append(
            f"The checkpoint is at step {resumed_meta['iter']}, so no step is left. --max-iters extends the run."
        )
    loss_scaling = fast_path.precision == "float16"
    optimizers = build_optimizers(model, cfg, fast_path.fused_optimizer, loss_scaling, frozen_parameters)
    validation = _build_validation(cfg, model, images, messages)
    metrics = validation["val_evaluator"].metrics if validation else []
    if validation:
        meta["data_fingerprints"] |= compute_data_fingerprints("val", validation["val_dataloader"].dataset)
    # The scores in this directory, which rank best.pth, are only comparable on the same validation images.
    if resumed_meta and directory.existing_checkpoints:
        check_same_data(resumed_meta, meta, "val")
        meta["data_fingerprints"] = resumed_meta.get("data_fingerprints", {}) | meta["data_fingerprints"]
    runner_kwargs: dict[str, Any] = dict(
        train_dataloader=loader,
        train_cfg=dict(max_iters=step_count, val_interval=val_interval),
        optim_wrapper=optimizers,
        param_scheduler=build_schedulers(cfg.get("param_scheduler"), optimizers, step_count, metrics),
        visualizer=builders.build_visualizer_config(cfg),
        **validation,
    )
    for hook in hooks:
        if isinstance(hook, CheckpointHook):
            hook.select_best_metric(metrics)

    with directory.acquire_lock():
        runner = Runner(cfg, model, fast_path, hooks, meta, checkpoint, directory.is_resuming, **runner_kwargs)
        del checkpoint
        _log_start(runner, step_count, messages)
        runner.log_message(
            fast_path.start_training(model, step_count, loader.batch_sampler.batch_size * height * width)
        )
        runner.train()
    return runner


def _load_training_config(config: str | Path, overrides: Overrides | None, device_type: str) -> tuple[Config, bool]:
    """Return the config with its `work_dir` set, and the value of its key `resume`, which is removed."""
    cfg = load_config(config, overrides, device_type)
    for key in ("model", "train_dataloader", "train_cfg", "optim_wrapper"):
        if key not in cfg:
            raise UserError(f"The config has no '{key}'. Is its _base_ missing?")
    if cfg.get("load_only") is not None and not cfg.get("load_from"):
        raise UserError("load_only selects modules of load_from, which is not set.")
    cfg.work_dir = os.path.expanduser(cfg.get("work_dir", f"work_dirs/{Path(cfg.filename).stem}"))
    return cfg, bool(cfg.pop("resume", False))


def _build_model(cfg: Config, seed: int, checkpoint: Checkpoint | None, is_resuming: bool) -> Method:
    """Build `cfg.model` from `seed`. Pretrained weights are downloaded unless `checkpoint` will supply every tensor."""
    if checkpoint and (is_resuming or cfg.get("load_only") is None):
        seed_global_generators(seed, Stream.WEIGHTS)
        model = build_method(cfg.model, skip_pretrained_download=True)
        if is_resuming or is_fully_covered(model, checkpoint):
            return model
    seed_global_generators(seed, Stream.WEIGHTS)
    return build_method(cfg.model)


def _log_start(runner: Runner, step_count: int, messages: Sequence[str]) -> None:
    model = runner.model
    parameter_count = sum(parameter.numel() for parameter in model.generator.parameters())
    multiplier = f"{len(model.generators)} x " * (len(model.generators) > 1)
    runner.log_message(
        f"Training {multiplier}{type(model.generator).__name__} ({parameter_count / 1e6:.2f} M parameters) "
        f"with {type(model).__name__} for {step_count} steps, seed {runner.seed}, in {runner.cfg.work_dir}"
    )
    for message in messages:
        runner.log_message(message)


def _check_training_items(loader: Any, model: Method) -> tuple[int, int]:
    """Check that a step can take a sample of the items of `loader`. Returns the first item's (height, width)."""
    indices = select_evenly_spaced(_CHECKED_ITEM_COUNT, len(loader.dataset))
    items = [loader.dataset[SampleIndex(index, index, 0.0)] for index in indices]
    sizes = [[tuple(item[key].shape[1:]) for key in ("source", "target")] for item in items]
    # With one item in a batch, only its source and its target must have the same size.
    for batch_sizes in sizes if loader.batch_sampler.batch_size == 1 else [[*chain(*sizes)]]:
        if len(distinct_sizes := list(dict.fromkeys(batch_sizes))) > 1:
            examples = " and ".join(f"{width}x{height}" for height, width in distinct_sizes[:2])
            raise UserError(
                f"The training images differ in size ({examples}), but the source and target images of a step need "
                "one size. Add Resize or RandomCrop to train_dataloader.dataset.pipeline."
            )
    for source_size, _ in sizes:
        model.check_size(*source_size)
    model.check_batch(loader.collate_fn(items[:1] * min(loader.batch_sampler.batch_size, 2)))
    return sizes[0][0]


def _build_ema_hooks(cfg: Config, model: Method) -> list[GeneratorEMAHook]:
    """Return the hook for `cfg.ema`, attached to `model`, or [] if that is None or False."""
    if (ema_cfg := cfg.get("ema")) in (None, False):
        return []
    arguments = {} if ema_cfg is True else ema_cfg
    check_arguments(GeneratorEMAHook, arguments, "ema")
    hook = GeneratorEMAHook(**arguments)
    hook.attach_averages(model)
    return [hook]


def _build_validation(cfg: Config, model: Method, images: Mapping[str, Any], messages: list[str]) -> dict[str, Any]:
    """Return the runner's keyword arguments for validation, or {} if there are no held-out images."""
    if cfg.get("val_dataloader") is None:
        return {}
    try:
        loader = builders.build_dataloader(
            cfg, "val_dataloader", model, max_images=_MAX_VALIDATION_IMAGES, value_range=get_value_ranges(images)
        )
    except NoHeldOutImagesError as error:
        messages.append(f"Not validating. {error}")
        return {}
    if omitted_count := getattr(loader.dataset, "omitted_count", 0):
        messages.append(f"Validation omits {omitted_count} held-out images (val_dataloader.dataset.max_images).")
    evaluator = builders.build_evaluator(cfg, "val_evaluator", loader.dataset, messages.append)
    return dict(val_dataloader=loader, val_cfg={}, val_evaluator=evaluator)
