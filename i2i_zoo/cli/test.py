"""Score a checkpoint on every test image, and write a gallery."""

import argparse

from i2i_zoo.cli.options import (
    add_checkpoint_argument,
    add_directory_arguments,
    add_imports_argument,
    add_run_arguments,
    add_test_domain_arguments,
    build_overrides,
)
from i2i_zoo.cli.overwrite_option import add_overwrite_argument
from i2i_zoo.cli.reference_options import add_reference_arguments

MEMORY_ADVICE = "Try --batch-size 1, or a smaller --image-size."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's arguments to `parser`."""
    add_run_arguments(parser)
    add_directory_arguments(parser, "test-", "held-out images", also_unprefixed=True)
    add_test_domain_arguments(parser)
    add_checkpoint_argument(parser)
    parser.add_argument("--out", metavar="FILE.json", help="also write the scores to this file")
    parser.add_argument(
        "--direction",
        choices=["AtoB", "BtoA"],
        default="AtoB",
        help="BtoA translates testB and compares with testA; it requires a bidirectional method such as CycleGAN",
    )
    add_reference_arguments(parser)
    add_imports_argument(parser)
    add_overwrite_argument(parser)


def run(args: argparse.Namespace) -> int:
    """Run the command with the parsed `args`, and return its exit status."""
    # Unlike validation, a test needs no target directory.
    has_source_only = args.test_source and not args.test_target
    args.test_target = args.test_target or args.test_source
    overrides = {**build_overrides(args), **({"val_dataloader.dataset.target": None} if has_source_only else {})}
    from i2i_zoo.engine.config import import_modules
    from i2i_zoo.engine.runs import test

    import_modules(args.imports)
    settings = dict(direction=args.direction, references=args.references, cache=args.cache)
    test(args.config, args.checkpoint, overrides, args.out, args.batch_size, args.overwrite, **settings)
    return 0
