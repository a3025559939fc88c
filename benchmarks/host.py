"""Measure the CPU time that the host spends on a step, which bounds what a GPU can reach. It needs no GPU.

    python benchmarks/host.py DATA_ROOT [WORK ...]

`loading` is one batch, from a filled cache and from the files. `loop` is the rest of a replayed step: seeding, the
check for changes, schedules, hooks and logs. Its replays do nothing, and its networks are narrow, as their arithmetic
is the device's; for the same reason the collapse check is left out.
"""

import argparse
import contextlib
import io
import itertools
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from mmengine.hooks import Hook

sys.path[0] = str(Path(__file__).resolve().parents[1])

from benchmarks.workloads import RUN_SETTINGS, WORK, Overrides
from i2i_zoo.checkpoint.restoring import build_method
from i2i_zoo.data.loading import preload_images
from i2i_zoo.engine import builders
from i2i_zoo.engine.config import load_config
from i2i_zoo.engine.runs import train
from i2i_zoo.registry import HOOKS
from i2i_zoo.runtime import cuda_graphs
from i2i_zoo.utils.devices import use_device

FIRST_STEP, STEP_COUNT = 20, 500


@HOOKS.register_module()
class LoopTimerHook(Hook):
    """Repeats one iteration of the training loop on one batch, and then stops the run."""

    seconds: float | None = None

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        if runner.iter == FIRST_STEP:
            runner.train_loop.iter += 1
            start_time = time.process_time()
            for _ in range(STEP_COUNT):
                runner.train_loop.run_iter(data_batch)
            self.seconds, runner.train_loop.stop_training = (time.process_time() - start_time) / STEP_COUNT, True


def measure_loop(config: str, overrides: Overrides) -> float:
    cuda_graphs.CAPTURE_FUNCTIONS["cpu"] = lambda work: (work(), lambda: None)
    # The CPU stands in for the device, so its random numbers are not the host's.
    cuda_graphs.get_host_rng_state = tuple
    settings = {"image_size": 64, "model.generator.width": 4, "fast_path.compile": False}
    settings |= {"default_hooks.collapse": None, "default_hooks.checkpoint": None}
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        settings |= dict(work_dir=directory, custom_hooks=[dict(type="LoopTimerHook")])
        runner = train(config, RUN_SETTINGS | overrides | settings)
    return next(hook.seconds for hook in runner.hooks if isinstance(hook, LoopTimerHook))


def measure_loading(config: str, overrides: Overrides, batch_count: int) -> float:
    cfg = load_config(config, overrides | {"train_dataloader.num_workers": 0})
    loader = builders.build_dataloader(cfg, "train_dataloader", build_method(cfg.model), seed=0)
    loader.batch_sampler.stop = RUN_SETTINGS["train_cfg.max_iters"]
    preload_images(loader, is_cancelled=bool)
    start_time = time.process_time()
    for _ in itertools.islice(loader, batch_count):
        pass
    return (time.process_time() - start_time) / batch_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_root")
    parser.add_argument("work", nargs="*", default=["ittr", "council", "recipe"], help=f"any of {', '.join(WORK)}")
    args = parser.parse_args()
    torch.set_num_threads(1)
    with use_device("cpu"):
        for work in args.work:
            config, overrides = WORK[work][0], WORK[work][1] | dict(data_root=args.data_root)
            cached = measure_loading(config, overrides, STEP_COUNT)
            uncached = measure_loading(config, overrides | {"train_dataloader.cache_gb": 0}, STEP_COUNT // 10)
            loop = measure_loop(config, overrides)
            print(f"{work}: loop {1e3 * loop:.2f} ms; loading {1e3 * cached:.2f} ms, or {1e3 * uncached:.1f} uncached")


if __name__ == "__main__":
    main()
