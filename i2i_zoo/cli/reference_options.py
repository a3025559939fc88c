"""The flags that `test` and `score` share."""

import argparse


def add_reference_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--no-references` and `--no-cache` to `parser`, as the attributes `references` and `cache`."""
    parser.add_argument(
        "--no-references",
        dest="references",
        action="store_false",
        help="do not also score the untranslated inputs and the real training images",
    )
    parser.add_argument(
        "--no-cache",
        dest="cache",
        action="store_false",
        help="neither read nor write the cache of real images' features",
    )
