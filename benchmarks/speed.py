"""Time training and translation beside plain float32 versions of the released code.

    python benchmarks/speed.py [WORK ...] [--image-size N] [--batch-size N] [--variants V ...] [--cfg-options ...]

Our steps go through the real runner and loader; the plain ones are given their batch ready-made. A council has all its
losses on. `translate` reads, translates and writes a directory of JPEGs, against a plain loop that does the same. The
first repetition includes setting up and compilation, from whatever is cached. Run it on an otherwise idle machine.
"""

import argparse
import json
import math
import statistics
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

sys.path[0] = str(Path(__file__).resolve().parents[1])

from benchmarks import workloads
from benchmarks.interleaved_timing import InterleavedBenchmark, Timing
from benchmarks.workloads import ON_GPU, WORK, Overrides, draw_batches
from i2i_zoo.checkpoint.restoring import build_method
from i2i_zoo.cli.options import parse_option
from i2i_zoo.engine.config import load_config
from i2i_zoo.engine.config_files import SHIPPED_CONFIG_DIRECTORY
from i2i_zoo.runtime.fast_path import select_precision
from i2i_zoo.utils.devices import get_default_device

VARIANTS: dict[str, Overrides] = dict(
    default={},
    float32={"fast_path.precision": "float32"},
    uncompiled={"fast_path.compile": False},
    neither={"fast_path.precision": "float32", "fast_path.compile": False},
    compiled={"fast_path.compile": True},
    kernels={"fast_path.kernels": True},
    kernels_streams={"fast_path.kernels": True, "fast_path.streams": 8},
)
WARM_UP_REPETITIONS = 1 if ON_GPU else 2


class _NoUpdate:
    def update_params(self, loss: torch.Tensor) -> None:
        loss.backward()


def _count_conv_gradient_flops(grad: Any, x: Any, weight: Any, *geometry: Any, **_: Any) -> int:
    """torch's own count leaves out a conv's groups."""
    transposed, needed = geometry[4], geometry[7]
    return 2 * math.prod(x if transposed else grad) * math.prod(weight[1:]) * sum(needed[:2])


def count_products(config: str, overrides: Overrides, training: bool) -> float:
    """The multiply-adds in the convs and matrix products of one of our steps, or of one translation."""
    cfg = load_config(config, overrides)
    model: Any = build_method(cfg.model).to("meta")
    x, y = draw_batches(cfg, "meta")
    with FlopCounterMode(
        display=False, custom_mapping={torch.ops.aten.convolution_backward: _count_conv_gradient_flops}
    ) as counter:
        model.step(x, y, dict.fromkeys(model.optimized(), _NoUpdate()), 0) if training else model(x[:1])
    return counter.get_total_flops() / 2


