"""Keys of mmengine and mmagic configs that configure nothing here.

Each is accepted if its value describes what i2i_zoo does in any case. Otherwise the error names the equivalent.
"""

from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any, NamedTuple

from i2i_zoo.errors import UserError
from i2i_zoo.utils.equivalents import FREEZING_ADVICE, LR_SCALING_ADVICE


class _Rule(NamedTuple):
    # Dotted keys, separated by spaces. `*` stands for any one key.
    patterns: str
    # None accepts every value.
    accepted_values: Sequence[Any] | None
    advice: str = ""


_AMP = "Use --amp, or fast_path.precision, which apply to all optimizers."
_STEPS = "Intervals count steps. train_cfg.max_epochs alone sets the length of a run in epochs."
_NO_WRAPPER = "Remove it: the optimizers average the gradients, so every process must update the same parameters."
_BEST = "Use default_hooks.checkpoint.save_best. Each metric defines whether a greater score is better."
_SAMPLES = "Use default_hooks.samples for images, and visualizer.vis_backends for their destinations."
_SHUFFLED = "Remove it: training reads shuffled epochs in an order that depends on randomness.seed."
_ORDERED = "Remove it: held-out images are all read, in order. val_dataloader.dataset.max_images limits them."

# A rule for a dict follows the rules for its keys, and so sees it without them.
_RULES = (
    _Rule("train_cfg.type", ["IterBasedTrainLoop"], _STEPS),
    _Rule("train_cfg.by_epoch log_processor.by_epoch default_hooks.*.by_epoch", [False], _STEPS),
    _Rule("train_cfg.val_begin", [0, 1], "Use train_cfg.val_interval."),
    _Rule("train_cfg.dynamic_intervals", [None], "Use train_cfg.val_interval."),
    _Rule("val_cfg.type", ["ValLoop", "MultiValLoop"], "Remove it: val_dataloader and val_evaluator define the loop."),
    _Rule("test_cfg.type", ["TestLoop", "MultiTestLoop"], "Remove it: `i2i-zoo test` has one loop."),
    _Rule("val_cfg.fp16 test_cfg.fp16", [False], "Remove it: scores are computed in float32."),
    _Rule("val_cfg", [{}], "Remove it. val_dataloader=None, or --no-validate, disables validation."),
    _Rule("test_cfg", [{}, None], "Remove it: `i2i-zoo test` has one loop."),
    _Rule("val_evaluator.metrics test_evaluator.metrics", [], "Make the list of metrics the evaluator itself."),
    # Training creates its workers once, and validation reads images in threads.
    _Rule("train_dataloader.persistent_workers val_dataloader.persistent_workers", [False, True], "Use a bool."),
    _Rule("test_dataloader.persistent_workers", [False, True], "Use a bool."),
    _Rule("train_dataloader.drop_last", [False, True], "Remove it: every training batch is full."),
    _Rule("train_dataloader.sampler.type", ["InfiniteSampler", "DefaultSampler"], _SHUFFLED),
    _Rule("train_dataloader.sampler.shuffle", [True], _SHUFFLED),
    _Rule("train_dataloader.sampler train_dataloader.batch_sampler", [{}, None], _SHUFFLED),
    _Rule("val_dataloader.sampler.type test_dataloader.sampler.type", ["DefaultSampler"], _ORDERED),
    _Rule("val_dataloader.sampler.shuffle test_dataloader.sampler.shuffle", [False], _ORDERED),
    _Rule("val_dataloader.sampler test_dataloader.sampler", [{}, None], _ORDERED),
    _Rule("val_dataloader.drop_last test_dataloader.drop_last", [False], _ORDERED),
    _Rule(
        "train_dataloader.collate_fn val_dataloader.collate_fn test_dataloader.collate_fn",
        [dict(type="default_collate")],
        "Remove it: items are stacked by default_collate.",
    ),
    _Rule("optim_wrapper.type optim_wrapper.*.type", ["OptimWrapper"], _AMP),
    _Rule("optim_wrapper.dtype optim_wrapper.*.dtype optim_wrapper.*.loss_scale", [], _AMP),
    _Rule(
        "optim_wrapper.constructor optim_wrapper.*.constructor",
        ["MultiOptimWrapperConstructor", "DefaultOptimWrapperConstructor"],
        "Use optim_wrapper.NAME.paramwise_cfg for parameter groups.",
    ),
    _Rule(
        "optim_wrapper.paramwise_cfg optim_wrapper.clip_grad optim_wrapper.accumulative_counts",
        [None],
        "Set it for each optimizer, as under optim_wrapper.generator.",
    ),
    _Rule("auto_scale_lr.enable", [False], LR_SCALING_ADVICE),
    _Rule("auto_scale_lr.base_batch_size", None),
    _Rule("auto_scale_lr", [{}, None], LR_SCALING_ADVICE),
    _Rule("model_wrapper_cfg.type", ["MMSeparateDistributedDataParallel", "MMDistributedDataParallel"], _NO_WRAPPER),
    _Rule("model_wrapper_cfg.broadcast_buffers model_wrapper_cfg.find_unused_parameters", [False], _NO_WRAPPER),
    _Rule("model_wrapper_cfg", [{}, None], _NO_WRAPPER),
    _Rule("find_unused_parameters", [False], _NO_WRAPPER),
    _Rule("randomness.diff_rank_seed", [True], "Remove it: processes share initial weights and draw their own noise."),
    _Rule("log_processor.type", ["LogProcessor"], "Remove it, and format values in a custom hook."),
    _Rule("log_processor", [{}, None], "Losses are averaged over default_hooks.progress.interval steps."),
    _Rule("default_hooks.timer", [dict(type="IterTimerHook"), None], "default_hooks.progress logs the time."),
    _Rule("default_hooks.runtime_info", [dict(type="RuntimeInfoHook"), None], "Use default_hooks.progress."),
    _Rule("default_hooks.sampler_seed", [dict(type="DistSamplerSeedHook"), None], _SHUFFLED),
    _Rule("default_hooks.visualization", [None], _SAMPLES),
    _Rule("default_hooks.logger.type", ["LoggerHook"], "Add another hook with custom_hooks."),
    _Rule("default_hooks.logger.log_metric_by_epoch", [False], _STEPS),
    _Rule(
        "default_hooks.checkpoint.save_optimizer default_hooks.checkpoint.save_param_scheduler",
        [True],
        "best.pth has no optimizer state, and `i2i-zoo export` writes the generators alone.",
    ),
    _Rule("default_hooks.checkpoint.save_last", [True], "Remove it: the last step is always saved."),
    _Rule("default_hooks.checkpoint.rule default_hooks.checkpoint.less_keys", [], _BEST),
    _Rule("default_hooks.checkpoint.greater_keys", [], _BEST),
    _Rule("default_hooks.checkpoint.out_dir experiment_name", [None], "Use work_dir."),
    _Rule("visualizer.name", None),
    _Rule("visualizer.type", ["Visualizer"], _SAMPLES),
    _Rule("vis_backends", [], "Use visualizer=dict(vis_backends=[...])."),
    _Rule("compile", [], "Use fast_path.compile."),
    _Rule("dist_params", [], "Use env_cfg.dist_cfg."),
    _Rule("mp_start_method opencv_num_threads", [], "Set it in env_cfg.mp_cfg."),
    _Rule("frozen_stages", [], FREEZING_ADVICE),
)
MMENGINE_TOP_LEVEL_KEYS = {pattern.partition(".")[0] for rule in _RULES for pattern in rule.patterns.split()}


