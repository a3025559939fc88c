"""Export a checkpoint's generator as safetensors, ONNX or a torch.export archive."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from i2i_zoo.cli.options import (
    add_checkpoint_argument,
    add_condition_arguments,
    add_imports_argument,
    add_member_arguments,
    check_direction_flags,
)
from i2i_zoo.cli.overwrite_option import add_overwrite_argument
from i2i_zoo.errors import UserError
from i2i_zoo.utils.overwriting import check_not_input, check_replaceable, compute_digest

if TYPE_CHECKING:
    from i2i_zoo.checkpoint.format import Checkpoint
    from i2i_zoo.inference.tracing import ExportedGenerator


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's arguments to `parser`."""
    add_checkpoint_argument(parser)
    parser.add_argument("output", type=Path, help="a file that ends in .safetensors, .onnx or .pt2")
    add_member_arguments(parser)
    add_condition_arguments(parser)
    parser.add_argument(
        "--style-input",
        action="store_true",
        help="give an .onnx or .pt2 file the input style_image, instead of --style",
    )
    add_imports_argument(parser)
    add_overwrite_argument(parser)


def run(args: argparse.Namespace) -> int:
    """Run the command with the parsed `args`, and return its exit status."""
    _check_arguments(args)
    from i2i_zoo.checkpoint.format import open_checkpoint, read_input_digest
    from i2i_zoo.checkpoint.preprocessing import describe_scale
    from i2i_zoo.checkpoint.restoring import restore_generators
    from i2i_zoo.engine.config import import_modules
    from i2i_zoo.inference import export
    from i2i_zoo.inference.tracing import CHECKED_SHAPES

    import_modules(args.imports)
    path, saved = open_checkpoint(args.checkpoint)
    digest, suffix = compute_digest([path]), args.output.suffix
    check_not_input(args.output, [path])
    digest_readers = {".onnx": export.read_onnx_input_digest, ".pt2": export.read_archive_input_digest}
    check_replaceable(args.output, digest, digest_readers.get(suffix, read_input_digest), args.overwrite)
    if suffix == ".safetensors":
        direction = args.direction if args.to is None else restore_generators(saved).resolve_direction(to=args.to)
        export.export_generators(saved, args.output, args.member, direction, digest)
        print(f"Wrote {args.output} from {path}")
        return 0
    network, meta = _build_network(saved, args)
    export_fn, runtime = (
        (export.export_onnx, "In onnxruntime") if suffix == ".onnx" else (export.export_archive, "Loaded")
    )
    max_error = export_fn(network, args.output, meta | dict(input_digest=digest))
    sizes = ", ".join(f"{width}x{height}" for _, height, width in CHECKED_SHAPES)
    print(f"Wrote {args.output} from {path}. {runtime} it is within {max_error:.1g} of PyTorch at {sizes}.")
    scale = describe_scale(meta["images"]["resize"], meta["images"]["size"])
    print(f"It does no resizing. Give it images {scale}, as its metadata says.")
    if "value_range" in meta["images"]:
        print("Its input and output run from -1 to 1, which are `low` and `high` of its metadata's value_range.")
    print(f"Its inputs are: {', '.join(network.input_names)}.")
    return 0


def _check_arguments(args: argparse.Namespace) -> None:
    if args.output.suffix not in (".safetensors", ".onnx", ".pt2"):
        raise UserError(f"The output must end in .safetensors, .onnx or .pt2, which '{args.output}' does not.")
    check_direction_flags(args)
    if args.style and args.style_input:
        raise UserError("--style fixes the style, and --style-input makes it an input. Give only one.")
    if args.output.suffix == ".safetensors" and (args.style or args.style_input):
        raise UserError("A .safetensors file keeps the style encoders, so give --style to `translate` instead.")


def _build_network(checkpoint: "Checkpoint", args: argparse.Namespace) -> tuple["ExportedGenerator", dict[str, Any]]:
    """Return the network to trace for `args`, and its metadata."""
    from i2i_zoo.checkpoint.preprocessing import get_value_ranges, orient_images
    from i2i_zoo.checkpoint.restoring import restore_generators
    from i2i_zoo.inference.styles import check_style_encoders, compute_style_codes, get_style_encoders
    from i2i_zoo.inference.tracing import ExportedGenerator
    from i2i_zoo.structures.domains import create_domain_specs

    model = restore_generators(checkpoint)
    direction = model.resolve_direction(args.direction, args.to)
    generator, *other_members = model.get_inference_generators(direction, args.member, args.to)
    if other_members:
        print(f"The file holds one member, so member 0 of {model.num_members} is exported (--member changes that).")
    images, style = orient_images(checkpoint["meta"]["images"], direction), None
    encoders = get_style_encoders(model, direction, args.member)[:1]
    if args.style_input:
        check_style_encoders(encoders)
    if args.style:
        channels = [generator.in_channels, generator.out_channels]
        _, spec = create_domain_specs(channels, images["white_level"], value_range=get_value_ranges(images))
        (style,) = compute_style_codes(encoders, args.style, spec, images["size"], images["resize"] or "area")
    is_domain_fixed = model.is_domain_conditioned and bool(args.direction or args.to)
    network = ExportedGenerator(generator, is_domain_fixed, style, encoders[0] if args.style_input else None)
    meta = dict(images=images, inputs=network.input_names)
    return network, meta | ({"domains": model.domain_names} if "domain" in network.input_names else {})
