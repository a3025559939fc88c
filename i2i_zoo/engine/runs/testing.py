"""Scoring a checkpoint on a config's held-out images."""

import itertools
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dist import broadcast_object_list

from i2i_zoo.checkpoint.format import is_published_name, open_checkpoint
from i2i_zoo.checkpoint.preprocessing import align_pipeline, get_value_ranges
from i2i_zoo.checkpoint.restoring import get_inference_weights_prefix, restore_generators
from i2i_zoo.data.held_out import HeldOutImages
from i2i_zoo.engine import builders
from i2i_zoo.engine.config import Overrides, apply_overrides, flatten_config, load_config
from i2i_zoo.engine.hooks.report import ReportHook, read_report_digest
from i2i_zoo.engine.launchers import init_process_group
from i2i_zoo.engine.runner import Runner
from i2i_zoo.engine.runs.reference_rows import score_reference_rows
from i2i_zoo.engine.runs.reversing import reverse_datasets
from i2i_zoo.engine.scoring import ScoreLoop
from i2i_zoo.errors import UserError, check_choice
from i2i_zoo.evaluation import DRNScore
from i2i_zoo.evaluation.base import count_real_images
from i2i_zoo.evaluation.diversity import Disagreement, Diversity
from i2i_zoo.evaluation.feature_cache import use_feature_cache
from i2i_zoo.evaluation.references import REFERENCE_LABELS
from i2i_zoo.evaluation.reports import check_rgb_bands, format_scores
from i2i_zoo.registry import METRICS, TRANSFORMS, Cfg, get_component
from i2i_zoo.structures.sizes import format_size
from i2i_zoo.utils.overwriting import check_replaceable, compute_digest
from i2i_zoo.utils.paths import describe_path

_LOADER_NAMES = "val_dataloader", "test_dataloader"
_REPLAYED_KEYS = re.compile(
    r"data_root|image_size|(val|test)_(evaluator.*|dataloader\.dataset\.(source|target|truth|directories|to))"
    r"|train_dataloader\.dataset\.(source|target|directories)"
)
_DIRECTORY_KEYS = re.compile(r"(val|test)_dataloader\.dataset\.(source|target)")
_TRAINING_ONLY_KEYS = re.compile(r"model(?!\.(generator|channels)\b)")


class _TestRunner(Runner):
    def setup_env(self, env_cfg: dict[str, Any]) -> None:
        """mmengine names the output directory by the second. A later test in that second gets a suffix."""
        super().setup_env(env_cfg)
        names = [_create_unique_directory(self.work_directory, self.timestamp) if self.rank == 0 else ""]
        broadcast_object_list(names)
        self._timestamp = names[0]

    def build_test_loop(self, loop: Any) -> Any:
        if isinstance(loop, ScoreLoop):
            return loop
        return ScoreLoop(self, self._test_dataloader, self._test_evaluator, "test", **loop)


