"""Write a grid of the images that a config's networks will receive, after all transforms. Takes `train`'s flags."""

import argparse
from pathlib import Path

from i2i_zoo.cli import train
from i2i_zoo.cli.overwrite_option import add_overwrite_argument
from i2i_zoo.errors import UserError, check_count
from i2i_zoo.utils.overwriting import check_replaceable, compute_digest

_MAX_ITEM_COUNT = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's arguments to `parser`."""
    parser.add_argument(
        "--out", type=Path, metavar="FILE.png", help="the grid (default: dataset.png in the work directory)"
    )
    parser.add_argument("--count", type=int, default=8, metavar="N", help="the number of items in each row")
    add_overwrite_argument(parser)
    train.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    """Run the command with the parsed `args`, and return its exit status."""
    check_count("--count", args.count, maximum=_MAX_ITEM_COUNT)
    if args.out and args.out.suffix != ".png":
        raise UserError(f"--out must end in .png, which '{args.out}' does not.")
    overrides = train.build_train_overrides(args)
    from i2i_zoo.analysis.dataset_preview import collect_preview_rows
    from i2i_zoo.data.images import read_provenance, write_image
    from i2i_zoo.engine.config import load_config
    from i2i_zoo.evaluation.reports import render_sample_grid

    cfg = load_config(args.config, overrides)
    config_path = Path(cfg.filename).resolve()
    output = (args.out or Path(cfg.get("work_dir", f"work_dirs/{config_path.stem}"), "dataset.png")).expanduser()
    # By path, so that an edited pipeline replaces its earlier grid.
    directories = [cfg.get("data_root", "."), args.source, args.target, *(args.domains or [])]
    digest = compute_digest(names=[config_path, *(Path(each).resolve() for each in directories if each)])
    check_replaceable(output, digest, read_provenance, args.overwrite)
    write_image(render_sample_grid(collect_preview_rows(cfg, args.count, print), cfg.get("rgb_bands")), output, digest)
    print(f"Grid: {output}")
    return 0
