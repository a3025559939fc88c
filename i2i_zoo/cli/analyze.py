"""Count a model's parameters and multiply-adds, and draw a trained generator's attention maps."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from i2i_zoo.cli.options import add_imports_argument, add_member_arguments, add_options_argument, parse_option
from i2i_zoo.cli.overwrite_option import add_overwrite_argument
from i2i_zoo.errors import UserError, check_count
from i2i_zoo.structures.sizes import Size, check_size, format_size, get_sides
from i2i_zoo.utils.overwriting import check_not_input, check_replaceable, compute_digest

if TYPE_CHECKING:
    from torch import Tensor

    from i2i_zoo.inference import Translator
    from i2i_zoo.models import Method

MEMORY_ADVICE = "Try a smaller --image-size."
# Counting runs a forward pass. Grad-CAM also keeps the activations for a backward pass.
_MAX_COUNT_SIDE, _MAX_GRAD_CAM_SIDE = 2048, 768
_MAX_GRAD_CAM_PIXELS = _MAX_GRAD_CAM_SIDE**2
_CAPTIONS = {
    "grad_cam.png": "The input, each tap's Grad-CAM, and the output",
    "dpsa.png": "The tokens that each DPSA selects, with a column for each head",
}

# The labelled rows of (C, H, W) pixels of one image grid.
GridRows = dict[str, list["Tensor"]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    parser.add_argument("models", nargs="+", metavar="MODEL", help="a config or a checkpoint")
    parser.add_argument("--image-size", type=int, metavar="N", help="the side of the image (default: the model's own)")
    add_options_argument(parser)
    parser.add_argument("--image", type=Path, help="also draw Grad-CAM and DPSA's selected tokens for this image")
    parser.add_argument(
        "--taps", nargs="+", default=[], metavar="NAME", help="for Grad-CAM (default: block1 to block3)"
    )
    parser.add_argument(
        "--out", type=Path, default=Path("work_dirs/analysis"), metavar="DIR", help="the output directory for --image"
    )
    add_member_arguments(parser)
    add_imports_argument(parser)
    add_overwrite_argument(parser)


def run(args: argparse.Namespace) -> int:
    """Run the command with the parsed `args`, and return its exit status."""
    from i2i_zoo.checkpoint.format import open_checkpoint
    from i2i_zoo.checkpoint.restoring import restore_generators
    from i2i_zoo.data.images import write_image
    from i2i_zoo.engine.config import import_modules
    from i2i_zoo.evaluation.reports import format_markdown_table, render_sample_grid
    from i2i_zoo.inference import Translator

    import_modules(args.imports)
    _check_arguments(args)
    digest = _check_output_files(args) if args.image else ""
    table_rows: list[dict[str, Any]] = []
    grids: dict[str, GridRows] = {file_name: {} for file_name in _CAPTIONS}
    for name in args.models:
        if not _is_checkpoint(name):
            table_rows += _count_costs(name, *_build_from_config(name, args), args.image_size)
            continue
        checkpoint = open_checkpoint(name)[1]
        model, meta = restore_generators(checkpoint), checkpoint["meta"]
        training_size = meta.get("config", {}).get("image_size") or meta["images"]["size"]
        table_rows += _count_costs(name, model, training_size, args.image_size)
        if args.image:
            size, direction = args.image_size or "auto", args.direction or "AtoB"
            translator = Translator.from_model(model, meta, size, member=args.member, direction=direction, fast=False)
            for grid, rows in zip(grids.values(), _draw_maps(name, translator, args.image, args.taps), strict=True):
                grid |= rows
    print(format_markdown_table(table_rows))
    print(
        "\nGMAC is for one image. It counts convolutions and linear layers by their outputs, as papers do.\n"
        "'with attention' adds attention's two matrix products. 'as run' is what executes, after exact savings."
    )
    for file_name, rows in grids.items():
        if rows:
            write_image(render_sample_grid(rows), args.out / file_name, digest)
            print(f"{_CAPTIONS[file_name]}: {args.out / file_name}")
    return 0


def _check_arguments(args: argparse.Namespace) -> None:
    if args.image_size is not None:
        check_count("--image-size", args.image_size, maximum=_MAX_GRAD_CAM_SIDE if args.image else _MAX_COUNT_SIDE)
    if args.image and (untrained := [name for name in args.models if not _is_checkpoint(name)]):
        raise UserError(f"--image needs trained weights, but '{untrained[0]}' is not a checkpoint.")
    if args.cfg_options and any(map(_is_checkpoint, args.models)):
        raise UserError("--cfg-options changes configs, and cannot change a checkpoint.")


def _check_output_files(args: argparse.Namespace) -> str:
    """Raise `UserError` unless the output images may be written, and return the digest of their inputs."""
    from i2i_zoo.data.images import read_provenance

    digest = compute_digest([args.image], sorted(Path(name).expanduser().resolve() for name in args.models))
    for file_name in _CAPTIONS:
        check_not_input(args.out / file_name, [args.image])
        check_replaceable(args.out / file_name, digest, read_provenance, args.overwrite)
    return digest


def _is_checkpoint(name: str) -> bool:
    from i2i_zoo.checkpoint.format import SAFETENSORS, is_published_name

    path = Path(name).expanduser()
    return is_published_name(name) or path.suffix in (".pth", SAFETENSORS) or path.is_dir()


def _build_from_config(name: str, args: argparse.Namespace) -> tuple["Method", Size | None]:
    """Return the config's method, with random weights, and its `image_size`."""
    from i2i_zoo.checkpoint.restoring import build_method
    from i2i_zoo.engine.config import load_config

    cfg = load_config(name, dict(map(parse_option, args.cfg_options)))
    if "model" not in cfg:
        raise UserError(f"The config '{name}' has no 'model'.")
    return build_method(cfg.model, skip_pretrained_download=True), cfg.get("image_size")