def test(
    config: str | Path,
    checkpoint: str | Path,
    overrides: Overrides | None = None,
    out: str | Path | None = None,
    batch_size: int | None = None,
    overwrite: bool = False,
    *,
    direction: str = "AtoB",
    references: bool = True,
    cache: bool = True,
) -> dict[str, float]:
    """Score a checkpoint on a config's held-out images, and write the scores and a gallery.

    The model, the image size and the resizing are the checkpoint's. If it was trained from a config of this name, the
    overrides of its data, held-out pipeline and metrics apply again, so that no other data is scored by accident.

    Args:
        config: A path, or the name of a shipped config.
        checkpoint: A file, a work directory or an `hf://` URL.
        overrides: Values to set in the config, by dotted key. They apply last.
        out: A JSON file that also receives the scores. An existing one must be of the same checkpoint and data.
        batch_size: The number of images to translate at once. None uses the config's.
        overwrite: Whether `out` may replace any file.
        direction: "BtoA" swaps the config's source and target directories, but not those in `overrides`.
        references: Whether the report also has the scores of the untranslated inputs and of real training images.
        cache: Whether to use the disk cache for the features of all images except the outputs.

    Returns:
        The scores by name.
    """
    overrides = dict(overrides or {})
    check_choice("direction", direction, ("AtoB", "BtoA"))
    is_reversed = direction == "BtoA"
    cfg = load_config(
        config, {k: v for k, v in overrides.items() if not (is_reversed and _DIRECTORY_KEYS.fullmatch(k))}
    )
    loader_name = "test_dataloader" if cfg.get("test_dataloader") else "val_dataloader"
    path, saved = open_checkpoint(checkpoint)
    meta, name = saved["meta"], Path(cfg.filename).stem
    cfg.model, cfg.white_level = meta["blueprint"], meta["images"]["white_level"]
    cfg.value_range, cfg.crop = get_value_ranges(meta["images"]), meta["images"].get("crop", False)
    cfg.rgb_bands = meta["images"].get("rgb_bands")
    messages: list[str] = []
    if meta["images"]["image_size"] is not None:
        cfg.image_size = meta["images"]["image_size"]
    if meta.get("config_name") == name:
        apply_overrides(cfg, _select_replayed_overrides(meta["overrides"], "data_root" in overrides))
        _restore_pipelines(cfg, meta, messages)
    if is_reversed:
        reverse_datasets(cfg, loader_name)
    # The other keys of `model` affect only training.
    apply_overrides(cfg, {key: value for key, value in overrides.items() if not _TRAINING_ONLY_KEYS.match(key)})
    if cfg.get("test_dataloader"):
        apply_overrides(
            cfg,
            {key.replace("val_", "test_", 1): overrides[key] for key in overrides if key.startswith("val_dataloader.")},
        )
    cfg.work_dir = os.path.expanduser(
        overrides.get("work_dir", "work_dirs/test" if is_published_name(checkpoint) else path.parent / "test")
    )
    if out is not None and Path(out).suffix != ".json":
        raise UserError(f"The scores are written as JSON, so '{out}' must end in .json.")
    init_process_group(cfg)
    builders.resolve_seed(cfg, saved)
    weights_prefix = get_inference_weights_prefix(saved)

    model = restore_generators(saved, cfg.model)
    generator = model.get_inference_generators(direction)[0]
    if cfg.rgb_bands is not None:
        check_rgb_bands(cfg.rgb_bands, max(generator.in_channels, generator.out_channels))
    fast_path = builders.build_fast_path(cfg, model)
    fast_path.retain_freed_memory()
    evaluator_name = "test_evaluator" if cfg.get("test_evaluator") else "val_evaluator"
    if batch_size is not None:
        apply_overrides(cfg, {f"{loader_name}.batch_size": batch_size})
    if not any(_has_pipeline_override(overrides, each) for each in _LOADER_NAMES):
        align_pipeline(cfg, loader_name, meta["images"], messages)
    loader: Any = builders.build_dataloader(cfg, loader_name, model, require_target=False)
    source = getattr(getattr(loader.dataset, "source", None), "directory", cfg.get("data_root", "."))
    target_name = getattr(loader.dataset, "target_name", None)
    selection = filter(None, [is_reversed and direction, target_name])
    digest = compute_digest([path], [Path(source).expanduser().resolve(), *selection])
    if out is not None:
        check_replaceable(Path(out).expanduser(), digest, read_report_digest, overwrite)
    if isinstance(loader.dataset, HeldOutImages) and loader.dataset.target is None:
        reason = "there are no target images (testB, or --test-target)"
        _remove_metrics(cfg, evaluator_name, lambda cls: getattr(cls, "needs_real", False), reason, messages)
    if is_reversed:
        _remove_metrics(
            cfg, evaluator_name, lambda cls: issubclass(cls, DRNScore), "it scores only the direction AtoB", messages
        )
    if omitted_count := getattr(loader.dataset, "omitted_count", 0):
        messages.append(f"The test omits {omitted_count} held-out images ({loader_name}.dataset.max_images).")
    reference_entries: dict[str, Any] = dict(num_real_train=None, references={})
    with use_feature_cache(cache):
        evaluator = builders.build_evaluator(cfg, evaluator_name, loader.dataset, messages.append)
        if references:
            reference_entries = score_reference_rows(cfg, loader, evaluator.metrics, generator.out_channels, messages)
    if generator.noise_dim:
        evaluator.metrics.append(Diversity())
    if model.num_members > 1:
        evaluator.metrics.append(Disagreement())
    protocol = dict(
        command="test",
        checkpoint=str(checkpoint) if is_published_name(checkpoint) else describe_path(path),
        step=meta["iter"],
        weights=weights_prefix,
        direction=direction,
        **({} if target_name is None else dict(to=target_name)),
        data_root=cfg.get("data_root") and describe_path(cfg.data_root),
        image_size=format_size(cfg.get("image_size")),
        pipeline=", ".join(str(each["type"]) for each in cfg[loader_name].dataset.get("pipeline", [])) or None,
        num_outputs=len(loader.dataset),
        num_real=count_real_images(evaluator.metrics),
        **reference_entries,
    )
    report = ReportHook(
        meta.get("config_name", name), protocol, None if out is None else Path(out).expanduser(), digest
    )
    hooks = [*builders.build_hooks(cfg, "progress"), report]
    runner = _TestRunner(
        cfg,
        model,
        fast_path,
        hooks,
        checkpoint=saved,
        test_dataloader=loader,
        test_cfg=dict(direction=direction),
        test_evaluator=evaluator,
    )
    del saved
    runner.log_message(
        f"Testing {path} on {len(loader.dataset)} images of {cfg.get('data_root')}, image size {protocol['image_size']}"
    )
    for message in messages:
        runner.log_message(message)
    for key, row in reference_entries["references"].items():
        runner.log_message(f"Reference, {REFERENCE_LABELS[key]}: {format_scores(row)}")
    return runner.test()


