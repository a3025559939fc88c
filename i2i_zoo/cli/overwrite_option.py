"""The flag of every command whose output file may already exist."""

import argparse


def add_overwrite_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--overwrite` to `parser`."""
    parser.add_argument(
        "--overwrite", action="store_true", help="also replace files that are not earlier results of the same input"
    )