def normalize_mmengine_keys(cfg: Any) -> None:
    """Remove the accepted keys from the config `cfg`, in place, and apply `default_hooks.logger`.

    Raises:
        UserError: If a key has a value that i2i_zoo cannot follow.
    """
    if cfg.get("val_dataloader") is None and cfg.get("val_cfg", {}) is None:
        cfg.pop("val_cfg")
    for rule in _RULES:
        for pattern in rule.patterns.split():
            for parent, path in list(_find_keys(cfg, pattern.split("."))):
                value = parent.pop(path[-1])
                if isinstance(value, dict):
                    value.pop("_delete_", None)
                if rule.accepted_values is not None and value not in rule.accepted_values:
                    raise UserError(f"{'.'.join(path)}={repr(value)[:60]} is not supported. {rule.advice}")
    hooks = cfg.get("default_hooks")
    if isinstance(hooks, dict) and "logger" in hooks:
        logger, progress = hooks.pop("logger"), hooks.get("progress") or {}
        hooks["progress"] = {**progress, **logger} if isinstance(logger, dict) else logger


def _find_keys(node: Any, pattern: Sequence[str], prefix: tuple[str, ...] = ()) -> Iterator[tuple[Any, Sequence[str]]]:
    """Yield the parent dict and the path of each key below `node` that matches `pattern`."""
    for key in [key for key in node if pattern[0] in ("*", key)]:
        if len(pattern) == 1:
            yield node, (*prefix, key)
        elif isinstance(node[key], MutableMapping):
            yield from _find_keys(node[key], pattern[1:], (*prefix, key))
