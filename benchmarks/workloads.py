"""The work that is timed: our training and translation, and plain float32 versions of the released code."""

import itertools
import shutil
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.hooks import Hook
from PIL import Image

from benchmarks.interleaved_timing import RepetitionClient
from i2i_zoo.checkpoint.restoring import build_method
from i2i_zoo.data.file_discovery import find_images
from i2i_zoo.engine.config import load_config
from i2i_zoo.engine.graph_step import CUDAGraphTrainStep
from i2i_zoo.engine.runs import train
from i2i_zoo.inference import Translator
from i2i_zoo.inference.directories import translate_files
from i2i_zoo.inference.planning import plan_outputs
from i2i_zoo.registry import HOOKS
from i2i_zoo.utils.devices import get_default_device
from tests.reference import cut as plain
from tests.reference.council import Hyperparameters, PlainCouncil
from tests.reference.cyclegan import PlainCycleGAN

Overrides = dict[str, Any]
_COUNCIL = {"image_size": 128, "train_dataloader.batch_size": 3, "model.council_start": 0, "model.focus_start": 0}
_BACKBONE = "model.discriminator.discriminator.discriminators.{}.backbone.pretrained"
_RECIPE = {"image_size": 256, "train_dataloader.batch_size": 4}
_PRETRAINED_KEYS = _BACKBONE.format(0), _BACKBONE.format(1), "model.generator.guide.encoder_pretrained"
# Pretrained weights do not change the time, so none are downloaded.
WORK: dict[str, tuple[str, Overrides]] = dict(
    ittr=("ittr/ittr-cut_horse2zebra", {}),
    council=("council_gan/council_glasses", _COUNCIL),
    cut=("cut/cut_horse2zebra", {}),
    lsesim=("lsesim/lsesim_horse2zebra", {"model.backbone.pretrained": False}),
    cyclegan=("cyclegan/cyclegan_horse2zebra", {}),
    recipe=("recipes/recommended", _RECIPE | dict.fromkeys(_PRETRAINED_KEYS, False)),
    translate=("ittr/ittr-cut_horse2zebra", {}),
)
ON_GPU = torch.cuda.is_available()
# The units of work in a repetition. On a GPU the host runs ahead of the device, and a short repetition would hide that
# and the periodic hooks.
PLAIN_STEPS, OUR_STEPS, PLAIN_FILES, OUR_FILES = (5, 50, 20, 1000) if ON_GPU else (1, 1, 10, 10)
# The length of horse2zebra's 400 epochs.
RUN_SETTINGS = {"train_cfg.max_iters": 533_600, "val_dataloader": None}


def draw_batches(cfg: Any, device: torch.device | str) -> torch.Tensor:
    return torch.rand(2, cfg.train_dataloader.batch_size, 3, cfg.image_size, cfg.image_size, device=device) * 2 - 1


def run_plain_steps(config: str, overrides: Overrides, client: RepetitionClient) -> None:
    cfg, device = load_config(config, overrides), get_default_device()
    torch.backends.cudnn.benchmark = True
    state, (x, y) = build_method(cfg.model).to(device).state_dict(), draw_batches(cfg, device)
    step: Any
    if cfg.model.type == "CouncilGAN":
        step = partial(PlainCouncil(state, Hyperparameters()).step, draw=lambda: torch.randn(len(x), 64, device=device))
    elif cfg.model.type == "LSeSim":
        from tests.reference.lsesim import PlainLSeSim  # torchvision would add to the others' memory.

        step = PlainLSeSim(state).step
    else:
        step = (plain.PlainCUT if cfg.model.type == "CUT" else PlainCycleGAN)(state).step
    del state
    while True:
        client.wait_for_repetition(PLAIN_STEPS)
        for _ in range(PLAIN_STEPS):
            step(x, y)


def run_our_steps(config: str, overrides: Overrides, client: RepetitionClient) -> None:
    @HOOKS.register_module()
    class RepetitionHook(Hook):
        def before_train_iter(self, runner: Any, *args: Any, **kwargs: Any) -> None:
            # On a GPU all variants compile and capture together, before their first repetition.
            if runner.iter % OUR_STEPS == 0 and (runner.iter or not ON_GPU):
                client.wait_for_repetition(OUR_STEPS, partial(profile_graph, runner.train_loop.run_step))

    with tempfile.TemporaryDirectory() as directory:
        train(config, RUN_SETTINGS | dict(work_dir=directory, custom_hooks=[dict(type="RepetitionHook")]) | overrides)


def profile_graph(steps: Any, replay_count: int = 50) -> dict[str, Any]:
    """Time a step's CUDA graph alone, and list its kernels' milliseconds. Overlapping kernels slow each other."""
    if not isinstance(steps, CUDAGraphTrainStep) or not steps.cache.graphs:
        return {}
    graph = next(iter(steps.cache.graphs.values()))
    start_time = time.perf_counter()
    for _ in range(replay_count):
        graph.launch()
    torch.cuda.synchronize()
    seconds = (time.perf_counter() - start_time) / replay_count
    with torch.profiler.profile() as profile:
        graph.launch()
        torch.cuda.synchronize()
    kernels, milliseconds = [event for event in profile.events() if event.device_type.name == "CUDA"], Counter()
    for kernel in kernels:
        milliseconds[kernel.name[:160]] += kernel.device_time / 1000
    return dict(graph_seconds=seconds, kernel_count=len(kernels), kernel_ms=dict(milliseconds.most_common()))


def write_inputs(cfg: Any, directory: Path, file_count: int) -> Path:
    """Fill a new directory in `directory` with JPEGs of the config's image size, from its training images."""
    (source := directory / "in").mkdir()
    paths = itertools.cycle(find_images(Path(cfg.data_root, "trainA")))
    for index, path in zip(range(file_count), paths, strict=False):
        Image.open(path).convert("RGB").resize((cfg.image_size,) * 2).save(source / f"{index}.jpg", quality=90)
    return source


@torch.no_grad()
def run_plain_translations(config: str, overrides: Overrides, client: RepetitionClient) -> None:
    cfg, device = load_config(config, overrides), get_default_device()
    state = build_method(cfg.model).to(device).state_dict()
    with tempfile.TemporaryDirectory() as directory:
        paths = list(write_inputs(cfg, Path(directory), PLAIN_FILES).iterdir())
        while True:
            client.wait_for_repetition(PLAIN_FILES)
            for path in paths:
                pixels = torch.from_numpy(np.array(Image.open(path))).to(device).permute(2, 0, 1).contiguous()
                *_, output = plain.generator(state, pixels[None] / 127.5 - 1)
                pixels = ((output[0] + 1) * 127.5).round().byte().permute(1, 2, 0)
                Image.fromarray(pixels.cpu().numpy()).save(path.with_suffix(".png"))


def run_our_translations(config: str, overrides: Overrides, client: RepetitionClient) -> None:
    cfg = load_config(config, overrides)
    # A CPU's repetitions are too short to count as a long job, so its default variant asks for the fast path.
    fast = False if any(key.startswith("fast_path") for key in overrides) else None if ON_GPU else True
    translator = Translator(build_method(cfg.model).generator, fast=fast)
    with tempfile.TemporaryDirectory() as directory:
        source, destination = write_inputs(cfg, Path(directory), OUR_FILES), Path(directory, "out")
        while True:
            client.wait_for_repetition(OUR_FILES)
            translate_files(translator, plan_outputs(source, destination))
            shutil.rmtree(destination)