def _count_costs(
    name: str, model: "Method", training_size: Size | None, requested_side: int | None
) -> list[dict[str, Any]]:
    """Return a table row for each network of `model`."""
    from i2i_zoo.analysis.cost import count_macs, count_parameters, list_networks

    size = requested_side or training_size or 256
    check_size("image_size", size, _MAX_COUNT_SIDE)
    model.check_size(*get_sides(size)[::-1])
    rows: list[dict[str, Any]] = []
    for role, count, network in list_networks(model):
        row = {"model": "" if rows else name, "network": f"{count} x " * (count > 1) + type(network).__name__}
        row |= {"role": role, "parameters": f"{count_parameters(network):,}"}
        if cost := count_macs(network, size):
            macs = {"GMAC": cost.layers, "with attention": cost.layers + cost.attention, "as run": cost.executed}
            row |= {"side": str(format_size(size))} | {key: f"{value / 1e9:.2f}" for key, value in macs.items()}
        rows.append(row)
    return rows


def _draw_maps(name: str, translator: "Translator", path: Path, taps: list[str]) -> tuple[GridRows, GridRows]:
    """Return one model's rows of the Grad-CAM grid and of the DPSA grid, for the image file `path`."""
    import torch

    from i2i_zoo.analysis.attention_maps import compute_attention_maps, overlay_heatmap, overlay_tokens
    from i2i_zoo.data.images import open_raster
    from i2i_zoo.structures.pixels import denormalize_pixels, normalize_pixels

    generator = translator.members[0]
    plane = open_raster(path, generator.in_channels).read_single_plane()
    working_pixels = torch.tensor(translator.preprocess_image(plane).pixels).permute(2, 0, 1)
    if working_pixels[0].numel() > _MAX_GRAD_CAM_PIXELS:
        raise UserError(f"The image would have more than {_MAX_GRAD_CAM_PIXELS:,} pixels. Give a smaller --image-size.")
    image = generator.pad_to_valid_size(normalize_pixels(working_pixels.to(translator.device))[None])
    output, grad_cams, selections = compute_attention_maps(generator, image, taps)
    heatmaps = [overlay_heatmap(image, cam) for cam in grad_cams.values()]
    return (
        {"\n".join([name, *grad_cams]): [denormalize_pixels(image[0]), *heatmaps, denormalize_pixels(output[0])]},
        {f"{name}\n{layer}": [overlay_tokens(image, head) for head in heads] for layer, heads in selections.items()},
    )