def measure_peak_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Multiply-adds a second, in the best of some large matrix products."""
    side, seconds = 8192 if device.type == "cuda" else 2048, []
    x = torch.randn(side, side, device=device, dtype=dtype)
    for _ in range(10):
        began = time.perf_counter()
        (x @ x)[0, 0].item()
        seconds.append(time.perf_counter() - began)
    return side**3 / min(seconds)


def summarize_timings(timings: dict[str, Timing]) -> dict[str, dict[str, Any]]:
    """Return each variant's figures: the median of its repetitions, and of their ratios to the plain variant's."""
    results = {}
    for name, timing in timings.items():
        repetitions = timing.seconds[WARM_UP_REPETITIONS:]
        first_repetition = timing.startup_seconds + timing.seconds[0] * timing.unit_count
        results[name] = dict(
            seconds=statistics.median(repetitions), peak_gb=timing.peak_bytes / 1e9, first_repetition=first_repetition
        )
        if name != "plain" and "plain" in timings:
            ratios = [a / b for a, b in zip(timings["plain"].seconds[WARM_UP_REPETITIONS:], repetitions, strict=True)]
            results[name] |= dict(speedup=statistics.median(ratios), speedup_range=[min(ratios), max(ratios)])
        results[name] |= timing.details
    return results


def format_results(work: str, results: dict[str, dict[str, Any]], products: float, peak_rate: float) -> str:
    lines = [f"{work}: {products / 1e9:.0f} GMAC"]
    for name, result in results.items():
        line = "  {0:11}{seconds:#8.3g} s, {peak_gb:5.2f} GB, first repetition {first_repetition:5.1f} s".format(
            name, **result
        )
        if "speedup" in result:
            line += ", {:.2f}x ({:.2f} to {:.2f})".format(result["speedup"], *result["speedup_range"])
        if "graph_seconds" in result:
            line += f", graph alone {result['graph_seconds']:#.3g} s, {result['kernel_count']} kernels"
        lines.append(line + f", {products / result['seconds'] / peak_rate:.0%} of peak" * (name == "default"))
    return "\n".join(lines)


def start_benchmark(work: str, overrides: Overrides, names: list[str]) -> InterleavedBenchmark:
    config, plain, ours = WORK[work][0], workloads.run_plain_steps, workloads.run_our_steps
    if work == "translate":
        plain, ours = workloads.run_plain_translations, workloads.run_our_translations
        # `Translator` has no options for these.
        names = [name for name in names if not name.startswith("kernels")]
    # The recipe has no released trainer.
    variants = {} if work == "recipe" else dict(plain=partial(plain, config, overrides))
    return InterleavedBenchmark(variants | {name: partial(ours, config, overrides | VARIANTS[name]) for name in names})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", nargs="*", default=list(WORK), help=f"any of {', '.join(WORK)} (default: all)")
    parser.add_argument(
        "--data-root", default=str(SHIPPED_CONFIG_DIRECTORY / "quickstart/staining"), help="with trainA and trainB"
    )
    parser.add_argument("--image-size", type=int)
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=["default"], help="of our fast path")
    parser.add_argument("--turns", type=int, default=7, help="timed repetitions, after the warm-up")
    parser.add_argument("--json", type=Path, help="also write the figures and a GPU's profile here, after each work")
    parser.add_argument("--cfg-options", nargs="+", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    if unknown := set(args.work) - set(WORK):
        parser.error(f"unknown work: {', '.join(unknown)}")
    flags = {"data_root": args.data_root, "image_size": args.image_size, "train_dataloader.batch_size": args.batch_size}
    requested = {key: value for key, value in flags.items() if value} | dict(map(parse_option, args.cfg_options))
    overrides = {work: WORK[work][1] | requested for work in args.work}

    # On a GPU, setting up takes longer than the repetitions, so all do it together. A CPU lacks the memory for that.
    benchmarks = {work: start_benchmark(work, overrides[work], args.variants) for work in args.work if ON_GPU}
    products = {work: count_products(WORK[work][0], overrides[work], work != "translate") for work in args.work}
    for benchmark in benchmarks.values():
        benchmark.wait_until_ready()
    device = get_default_device()
    peak_rate = measure_peak_rate(device, getattr(torch, precision := select_precision(device)))
    device_name = torch.cuda.get_device_name() if ON_GPU else "cpu"
    reports = [f"torch {torch.__version__} on {device_name}; peak {peak_rate / 1e9:.0f} GMAC/s in {precision}"]
    results: dict[str, Any] = dict(machine=reports[0])
    for work in args.work:
        benchmark = benchmarks.get(work) or start_benchmark(work, overrides[work], args.variants)
        try:
            results[work] = summarize_timings(benchmark.run_repetitions(WARM_UP_REPETITIONS + args.turns))
            reports.append(format_results(work, results[work], products[work], peak_rate))
        except (EOFError, ConnectionError):
            results[work] = None
            reports.append(f"{work}: failed, with the traceback above")
        print(reports[-1], flush=True)
        if args.json:
            args.json.write_text(json.dumps(results, indent=2))
    print("", *reports, sep="\n")
    sys.exit(None in results.values())


if __name__ == "__main__":
    main()
