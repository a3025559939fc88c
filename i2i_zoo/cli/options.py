"""The flags that `train` and `test` share. Each overrides one config key."""

import argparse
import ast
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from i2i_zoo.errors import UserError

_KEYS_BY_FLAG = dict(
    work_dir="work_dir",
    data_root="data_root",
    image_size="image_size",
    channels="model.channels",
    launcher="launcher",
    rgb_bands="rgb_bands",
)
_ROLES = "source", "target"
# The last components of the keys that take a path, where `2024`, `a,b` and `[old]` are names.
_PATH_KEYS = (
    "work_dir",
    "data_root",
    "load_from",
    "source",
    "target",
    "truth",
    "source_mask",
    "target_mask",
    "weights",
    "imagenet_weights",
    "save_dir",
    "to",
)
# The keys that take a list of tensor names, such as `generators.*.stem`, which are not Python expressions.
_PATTERN_KEYS = "freeze", "load_only"


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the config, and the flags that `train` and `test` share, to `parser`."""
    parser.add_argument("config", help="a config file, or the name of a shipped one (see `list`)")
    parser.add_argument("--work-dir", metavar="DIR", help="the output directory")
    parser.add_argument(
        "--data-root", metavar="DIR", help="a directory with trainA and trainB, and optionally testA and testB"
    )
    parser.add_argument(
        "--image-size", type=parse_size, metavar="SIZE", help="the side of the images in pixels, or WIDTHxHEIGHT"
    )
    parser.add_argument(
        "--channels",
        type=parse_channels,
        metavar="N",
        help="the number of bands (3 for RGB, 1 for grayscale), or one number for each domain, as in 1,3",
    )
    parser.add_argument(
        "--rgb-bands",
        type=int,
        nargs=3,
        metavar="I",
        help="the bands, from 0, that pictures show as red, green and blue",
    )
    parser.add_argument("--batch-size", type=int, metavar="N", help="images of each domain in a batch, per process")
    parser.add_argument(
        "--launcher", choices=["none", "pytorch", "slurm"], help="pytorch under torchrun, or slurm under srun"
    )
    add_options_argument(parser)


def parse_size(text: str) -> int | list[int]:
    """Parse the value of a flag that is "N" or "WIDTHxHEIGHT"."""
    try:
        sides = [int(side) for side in re.split("[xX\u00d7]", text, maxsplit=1)]
    except ValueError:
        raise argparse.ArgumentTypeError(f"a number or WIDTHxHEIGHT is expected, not '{text}'") from None
    return sides[0] if sides[0] == sides[-1] else sides


def add_value_range_argument(parser: argparse.ArgumentParser, noun: str, can_repeat: bool = False) -> None:
    """Add `--value-range`, for the values of `noun`, to `parser`. With `can_repeat`, it gives a list of pairs."""
    parser.add_argument(
        "--value-range",
        type=float,
        nargs=2,
        action="append" if can_repeat else "store",
        metavar=("LOW", "HIGH"),
        help=f"the values of {noun} that are black and white"
        + "; given twice, the source's and the target's" * can_repeat,
    )


def add_options_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--cfg-options` to `parser`."""
    parser.add_argument(
        "--cfg-options",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help="override any config key, as in model.generator.width=32",
    )


def add_directory_arguments(
    parser: argparse.ArgumentParser, prefix: str, noun: str, also_unprefixed: bool = False
) -> None:
    """Add `--{prefix}source` and `--{prefix}target` to `parser`, for directories of `noun`.

    With `also_unprefixed`, `--source` and `--target` mean the same.
    """
    for domain, meaning in dict(source="to translate", target="that outputs should resemble").items():
        flags = [f"--{prefix}{domain}", *[f"--{domain}"] * also_unprefixed]
        parser.add_argument(
            *flags, metavar="DIR", help=f"the directory of {noun} {meaning}, instead of the one in --data-root"
        )


