"""Serve a web page on localhost for trying a checkpoint."""

import argparse
from pathlib import Path

from i2i_zoo.cli.translate import add_translator_arguments, build_translator


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's arguments to `parser`."""
    add_translator_arguments(parser)
    parser.add_argument(
        "--examples", type=Path, metavar="DIR", help="images to offer (default: the run's held-out inputs, if found)"
    )
    parser.add_argument("--port", type=int, metavar="N", help="the TCP port (default: the first free one from 7860)")


def run(args: argparse.Namespace) -> int:
    """Run the command with the parsed `args`, and return its exit status."""
    from i2i_zoo.checkpoint.format import is_published_name
    from i2i_zoo.data.file_discovery import find_images
    from i2i_zoo.inference.demo import find_held_out_images, launch_demo
    from i2i_zoo.utils.paths import describe_path

    example_paths = find_images(args.examples.expanduser()) if args.examples else []
    translator, model_name = build_translator(args), str(args.checkpoint)
    if translator.checkpoint and not is_published_name(model_name):
        model_name = describe_path(translator.checkpoint)
        example_paths = example_paths or find_held_out_images(translator.checkpoint, args.direction, args.to)
    page = launch_demo(translator, args.port, model_name, example_paths)
    print(f"Open {page.local_url} in a browser. Ctrl-C ends it.", flush=True)
    page.block_thread()
    return 0
