"""Compare runs: a table of their scores over seeds, their curves, and their translations of the same inputs."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from i2i_zoo.cli.options import add_imports_argument
from i2i_zoo.cli.overwrite_option import add_overwrite_argument
from i2i_zoo.errors import check_count, create_missing_path_error
from i2i_zoo.utils.overwriting import check_replaceable, compute_digest

if TYPE_CHECKING:
    from i2i_zoo.analysis.results import Result

# The columns of the grid. Each is up to 260 pixels wide.
_MAX_IMAGE_COUNT = 128
_ROW_KINDS = ["last", "best", "test", "reference"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    parser.add_argument(
        "runs",
        nargs="+",
        type=Path,
        metavar="RUN",
        help="a work directory, a sweep's directory, or a .json file that `score` or `test` wrote",
    )
    parser.add_argument(
        "--out", type=Path, default=Path("work_dirs/comparison"), metavar="DIR", help="the output directory"
    )
    parser.add_argument("--metrics", nargs="+", metavar="NAME", help="the scores to show, in order (default: all)")
    parser.add_argument(
        "--rows",
        nargs="+",
        choices=_ROW_KINDS,
        default=_ROW_KINDS,
        help="the last or the best validation, a run's tests, and the reference rows (default: all)",
    )
    parser.add_argument(
        "--images", type=Path, metavar="DIR", help="the inputs of the grid (default: the first run's held-out ones)"
    )
    parser.add_argument("--count", type=int, default=8, metavar="N", help="how many of them to show; 0 for no grid")
    add_imports_argument(parser)
    add_overwrite_argument(parser)


def run(args: argparse.Namespace) -> int:
    """Run the command with the parsed `args`, and return its exit status."""
    from i2i_zoo.analysis.comparison import create_comparison_table
    from i2i_zoo.analysis.comparison_figures import MAX_GROUP_COUNT, create_grid_rows, draw_curves
    from i2i_zoo.analysis.runs import group_by_seed, open_runs
    from i2i_zoo.analysis.tables import FILE_NAMES, check_table_files, write_table_files
    from i2i_zoo.data.images import read_provenance, write_image
    from i2i_zoo.engine.config import import_modules
    from i2i_zoo.evaluation.reports import render_sample_grid

    check_count("--count", args.count, minimum=0, maximum=_MAX_IMAGE_COUNT)
    if args.images and not args.images.is_dir():
        raise create_missing_path_error("image directory", args.images)
    import_modules(args.imports)
    files = [path for path in args.runs if path.suffix == ".json" and not path.is_dir()]
    runs = open_runs([path for path in args.runs if path not in files])
    groups = group_by_seed(runs)
    table = create_comparison_table(groups, _read_results(files), args.rows, args.metrics)
    input_directory = args.images or (runs[0].get_input_directory() if runs else None)

    # By path and seed, so that runs that have trained further, and a sweep that has grown, are still the same input.
    seeds = {each.directory.resolve(): f" {each.meta['seed']}" for each in runs}
    names = sorted({f"{path.resolve()}{seeds.get(path.resolve(), '')}" for path in args.runs})
    digest = compute_digest(names=names)
    grid_digest = compute_digest(names=[*names, input_directory and input_directory.resolve()])
    check_table_files(args.out, digest, args.overwrite)
    check_replaceable(args.out / "curves.png", digest, read_provenance, args.overwrite)
    check_replaceable(args.out / "grid.png", grid_digest, read_provenance, args.overwrite)

    write_table_files(table, args.out, digest)
    print(f"{table.format_markdown()}\n\nTables: {', '.join(str(args.out / name) for name in FILE_NAMES)}")
    if len(groups) > MAX_GROUP_COUNT:
        print(f"The figures show the first {MAX_GROUP_COUNT} of {len(groups)} configs.")
        groups = groups[:MAX_GROUP_COUNT]
    validated_names = {name for group in groups for scores in group[0].validations.values() for name in scores}
    if score_names := [name for name in table.columns if name in validated_names]:
        write_image(draw_curves(groups, score_names), args.out / "curves.png", digest)
        print(f"Curves: {args.out / 'curves.png'}")
    if not (args.count and runs):
        return 0
    if not (input_directory and input_directory.is_dir()):
        print(f"There is no grid, because '{input_directory}' does not exist. --images names a directory of inputs.")
    elif rows := create_grid_rows([group[0] for group in groups], input_directory, args.count):
        write_image(render_sample_grid(rows), args.out / "grid.png", grid_digest)
        print(f"Grid: {args.out / 'grid.png'}")
    return 0


def _read_results(paths: Sequence[Path]) -> list[tuple[str, "Result"]]:
    """Return the result in each of `paths`, after a label: its stem or, if two are equal, its path."""
    from i2i_zoo.analysis.results import read_result
    from i2i_zoo.utils.paths import describe_path

    for path in paths:
        if not path.exists():
            raise create_missing_path_error("file of scores", path)
    has_distinct_stems = len({path.stem for path in paths}) == len(paths)
    return [(path.stem if has_distinct_stems else describe_path(path), read_result(path)) for path in paths]