def add_domains_argument(parser: argparse.ArgumentParser, flag: str, noun: str) -> None:
    """Add `flag`, which takes a directory of `noun` for each domain, to `parser`."""
    parser.add_argument(flag, nargs="+", metavar="DIR", help=f"for each of several domains, the directory of {noun}")


def add_test_domain_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--test-domains` and `--to`, which select what `test` scores among three or more domains, to `parser`."""
    add_domains_argument(parser, "--test-domains", "held-out images")
    parser.add_argument(
        "--to", dest="test_to", metavar="NAME", help="of three or more domains, the target (default: the second)"
    )


def add_checkpoint_argument(parser: argparse.ArgumentParser) -> None:
    """Add the positional argument `checkpoint` to `parser`."""
    parser.add_argument(
        "checkpoint",
        help="a .pth or .safetensors file, a work directory, a name from `list pretrained`, or hf://OWNER/NAME",
    )


def add_member_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--member` and `--direction`, which select a generator, to `parser`."""
    parser.add_argument("--member", type=int, metavar="I", help="use only the council member with this index")
    parser.add_argument(
        "--direction",
        choices=["AtoB", "BtoA"],
        help="the direction of translation; BtoA requires a bidirectional method such as CycleGAN",
    )


def add_condition_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--to` and `--style`, which condition a generator, to `parser`."""
    parser.add_argument("--to", metavar="NAME", help="the target domain, by the name that it had in training")
    parser.add_argument(
        "--style", type=Path, metavar="IMAGE", help="take the style from this image of the target domain"
    )


def check_direction_flags(args: argparse.Namespace) -> str:
    """Return `--direction` or its default. Raises `UserError` if `--to` is given too."""
    if args.direction and args.to is not None:
        raise UserError("--direction and --to both select the target domain. Give only one.")
    return args.direction or "AtoB"


