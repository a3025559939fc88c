"""Convert generator weights from the official CUT, CycleGAN, pix2pix or Council-GAN code to a checkpoint."""

import argparse
import shlex
from pathlib import Path

from i2i_zoo.cli.overwrite_option import add_overwrite_argument
from i2i_zoo.errors import UserError, create_missing_path_error
from i2i_zoo.utils.overwriting import check_not_input, check_replaceable, compute_digest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's arguments to `parser`."""
    parser.add_argument(
        "weights",
        nargs="+",
        type=Path,
        help="the files of one generator, of a CycleGAN's two, or of a council's members",
    )
    parser.add_argument("output", type=Path, help="a file that ends in .pth or .safetensors")
    parser.add_argument(
        "--image-size", type=int, metavar="N", help="the image size of training (default: 256, or 128 for Council-GAN)"
    )
    parser.add_argument(
        "--image-statistics",
        action="store_true",
        help="batch norms use each image's statistics, as pix2pix's test.py does without --eval",
    )
    add_overwrite_argument(parser)


def run(args: argparse.Namespace) -> int:
    """Run the command with the parsed `args`, and return its exit status."""
    if args.output.suffix not in (".pth", ".safetensors"):
        raise UserError(
            f"The last argument is the output, and must end in .pth or .safetensors; '{args.output}' does not."
        )
    from i2i_zoo.checkpoint.format import read_input_digest
    from i2i_zoo.checkpoint.importing import convert_weight_files

    for path in args.weights:
        if not path.is_file():
            raise create_missing_path_error("file", path)
    check_not_input(args.output, args.weights)
    # If the output is omitted, the last weights file is parsed as the output, and is refused here.
    check_replaceable(args.output, compute_digest(args.weights), read_input_digest, args.overwrite)
    meta = convert_weight_files(args.weights, args.output, args.image_size, args.image_statistics)
    blueprint = meta["blueprint"]
    config = "cut/cut_horse2zebra" if len(blueprint["directions"]) == 1 else "cyclegan/cyclegan_horse2zebra"
    options = dict(load_from=str(args.output), **{f"model.{key}": blueprint[key] for key in ("generator", "channels")})
    if blueprint["generator"]["type"] == "CouncilGenerator":
        config, options["model.num_members"] = "council_gan/council_glasses", blueprint["num_members"]
    elif blueprint["generator"]["type"] == "UNetGenerator" and len(blueprint["directions"]) == 1:
        config = "pix2pix/pix2pix"
    if blueprint["generator"].get("norm_cfg") == dict(type="BN"):
        print(
            "The batch norms use their running statistics, as in test.py --eval. "
            "For test.py's default, each image's own, add --image-statistics."
        )
    size = meta["images"]["size"]
    print(f"Wrote {args.output}, taken to be trained at {size} px (--image-size changes that). To fine-tune it:")
    flags = [
        "--image-size",
        str(size),
        "--cfg-options",
        *(f"{key}={_format_option_value(value)}" for key, value in options.items()),
    ]
    print(shlex.join(["i2i-zoo", "train", config, "--data-root", "DIR", *flags]))
    return 0


def _format_option_value(value: object) -> str:
    if isinstance(value, dict):
        return f"dict({', '.join(f'{key}={_format_option_value(each)}' for key, each in value.items())})"
    return str(value)
