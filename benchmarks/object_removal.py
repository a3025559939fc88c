"""Check Council-GAN's claims on a task with a known answer: removing rings stacked on photographs.

    python benchmarks/object_removal.py OUT [--seeds S ...] [--cfg-options KEY=VALUE ...]

For each seed it trains `quickstart/council` with the council loss and without, and measures every member on the
held-out images. Differences are in 8-bit levels. OUT gets the runs, and an image of the first seed's council.
"""

import argparse
import statistics
import sys
from pathlib import Path
from typing import Any

import torch

sys.path[0] = str(Path(__file__).resolve().parents[1])

from i2i_zoo.cli.options import parse_option
from i2i_zoo.data.images import write_image
from i2i_zoo.data.loading import collate_items
from i2i_zoo.engine.runs import train
from i2i_zoo.evaluation.diversity import Disagreement, Diversity
from i2i_zoo.evaluation.outputs import generate_outputs
from i2i_zoo.evaluation.reports import format_scores, render_sample_grid


def measure_run(runner: Any) -> tuple[dict[str, float], dict[str, torch.Tensor]]:
    """A finished run's figures, and the rows of its image."""
    model, data = runner.model, collate_items(list(runner.val_dataloader.dataset))
    source, truth = data["source"], data["truth"]
    with runner.use_evaluation_mode():
        samples = generate_outputs(
            model.get_inference_generators(),
            model.normalize_batch(source),
            range(len(source)),
            include_all_members=True,
        )
    stacked = {key: torch.stack([sample[key] for sample in samples]).cpu() for key in samples[0]}
    outputs, masks = stacked["members"], stacked["member_masks"]

    is_masked = masks.amax(2) > 127
    ring = (source != truth).any(1, keepdim=True).expand_as(is_masked)
    error = (outputs.double() - truth[:, None]).abs().mean(2)
    figures = dict(
        ring_before=(source.double() - truth).abs().mean(1)[ring[:, 0]].mean(),
        ring_after=error[ring].mean(),
        change_elsewhere=error[~ring].mean(),
        ring_masked=is_masked[ring].double().mean(),
        masked_elsewhere=is_masked[~ring].double().mean(),
        disagreement=Disagreement().measure(stacked["output"], stacked).mean(),
        diversity=Diversity().measure(stacked["output"], stacked).mean(),
    )
    rows = dict(input=source)
    for member in range(model.num_members):
        rows |= {f"member {member}": outputs[:, member], f"mask {member}": masks[:, member]}
    return {name: float(value) for name, value in figures.items()}, rows | dict(truth=truth)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--cfg-options", nargs="+", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()

    lines = []
    for name, variant in dict(council={}, apart={"model.council_loss": None}).items():
        results = []
        for seed in args.seeds:
            run = {"work_dir": str(args.out / f"{name}_{seed}"), "randomness.seed": seed, "resume": True}
            figures, rows = measure_run(
                train("quickstart/council", dict(map(parse_option, args.cfg_options)) | run | variant)
            )
            results.append(figures)
            lines.append(f"{name}, seed {seed}: {format_scores(figures)}")
            if not variant and seed == args.seeds[0]:
                write_image(
                    render_sample_grid({label: row[1::3] for label, row in rows.items()}), args.out / "council.png"
                )
        means = {key: statistics.mean(figures[key] for figures in results) for key in results[0]}
        lines.append(f"{name}, mean: {format_scores(means)}")
    print("", *lines, f"Image: {args.out / 'council.png'}", sep="\n")


if __name__ == "__main__":
    main()
