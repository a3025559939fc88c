"""Train a config."""

import argparse
from typing import Any

from i2i_zoo.cli.options import (
    add_directory_arguments,
    add_domains_argument,
    add_run_arguments,
    add_value_range_argument,
    build_overrides,
)

MEMORY_ADVICE = (
    "Try a smaller --batch-size or --image-size; memory grows with the square of the size. Or shrink the model with "
    "--cfg-options model.generator.width=32, model.generator.num_blocks=4 or, for a council, model.num_members=2."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's arguments to `parser`."""
    add_run_arguments(parser)
    add_directory_arguments(parser, "", "training images")
    add_directory_arguments(parser, "test-", "held-out images")
    add_domains_argument(parser, "--domains", "training images, which names the domain")
    add_domains_argument(parser, "--test-domains", "held-out images")
    add_value_range_argument(parser, "the files", can_repeat=True)
    parser.add_argument(
        "--crop", action="store_true", default=None, help="train on crops of --image-size at the images' own scale"
    )
    parser.add_argument(
        "--max-iters", type=int, metavar="N", help="the number of steps; the learning rate schedule scales with it"
    )
    parser.add_argument("--seed", type=int, metavar="N", help="the random seed (default: a new one, which is printed)")
    parser.add_argument(
        "--resume", action="store_true", default=None, help="continue from the latest checkpoint, if any"
    )
    parser.add_argument(
        "--amp", action="store_true", default=None, help="use mixed precision even where it is not the default"
    )
    parser.add_argument("--no-validate", action="store_true", help="disable validation")
    parser.add_argument("--tensorboard", action="store_true", default=None, help="also log to TensorBoard")


def build_train_overrides(args: argparse.Namespace) -> dict[str, Any]:
    """Return the config overrides, by dotted key, for the flags that `add_arguments` added."""
    overrides = build_overrides(
        args,
        batch_size="train_dataloader.batch_size",
        max_iters="train_cfg.max_iters",
        seed="randomness.seed",
        resume="resume",
        amp="amp",
        crop="crop",
        tensorboard="tensorboard",
    )
    extra: dict[str, Any] = {"val_dataloader": None} if args.no_validate else {}
    if ranges := args.value_range:
        extra["value_range"] = ranges[0] if len(ranges) == 1 else ranges
    return {**overrides, **extra}


def run(args: argparse.Namespace) -> int:
    """Run the command with the parsed `args`, and return its exit status."""
    overrides = build_train_overrides(args)
    from i2i_zoo.engine.runs import train

    train(args.config, overrides)
    return 0
