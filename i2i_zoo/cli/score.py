"""Score any directory of images, with no checkpoint."""

import argparse
import json
from pathlib import Path
from typing import Any

from i2i_zoo.cli.options import add_imports_argument, add_value_range_argument, parse_channels, parse_option
from i2i_zoo.cli.overwrite_option import add_overwrite_argument
from i2i_zoo.cli.reference_options import add_reference_arguments
from i2i_zoo.errors import UserError
from i2i_zoo.utils.files import open_atomic
from i2i_zoo.utils.overwriting import check_replaceable, compute_digest

MEMORY_ADVICE = "Try --image-size 256."
_COMPARED_KEYS = "real", "source", "truth"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's arguments to `parser`."""
    parser.add_argument("outputs", help="the directory of the images to score, or a pattern such as 'DIR/*_fake.png'")
    parser.add_argument("--real", metavar="DIR", help="real images of the target domain, or an .npz file of statistics")
    parser.add_argument("--source", metavar="DIR", help="the input of each output, under the same name")
    parser.add_argument("--truth", metavar="DIR", help="the true translation of each output, under the same name")
    parser.add_argument(
        "--real-train",
        metavar="DIR",
        help="the target's training images, for a reference row (default: trainB beside testB)",
    )
    parser.add_argument(
        "--metrics",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="the scores, by their reported names. Defaults: fid kid precision recall swd with --real; structure "
        "edge_correlation with --source; psnr ssim lpips with --truth. Others: frechet_BACKBONE, kernel_BACKBONE, "
        "precision_BACKBONE and recall_BACKBONE on a timm network, lpips_vgg, mae, and psnr_source and the like",
    )
    parser.add_argument("--out", metavar="FILE.json", help="also write the scores to this file")
    parser.add_argument(
        "--save-stats", metavar="FILE.npz", help="instead of scoring the images, write their statistics for --real"
    )
    parser.add_argument("--image-size", type=int, metavar="N", help="resize all images to N x N pixels first")
    parser.add_argument(
        "--channels",
        type=parse_channels,
        default=3,
        metavar="N",
        help="the number of bands, or one for --source and one for the others, as in 1,3",
    )
    add_value_range_argument(parser, "the outputs and the real images")
    parser.add_argument("--white-level", type=int, metavar="N", help="white in 16-bit images (default: detected)")
    parser.add_argument(
        "--cfg-options",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME.PARAMETER=VALUE",
        help="set a parameter of a metric, as in fid.weights=FILE",
    )
    add_reference_arguments(parser)
    add_imports_argument(parser)
    add_overwrite_argument(parser)


def run(args: argparse.Namespace) -> int:
    """Run the command with the parsed `args`, and return its exit status."""
    options = dict(map(parse_option, args.cfg_options))
    settings = dict(
        channels=args.channels,
        options=options,
        image_size=args.image_size,
        white_level=args.white_level,
        cache=args.cache,
    )
    _check_flags(args)
    from i2i_zoo.runtime.allocator import keep_freed_memory
    from i2i_zoo.utils.devices import get_default_device

    if args.imports:
        from i2i_zoo.engine.config import import_modules

        import_modules(args.imports)
    if get_default_device().type == "cpu":
        keep_freed_memory()
    (_save_statistics if args.save_stats else _score_outputs)(args, settings)
    return 0


def _check_flags(args: argparse.Namespace) -> None:
    if args.out is not None and Path(args.out).suffix != ".json":
        raise UserError(f"The scores are written as JSON, so '{args.out}' must end in .json.")
    if args.save_stats:
        if given := [
            key for key in (*_COMPARED_KEYS, "real_train", "out", "value_range") if getattr(args, key) is not None
        ]:
            raise UserError(f"--save-stats scores nothing, so it excludes --{given[0].replace('_', '-')}.")
        if len(args.metrics or ()) > 1:
            raise UserError(f"--save-stats takes one name in --metrics, not {len(args.metrics)}.")


def _save_statistics(args: argparse.Namespace, settings: dict[str, Any]) -> None:
    from i2i_zoo.evaluation import save_statistics

    (metric,) = args.metrics or ["fid"]
    count = save_statistics(args.outputs, args.save_stats, metric=metric, overwrite=args.overwrite, **settings)
    print(f"Wrote the statistics of {count} images for {metric} to {args.save_stats}")


def _score_outputs(args: argparse.Namespace, settings: dict[str, Any]) -> None:
    from i2i_zoo.evaluation import score_directory
    from i2i_zoo.evaluation.references import describe_counts, format_score_table

    paths = [getattr(args, key) for key in ("outputs", *_COMPARED_KEYS)]
    digest = compute_digest(names=[path and Path(path).expanduser().resolve() for path in paths])
    if args.out is not None:
        from i2i_zoo.engine.hooks.report import read_report_digest

        check_replaceable(Path(args.out).expanduser(), digest, read_report_digest, args.overwrite)
    scores = score_directory(
        *paths,
        real_train=args.real_train,
        metrics=args.metrics,
        references=args.references,
        value_range=args.value_range,
        **settings,
    )
    protocol = scores.pop("protocol") | dict(input_digest=digest)
    print(f"{format_score_table(scores, protocol)}\n\n{describe_counts(protocol)}")
    if args.out is not None:
        with open_atomic(Path(args.out).expanduser()) as file:
            file.write(json.dumps(scores | dict(protocol=protocol), indent=2).encode() + b"\n")
        print(f"Metrics: {args.out}")
