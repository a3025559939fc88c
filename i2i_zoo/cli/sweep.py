"""Train every combination of a grid of settings and seeds. Repeating the command resumes it."""

import argparse
import itertools
import math
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from i2i_zoo.cli import train
from i2i_zoo.cli.options import parse_option
from i2i_zoo.errors import UserError, check_count

if TYPE_CHECKING:
    from i2i_zoo.analysis.sweep import SweepRun

# Each run sets its own limit. sbatch would pass this process's on to the jobs, where it can make CUDA fail.
LIMITS_MEMORY = False
_MAX_RUN_COUNT = 10_000
_RESERVED_KEYS = {"randomness.seed": "--seeds", "randomness": "--seeds", "work_dir": "--work-dir"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's arguments to `parser`."""
    parser.add_argument(
        "--grid",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=A,B",
        help="a config key and its values, as in model.generator.width=16,32",
    )
    parser.add_argument("--seeds", nargs="+", type=int, metavar="N", help="the seeds of each combination (default: 0)")
    parser.add_argument(
        "--devices", nargs="+", metavar="NAME", help="each trains one run at a time (default: every GPU, else the CPU)"
    )
    parser.add_argument(
        "--slurm", nargs="*", metavar="KEY=VALUE", help="submit the runs to Slurm, as in partition=gpu time=600"
    )
    parser.add_argument("--dry-run", action="store_true", help="validate and list the runs, and train nothing")
    train.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    """Run the command with the parsed `args`, and return its exit status."""
    grid = parse_grid(args.grid)
    _check_flags(args, grid)
    from filelock import FileLock, Timeout

    from i2i_zoo.analysis.sweep import LOG_NAME
    from i2i_zoo.analysis.sweep_execution import list_default_devices, submit_to_slurm, train_locally
    from i2i_zoo.engine.config_files import find_config
    from i2i_zoo.utils.devices import resolve_device

    for name in args.devices or []:
        resolve_device(name)
    directory = Path(args.work_dir or f"work_dirs/{find_config(args.config).stem}_sweep").expanduser()
    runs = _create_runs(args, grid, directory)
    pending = [each for each in runs if not each.is_finished()]
    print(f"{len(pending)} of {len(runs)} runs are left to train in {directory}")
    if args.dry_run:
        print("".join(f"  {each.directory.name}\n" for each in pending), end="")
        return 0
    if pending and args.slurm is not None:
        job_ids = submit_to_slurm(pending, args.device, directory / "slurm", dict(map(_parse_slurm_option, args.slurm)))
        print("\n".join(f"Job {job_id}: {each.directory.name}" for job_id, each in zip(job_ids, pending, strict=True)))
    elif pending:
        print(f"Each run's progress is in its {LOG_NAME}")
        directory.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(directory / ".lock", timeout=0).acquire()
        except Timeout:
            raise UserError(f"Another process is training in '{directory}'. Choose another --work-dir.") from None
        with lock:
            devices = args.devices or ([args.device] if args.device else list_default_devices())
            if failure_count := train_locally(pending, devices):
                raise UserError(f"{failure_count} of {len(runs)} runs failed. Repeat the command to retry them.")
    print(f"For the table: i2i-zoo compare {shlex.quote(str(directory))}")
    return 0


def parse_grid(options: Sequence[str]) -> dict[str, list[str]]:
    """Return the text of each value of the KEY=A,B `options`, by key. A comma in brackets or quotes splits nothing."""
    grid: dict[str, list[str]] = {}
    for option in options:
        key, _, text = option.partition("=")
        if not key or not all(texts := list(_split_values(text))):
            raise UserError(f"--grid takes KEY=A,B with no empty value, not '{option}'.")
        if key in grid:
            raise UserError(f"--grid has the key {key} twice.")
        grid[key] = texts
    return grid


def _split_values(text: str) -> Iterator[str]:
    depth = start = 0
    for match in re.finditer(r"""(?<!\w)("[^"]*"|'[^']*')|[][(){},]""", text):
        depth += (match[0] in "([{") - (match[0] in ")]}")
        if match[0] == "," and depth == 0:
            yield text[start : match.start()].strip()
            start = match.end()
    yield text[start:].strip()


def _check_flags(args: argparse.Namespace, grid: Mapping[str, Sequence[str]]) -> None:
    """Refuse flags of which one would be ignored."""
    if args.seed is not None and args.seeds:
        raise UserError("Give --seeds or --seed, not both.")
    if args.devices and (args.device or args.slurm is not None):
        raise UserError("--devices cannot be combined with --device or --slurm.")
    if args.launcher not in (None, "none"):
        raise UserError(f"Each run of a sweep is one process, so --launcher {args.launcher} does not apply.")
    for key in [*grid, *(option.partition("=")[0] for option in args.cfg_options)]:
        if key in _RESERVED_KEYS:
            raise UserError(f"A sweep sets {key} for each run. Use {_RESERVED_KEYS[key]}.")
    fixed_keys = train.build_train_overrides(args)
    if conflicts := [key for key in grid if key in fixed_keys]:
        raise UserError(f"{conflicts[0]} is in --grid, and is also set by a flag or by --cfg-options. Remove one.")
    run_count = math.prod(map(len, grid.values())) * len(args.seeds or [0])
    check_count("The number of runs", run_count, maximum=_MAX_RUN_COUNT)


def _create_runs(args: argparse.Namespace, grid: Mapping[str, Sequence[str]], directory: Path) -> list["SweepRun"]:
    """Return the runs, ordered by seed so that a partial sweep covers the grid. Builds each distinct model once."""
    from i2i_zoo.analysis.settings import extract_settings
    from i2i_zoo.analysis.sweep import SweepRun, create_run_name
    from i2i_zoo.checkpoint.restoring import build_method
    from i2i_zoo.engine.config import convert_to_plain_data, load_config
    from i2i_zoo.utils.seeding import check_seed

    combinations, checked_models, device_types = [], set(), _list_device_types(args)
    for texts in itertools.product(*grid.values()):
        options = [f"{key}={text}" for key, text in zip(grid, texts, strict=True)]
        run_args = _replace_arguments(args, command="train", resume=True, cfg_options=[*args.cfg_options, *options])
        overrides = train.build_train_overrides(run_args)
        cfg, *others = (load_config(args.config, overrides, each) for each in device_types)
        if any(other.to_dict() != cfg.to_dict() for other in others):
            raise UserError("The config has values that depend on the device, so --devices must be of one type.")
        if "model" in cfg and (model_text := repr(cfg.model)) not in checked_models:
            checked_models.add(model_text)
            build_method(cfg.model, skip_pretrained_download=True)
        combinations.append((dict(map(parse_option, options)), run_args, extract_settings(convert_to_plain_data(cfg))))
    runs: dict[str, SweepRun] = {}
    for seed, (values, run_args, settings) in itertools.product(args.seeds or [args.seed or 0], combinations):
        check_seed(seed)
        if (name := create_run_name(values, seed)) in runs:
            raise UserError(f"--grid or --seeds repeats a value, so the run {name} occurs twice.")
        run_args = _replace_arguments(run_args, seed=seed, work_dir=str(directory / name))
        runs[name] = SweepRun(directory / name, settings, partial(_train_on_device, run_args))
    return list(runs.values())


def _list_device_types(args: argparse.Namespace) -> list[str | None]:
    """Return the types of the devices that will train. None is this machine's default, which a Slurm job's is not."""
    names = args.devices or [args.device or (None if args.slurm is None else "cuda")]
    return list(dict.fromkeys(name and name.partition(":")[0] for name in names))


def _replace_arguments(args: argparse.Namespace, **values: Any) -> argparse.Namespace:
    return argparse.Namespace(**(vars(args) | values))


def _train_on_device(args: argparse.Namespace, device: str | None) -> int:
    from i2i_zoo.cli import execute_command

    return execute_command(_replace_arguments(args, device=device))


def _parse_slurm_option(option: str) -> tuple[str, Any]:
    """Only numbers, lists and dicts are parsed, since Slurm's own values contain commas, as in `partition=a,b`."""
    key, equals, text = option.partition("=")
    if not equals:
        raise UserError(f"--slurm takes KEY=VALUE, not '{option}'.")
    is_literal = re.fullmatch(r"\d+|True|False|None|\[.*\]|dict\(.*\)|\{.*\}", text)
    return key.replace("-", "_"), parse_option(option)[1] if is_literal else text
