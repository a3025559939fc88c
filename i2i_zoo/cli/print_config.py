"""Print a config after its bases and `train`'s flags are applied. The output is itself a config."""

import argparse

from i2i_zoo.cli import train

LIMITS_MEMORY = False


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's arguments to `parser`."""
    train.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    """Run the command with the parsed `args`, and return its exit status."""
    overrides = train.build_train_overrides(args)
    from i2i_zoo.engine.config import load_config

    print(load_config(args.config, overrides).pretty_text, end="")
    return 0