test.__test__ = False  # type: ignore[attr-defined]  # Otherwise pytest collects it from a module that imports it.


def _select_replayed_overrides(training_overrides: Overrides, has_new_root: bool) -> Overrides:
    """Return the `training_overrides` that a test applies again. With `has_new_root`, absolute paths are dropped."""

    def is_absolute(value: Any) -> bool:
        return any(map(is_absolute, value)) if isinstance(value, list | tuple) else os.path.isabs(str(value))

    replayed = {
        key: value
        for key, value in training_overrides.items()
        if _REPLAYED_KEYS.fullmatch(key)
        and not (has_new_root and ".dataset." in key and (value is None or is_absolute(value)))
    }
    # Only the data sets of several domains take `directories`.
    type_keys = [key.removesuffix("directories") + "type" for key in replayed if key.endswith(".dataset.directories")]
    return replayed | {key: training_overrides[key] for key in type_keys if key in training_overrides}


def _has_pipeline_override(overrides: Overrides, loader_name: str) -> bool:
    keys = [*overrides, *(key for key, _ in flatten_config(overrides))]
    return any(key.startswith(f"{loader_name}.dataset.pipeline") for key in keys)


def _restore_pipelines(cfg: Config, meta: Cfg, messages: list[str]) -> None:
    """Give `cfg` each held-out pipeline that the training command overrode."""
    TRANSFORMS.import_from_location()
    for name in _LOADER_NAMES:
        if not (cfg.get(name) and _has_pipeline_override(meta["overrides"], name)):
            continue
        pipeline = (meta["config"].get(name) or {}).get("dataset", {}).get("pipeline", [])
        # Only this package's and the user's transforms. Some of mmcv's can be configured to read files or URLs.
        types = [value for key, value in flatten_config(pipeline) if key.endswith(".type")]
        if external_types := [each for each in types if each not in TRANSFORMS.module_dict]:
            messages.append(
                f"Training's {name} used '{external_types[0]}'. Repeat that pipeline in --cfg-options to apply it."
            )
        else:
            cfg[name].dataset.pipeline = pipeline


def _remove_metrics(
    cfg: Config, name: str, is_removed: Callable[[type], bool], reason: str, messages: list[str]
) -> None:
    """Remove the metrics of `cfg[name]` whose class `is_removed` selects, before any downloads its weights."""

    def is_kept(metric: Any) -> bool:
        cls = get_component(METRICS, metric) if isinstance(metric, Mapping) and "type" in metric else None
        if isinstance(cls, type) and is_removed(cls):
            messages.append(f"{cls.__name__} is left out, because {reason}.")
            return False
        return True

    metric_cfgs = cfg.get(name) or []
    if isinstance(metric_cfgs, Mapping) and "type" not in metric_cfgs:
        cfg[name] = {key: metric for key, metric in metric_cfgs.items() if is_kept(metric)}
    else:
        cfg[name] = list(filter(is_kept, [metric_cfgs] if isinstance(metric_cfgs, Mapping) else metric_cfgs))


def _create_unique_directory(parent: Path, name: str) -> str:
    """Create `name`, `name_2` or a later one in `parent`, and return which. Creation is atomic between processes."""
    parent.mkdir(parents=True, exist_ok=True)
    candidate, numbers = name, itertools.count(2)
    while True:
        try:
            (parent / candidate).mkdir()
            return candidate
        except FileExistsError:
            candidate = f"{name}_{next(numbers)}"
