"""Prepare a public data set with the papers' splits, downloading it where that is allowed."""

import argparse
import shlex
import warnings
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's arguments to `parser`."""
    parser.add_argument(
        "name",
        help="horse2zebra or another of CycleGAN's sets, cityscapes, cat2dog, selfie2anime, face2metface, "
        "female2cartoon, male2female or glasses",
    )
    parser.add_argument("dir", type=Path, help="the output directory; the shipped configs look in data/NAME")
    parser.add_argument(
        "--source",
        nargs="+",
        action="extend",
        default=[],
        metavar="PATH",
        help="local zip archives, directories and list files, or the URL of an archive",
    )


def run(args: argparse.Namespace) -> int:
    """Run the command with the parsed `args`, and return its exit status."""
    from i2i_zoo.data.public.catalogue import PUBLIC_DATASETS
    from i2i_zoo.data.public.layout import prepare_dataset

    counts = prepare_dataset(args.name, args.dir.expanduser(), args.source)
    published = dict(zip(counts, PUBLIC_DATASETS[args.name].counts, strict=False))
    for split, count in counts.items():
        print(f"{split:12}{count:7} images" + (f"; the paper has {published[split]}" if published else ""))
    if mismatched := [split for split in published if counts[split] != published[split]]:
        warnings.warn(
            f"The counts of {', '.join(mismatched)} are not the paper's, so the scores will not be comparable.",
            stacklevel=1,
        )
    print(f"Train on it with --data-root {shlex.quote(str(args.dir))}")
    return 0
