"""Translate an image, a directory of images, or a video, with a checkpoint."""

import argparse
import re
import sys
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from i2i_zoo.cli.options import (
    add_checkpoint_argument,
    add_condition_arguments,
    add_imports_argument,
    add_member_arguments,
    add_value_range_argument,
    check_direction_flags,
    parse_size,
)
from i2i_zoo.cli.overwrite_option import add_overwrite_argument
from i2i_zoo.errors import UserError, create_missing_path_error
from i2i_zoo.utils.overwriting import check_not_input, compute_digest

if TYPE_CHECKING:
    from i2i_zoo.inference import Translator

MEMORY_ADVICE = "Try a smaller --tile, such as 256, or a smaller --size."


def add_translator_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `build_translator` to `parser`."""
    add_checkpoint_argument(parser)
    parser.add_argument(
        "--size",
        default="auto",
        metavar="N",
        help="resize to an area of about N x N pixels, or 'native' for no resizing (default: as in training)",
    )
    parser.add_argument(
        "--tile", type=int, metavar="N", help="translate in N x N tiles (default: 512, above a megapixel)"
    )
    parser.add_argument(
        "--fast",
        action=argparse.BooleanOptionalAction,
        help="compile, and use bfloat16 where the hardware has it (default: if the job amortizes compilation)",
    )
    add_member_arguments(parser)
    add_condition_arguments(parser)
    add_imports_argument(parser)


def build_translator(args: argparse.Namespace, requires_target: bool = False) -> "Translator":
    """Return the translator that `args` describe, and print how it resizes images.

    With `requires_target`, a model of three or more domains needs `--to` or `--direction`.
    """
    from i2i_zoo.checkpoint.preprocessing import describe_scale
    from i2i_zoo.engine.config import import_modules
    from i2i_zoo.inference import Translator

    import_modules(args.imports)
    size = parse_size(args.size) if re.fullmatch(r"\d+([xX]\d+)?", args.size) else args.size
    direction = check_direction_flags(args)
    translator = Translator.from_checkpoint(
        args.checkpoint, size, args.tile, args.member, direction, fast=args.fast, to=args.to, style=args.style
    )
    if requires_target and len(translator.domain_names) > 2 and args.to is None and args.direction is None:
        raise UserError(f"This model has several domains, so --to must name one: {', '.join(translator.domain_names)}.")
    scale = describe_scale(translator.resize, translator.size)
    target = "" if translator.target_name is None else f" to '{translator.target_name}'"
    print(f"Translating{target} with {translator.checkpoint}, on images {scale} (--size changes that).")
    return translator


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's arguments to `parser`."""
    add_translator_arguments(parser)
    parser.add_argument("input", type=Path, help="an image, a volume, a directory of those, or a video")
    parser.add_argument("output", type=Path, help="the output file or directory")
    parser.add_argument(
        "--samples", type=int, default=1, metavar="K", help="outputs per input, from a council or a model with noise"
    )
    parser.add_argument(
        "--seed", type=int, default=0, metavar="S", help="the seed that selects the noise and the council member"
    )
    parser.add_argument(
        "--format",
        metavar="SUFFIX",
        help="the format in an output directory, such as jpg or tif (default: png, if it loses nothing)",
    )
    add_value_range_argument(parser, "the inputs, instead of those of training,")
    add_overwrite_argument(parser)


def run(args: argparse.Namespace) -> int:
    """Run the command with the parsed `args`, and return its exit status."""
    from i2i_zoo.data.images.values import is_picture_domain
    from i2i_zoo.inference.directories import translate_files
    from i2i_zoo.inference.planning import is_video, plan_outputs
    from i2i_zoo.inference.video import translate_video
    from i2i_zoo.structures.pixels import ValueRange
    from i2i_zoo.utils.seeding import check_seed

    if not args.input.exists():
        raise create_missing_path_error("input", args.input)
    translator = build_translator(args, requires_target=True)
    if args.value_range:
        translator.specs[0] = replace(
            translator.specs[0], value_range=ValueRange(*args.value_range), has_units=True, dtype=None
        )
    plan = plan_outputs(args.input, args.output, args.samples, args.overwrite, args.format, translator.specs)
    for output in chain(*plan.values()) if args.style else ():
        check_not_input(output, [args.style.expanduser()])
    generator, member_count = translator.members[0], len(translator.members)
    if args.samples > member_count and not generator.noise_dim:
        raise UserError(
            f"{type(generator).__name__} takes no noise, so --samples above {member_count} would give duplicates."
        )
    if args.samples > member_count and args.style and generator.noise_dim == generator.style_dim:
        raise UserError(f"--style leaves no noise to sample, so --samples above {member_count} would give duplicates.")
    check_seed(args.seed + args.samples - 1)
    if is_video(args.input):
        if not all(map(is_picture_domain, translator.specs)):
            raise UserError("A video holds gray or RGB pictures, but this model has a value range or other bands.")
        digest = compute_digest([args.input])
        for seed, output in enumerate(plan[args.input], args.seed):
            frame_count = translate_video(
                partial(translator, seed=seed), args.input, output, translator.prepare_for_images, digest
            )
            print(f"Translated {frame_count} frames into {output}")
        return 0

    failures = translate_files(translator, plan, args.seed)
    print(f"Translated {len(plan) - len(failures)} of {len(plan)} into {args.output}", flush=True)
    for failure in failures:
        print(f"error: {failure}", file=sys.stderr)
    return 1 if failures else 0
