"""Converting generators that the official CUT, CycleGAN, pix2pix and Council-GAN code has saved."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from i2i_zoo.checkpoint.external_generators import (
    ExternalGenerator,
    UnsupportedGeneratorError,
    group_layers,
    read_external_generator,
)
from i2i_zoo.checkpoint.format import write_checkpoint
from i2i_zoo.checkpoint.restoring import build_method
from i2i_zoo.errors import UserError, check_count
from i2i_zoo.models.methods.generators_only import GeneratorsOnly
from i2i_zoo.structures.pixels import WHITE_16
from i2i_zoo.utils.limits import MAX_IMAGE_SIZE
from i2i_zoo.utils.overwriting import compute_digest

# The official code omits most biases unless it uses instance norm, and old files do not count batches.
_OPTIONAL_TENSORS = ("bias", "num_batches_tracked")


def convert_weight_files(
    files: Sequence[Path], destination: Path, image_size: int | None = None, image_statistics: bool = False
) -> dict[str, Any]:
    """Convert official weight files to one checkpoint, and return its `meta`.

    Args:
        files: One generator, the two of a CycleGAN, or the members of a council.
        destination: The checkpoint to write.
        image_size: The training size, which the files do not record. None is 256, or 128 for a council.
        image_statistics: Batch norms use each image's own statistics, and not their running ones.
    """
    states = sorted(
        (read_external_generator(path, image_statistics) for path in files), key=lambda each: each.is_reverse
    )
    first, forward_count = states[0], sum(not each.is_reverse for each in states)
    is_council = first.cfg["type"] == "CouncilGenerator"
    is_bidirectional = 0 < forward_count < len(states)
    if any(each.cfg != first.cfg for each in states):
        raise UserError(f"The files contain different generators: {' and '.join({str(each.cfg) for each in states})}.")
    member_count = len(states) // (1 + is_bidirectional)
    if (is_bidirectional and 2 * forward_count != len(states)) or (member_count > 1 and not is_council):
        raise UserError("Give one generator, a CycleGAN's *_G_A.pth and *_G_B.pth, or the members of one council.")
    directions = ["AtoB", "BtoA"] if is_bidirectional else ["AtoB"]
    blueprint = dict(
        generator=first.cfg, channels=first.channels, num_members=member_count, directions=directions, focused=False
    )
    model = build_method({**blueprint, "type": GeneratorsOnly})
    for generator, each in zip(model.generators, states, strict=True):
        _load_layers(generator, each)

    size = (128 if is_council else 256) if image_size is None else image_size
    check_count("The image size", size, maximum=MAX_IMAGE_SIZE)
    resize = "short_side" if is_council else "square"
    images = dict(resize=resize, size=size, crop_size=size, image_size=size, white_level=[WHITE_16] * 2)
    meta = dict(blueprint=blueprint, images=images, iter=0, input_digest=compute_digest(files))
    write_checkpoint(destination, model.state_dict(), meta)
    return meta


def _load_layers(generator: nn.Module, external: ExternalGenerator) -> None:
    """Load the layers of `external` into `generator`, which was built from its config, by their order."""
    layers, state, kind = group_layers(generator.state_dict()), {}, external.cfg["type"]
    if len(external.layers) != len(layers):
        cause = f"it has {len(external.layers)} layers with weights, but the nearest {kind} has {len(layers)}"
        raise UnsupportedGeneratorError(external.path, cause)
    for (name, expected), (external_name, actual) in zip(layers.items(), external.layers.items(), strict=True):
        for key, tensor in expected.items():
            value = actual.get(key, torch.zeros_like(tensor) if key in _OPTIONAL_TENSORS else None)
            if value is None or value.shape != tensor.shape:
                found = "absent" if value is None else list(value.shape)
                cause = f"its {external_name}.{key} is {found}, but the nearest {kind} has {list(tensor.shape)}"
                raise UnsupportedGeneratorError(external.path, cause)
            state[f"{name}.{key}"] = value
    generator.load_state_dict(state)