def add_imports_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--imports` to `parser`."""
    parser.add_argument(
        "--imports", nargs="+", default=[], metavar="MODULE", help="modules that register custom components"
    )


def build_overrides(args: argparse.Namespace, **extra_keys: str) -> Mapping[str, Any]:
    """Return the overrides in `args` by dotted key. Flags take precedence over `--cfg-options`.

    Args:
        args: The parsed command line.
        **extra_keys: The config key of each further flag, by its attribute in `args`.
    """
    overrides = dict(map(parse_option, args.cfg_options))
    flags = {key: getattr(args, flag) for flag, key in {**_KEYS_BY_FLAG, **extra_keys}.items()}
    if getattr(args, "test_to", None) is not None:
        flags["val_dataloader.dataset.to"] = args.test_to
    return (
        _build_directory_overrides(args) | overrides | {key: value for key, value in flags.items() if value is not None}
    )


def _build_directory_overrides(args: argparse.Namespace) -> dict[str, Any]:
    """Return the overrides for `--source`, `--domains` and the like. They disable the config's held-out images."""
    overrides: dict[str, Any] = {}
    training, held_out = _list_directories(args, ""), _list_directories(args, "test_")
    if training and held_out and len(training) != len(held_out):
        raise UserError(f"There are {len(training)} training directories, but {len(held_out)} held-out ones.")
    if args.data_root is None and (training or (held_out and args.command == "test")):
        overrides["data_root"] = "."
    if (overrides or len(training) > 2) and not held_out:
        overrides["val_dataloader.dataset.source"] = None
    if len(held_out) == 2:
        overrides["val_dataloader.dataset.truth"] = None
    if getattr(args, "domains", None):
        overrides["model.domains"] = _derive_distinct_names(training)
    for loader, paths, dataset_type in (("train", training, "MultiDomainImages"), ("val", held_out, "HeldOutDomains")):
        arguments = dict(type=dataset_type, directories=paths) if len(paths) > 2 else zip(_ROLES, paths, strict=False)
        overrides |= {f"{loader}_dataloader.dataset.{key}": value for key, value in dict(arguments).items()}
    return overrides


def _list_directories(args: argparse.Namespace, prefix: str) -> list[str]:
    """Return the absolute paths of `--{prefix}domains`, or of `--{prefix}source` and `--{prefix}target`, or []."""
    pair, flag = [getattr(args, prefix + role, "") or "" for role in _ROLES], "--" + prefix.replace("_", "-")
    paths = getattr(args, prefix + "domains", None) or []
    if paths and any(pair):
        raise UserError(f"{flag}domains replaces {flag}source and {flag}target. Give only one of the two forms.")
    if len(paths) == 1:
        raise UserError(f"{flag}domains takes a directory for each domain, so at least two, as in {flag}domains DIR/*.")
    if any(pair) and not all(pair):
        raise UserError(f"{flag}source and {flag}target must be given together.")
    return [os.path.abspath(os.path.expanduser(path)) for path in paths or filter(None, pair)]


def _derive_distinct_names(directories: list[str]) -> list[str]:
    from i2i_zoo.structures.domains import derive_domain_names

    names = derive_domain_names(directories)
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UserError(f"--domains names each domain by its directory, but several are named '{repeated[0]}'.")
    return names


def parse_channels(text: str) -> Any:
    """Parse the value of --channels, such as "1" or "1,3", like the config key of that name."""
    return parse_option(f"channels={text}")[1]


def parse_option(option: str) -> tuple[str, Any]:
    """Split KEY=VALUE, and parse the value. Text that is not entirely a literal stays exactly as it was typed."""
    key, equals, text = option.partition("=")
    if not equals:
        raise UserError(f"--cfg-options takes KEY=VALUE, not '{option}'.")
    # A custom component's `weights` may be a list of numbers.
    if key.rpartition(".")[2] in _PATH_KEYS and not (
        key.endswith("weights") and re.fullmatch(r"[][()\d\s.,e+-]+", text)
    ):
        is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
        return key, text[1:-1] if is_quoted else None if text == "None" else text
    if key in _PATTERN_KEYS and text != "None":
        return key, re.findall(r"[^][()\s,'\"]+", text)
    source = text.strip()
    try:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            node = ast.parse(source, mode="eval").body
        # The parser drops a comment, as in `run#2`, and the parentheses of `(old)`.
        if ast.get_source_segment(source, node) != source:
            raise ValueError
        value = _evaluate_literal(node, source)
    except (SyntaxError, ValueError, TypeError):
        if source.startswith(("dict(", "[")):
            raise UserError(f"Cannot read the value of {key}: {text}. Put any path inside it in quotes.") from None
        return key, text
    # As in mmengine, `a,b` is a list and `(a,b)` is a tuple.
    is_bare_tuple = isinstance(node, ast.Tuple) and node.elts and node.elts[0].col_offset == 0
    return key, list(value) if is_bare_tuple else value


def _evaluate_literal(node: ast.expr, source: str) -> Any:
    """Evaluate the literal `node` of `source`, in which a bare word is a string and `dict(...)` is allowed.

    mmengine's own parser has no dicts, and drops the spaces from a path.
    """
    match node:
        case ast.Name() | ast.Attribute():
            # Not `node.id`, in which Python has normalized characters such as the micro sign.
            word = ast.get_source_segment(source, node) or ""
            return {"true": True, "false": False}.get(word.lower(), word)
        case ast.List(items):
            return [_evaluate_literal(item, source) for item in items]
        case ast.Tuple(items):
            return tuple(_evaluate_literal(item, source) for item in items)
        case ast.Call(ast.Name("dict"), [], keywords) if all(keyword.arg for keyword in keywords):
            return {keyword.arg: _evaluate_literal(keyword.value, source) for keyword in keywords}
        case ast.Dict(keys, values) if all(keys):
            pairs = zip(filter(None, keys), values, strict=True)
            return {_evaluate_literal(key, source): _evaluate_literal(value, source) for key, value in pairs}
    if not isinstance(value := ast.literal_eval(node), str | int | float | None):
        raise ValueError
    return value
