"""Train methods for the same CPU time on one thread, at 64 px, and score the last step of each.

    python benchmarks/equal_time.py DATA_ROOT OUT [METHOD ...] [--seconds N] [--cfg-options ...]

A short run measures the CPU time of a step, which sets the step count and hence the learning rate schedule. Nothing is
compiled, since compilation would take much of the time. OUT gets a work directory for each method, with its scores in
equal_time.json. docs/baselines.md describes the settings that all methods share.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from mmengine.hooks import Hook

sys.path[0] = str(Path(__file__).resolve().parents[1])

from i2i_zoo.checkpoint.format import BEST, read_checkpoint
from i2i_zoo.cli.options import parse_option
from i2i_zoo.engine.config import flatten_config, load_config
from i2i_zoo.engine.runs import train
from i2i_zoo.evaluation.feature_cache import use_feature_cache
from i2i_zoo.registry import HOOKS, MODELS, get_component, get_parameters

Overrides = dict[str, Any]
# The timed steps are a multiple of every method's update cycle.
WARM_UP_STEPS, TIMED_STEPS = 3, 30
LEARNING_RATE, WIDTH = 1e-3, 16
RUN_SETTINGS: Overrides = {
    "image_size": 64,
    "randomness.seed": 0,
    "fast_path.compile": False,
    "train_dataloader.num_workers": 0,
    "val_evaluator.fid.type": "BackboneDistance",
    "val_evaluator.structure": None,
}
_HEAD = {"model.head.dim": 64, "model.head.num_patches": 64}
_STARGAN = {
    "train_dataloader.batch_size": 1,
    "model.generator_interval": 1,
    "model.discriminator.num_layers": 4,
    "model.discriminator.class_kernel_size": 1,
}
# The global discriminator's five strided layers need more than 64 px.
_UGATIT = {"model.discriminator.discriminators.0.num_layers": 4}
# Each method's config, and its settings besides the shared ones.
METHODS: dict[str, tuple[str, Overrides]] = {
    "recipe": ("recipes/small", {}),
    "ittr": ("ittr/ittr-cut_horse2zebra", _HEAD),
    "council": ("council_gan/council_selfie2anime", {"train_dataloader.batch_size": 1, "model.council_start": 0}),
    "cut": ("cut/cut_horse2zebra", _HEAD),
    "qs-attn": ("cut/qs-attn_horse2zebra", _HEAD),
    "monce": ("cut/monce_horse2zebra", _HEAD),
    "dclgan": ("dclgan/dclgan_horse2zebra", _HEAD),
    "lsesim": ("lsesim/lsesim_horse2zebra", {}),
    "cyclegan": ("cyclegan/cyclegan_horse2zebra", {}),
    "gcgan": ("gcgan/gcgan_horse2zebra", {}),
    "distancegan": ("distancegan/distancegan_horse2zebra", {}),
    "unit": ("unit/unit_horse2zebra", {}),
    "munit": ("munit/munit_male2female", {}),
    "i2isa": ("i2isa/i2isa_horse2zebra", {}),
    "dritpp": ("dritpp/dritpp_horse2zebra", {"model.content_discriminator.num_layers": 1}),
    "ugatit": ("ugatit/ugatit_horse2zebra", _UGATIT | {"model.generator.style_grid_size": 16}),
    "ugatit-light": ("ugatit/ugatit-light_horse2zebra", _UGATIT),
    "stargan": ("stargan/stargan_male2female", _STARGAN),
    "fixed-point-gan": ("fixed_point_gan/fixed-point-gan_glasses", _STARGAN),
}
# These need paired data, so they run only if named.
PAIRED_METHODS: dict[str, tuple[str, Overrides]] = {
    "pix2pix": ("pix2pix/pix2pix_facades", {"model.generator.num_layers": 6}),
}


@HOOKS.register_module()
class StepClockHook(Hook):
    """Records the process's CPU time after each step."""

    def before_train(self, runner: Any) -> None:
        runner.step_end_times = []

    def after_train_iter(self, runner: Any, *args: Any, **kwargs: Any) -> None:
        runner.step_end_times.append(time.process_time())


def create_short_run_settings(config: str) -> Overrides:
    """Return the overrides that give a paper's `config` narrow networks, and the recipe's learning rate and EMA."""
    cfg = load_config(config)
    settings: Overrides = dict(ema=dict(decay=0.99), param_scheduler=dict(type="FlatThenLinearLR", flat=0.5))
    for key, name in flatten_config(cfg.model, "model"):
        if key.endswith(".type") and "width" in (get_parameters(get_component(MODELS, dict(type=name))) or {}):
            settings[key.removesuffix("type") + "width"] = WIDTH
    factor = LEARNING_RATE / cfg.optim_wrapper.generator.optimizer.lr
    rates = {key: value for key, value in flatten_config(cfg.optim_wrapper, "optim_wrapper") if key.endswith(".lr")}
    return settings | {key: factor * rate for key, rate in rates.items()}


def train_steps(config: str, overrides: Overrides, step_count: int) -> list[float]:
    """Train for `step_count` steps, validate after the last, and return the CPU time at the end of each step."""
    length = {"train_cfg.max_iters": step_count, "train_cfg.val_interval": step_count}
    runner: Any = train(config, overrides | length | dict(custom_hooks=[dict(type="StepClockHook")]))
    return runner.step_end_times


def train_for_duration(config: str, overrides: Overrides, seconds: float, work_directory: Path) -> dict[str, Any]:
    """Return the step count, the CPU time and the scores of a run of about `seconds`."""
    with tempfile.TemporaryDirectory() as directory:
        calibration = overrides | dict(work_dir=directory, val_dataloader=None)
        # Writing samples would count as the time of a step.
        calibration |= {"default_hooks.samples": None}
        times = train_steps(config, calibration, WARM_UP_STEPS + TIMED_STEPS)
    step_count = round(seconds * TIMED_STEPS / (times[-1] - times[-1 - TIMED_STEPS]))
    with use_feature_cache():
        times = train_steps(config, overrides | dict(work_dir=str(work_directory)), step_count)
    scores = read_checkpoint(work_directory / BEST)["meta"]["scores"]
    return dict(steps=step_count, seconds=times[-1] - times[0], **scores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_root")
    parser.add_argument("out", type=Path)
    methods = METHODS | PAIRED_METHODS
    parser.add_argument("methods", nargs="*", choices=methods, metavar="METHOD", help=f"any of {', '.join(methods)}")
    parser.add_argument("--seconds", type=float, default=180)
    parser.add_argument("--cfg-options", nargs="+", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    torch.set_num_threads(1)
    requested = dict(map(parse_option, args.cfg_options), data_root=args.data_root)
    for name in args.methods or METHODS:
        config, settings = methods[name]
        shared_settings = {} if name == "recipe" else create_short_run_settings(config)
        overrides = RUN_SETTINGS | shared_settings | settings | requested
        result = train_for_duration(config, overrides, args.seconds, args.out / name)
        (args.out / name / "equal_time.json").write_text(json.dumps(result, indent=2))
        print(name, json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
