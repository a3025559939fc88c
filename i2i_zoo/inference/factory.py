"""Creating generators by name, as timm's `create_model` and `list_models` do."""

import fnmatch
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from i2i_zoo.checkpoint.format import SAFETENSORS, Checkpoint, CorruptCheckpointError, open_checkpoint
from i2i_zoo.checkpoint.pretrained import list_pretrained_checkpoints
from i2i_zoo.checkpoint.restoring import load_weights, restore_generators
from i2i_zoo.errors import UserError, check_choice
from i2i_zoo.models import Generator
from i2i_zoo.registry import MODELS
from i2i_zoo.utils.pretrained import read_weights, skip_pretrained_weights


def _get_generator_types() -> dict[str, str]:
    """Return the registered name of each generator, a user's own too, by model name: "ITTRGenerator" by "ittr"."""
    return {
        re.sub(r"(?<=.)(Generator|Segmenter)$", "", name).lower(): name
        for name, component in MODELS.module_dict.items()
        if isinstance(component, type) and issubclass(component, Generator)
    }


def list_models(
    filter: str | Sequence[str] = "", pretrained: bool = False, exclude_filters: str | Sequence[str] = ""
) -> list[str]:
    """Return the sorted names that `create_model` accepts.

    Args:
        filter: Keep only the names that match any of these wildcard patterns, such as "ittr*".
        pretrained: List the pretrained models, as `MODEL.TAG`.
        exclude_filters: Drop the names that match any of these patterns.
    """

    def matches_any(name: str, patterns: str | Sequence[str]) -> bool:
        return any(
            fnmatch.fnmatch(name, pattern) for pattern in ([patterns] if isinstance(patterns, str) else patterns)
        )

    names = sorted(list_pretrained_checkpoints() if pretrained else _get_generator_types())
    return [name for name in names if matches_any(name, filter or "*") and not matches_any(name, exclude_filters)]


def create_model(
    model_name: str,
    pretrained: bool = False,
    checkpoint_path: str | Path | None = None,
    *,
    member: int = 0,
    direction: str = "AtoB",
    **kwargs: Any,
) -> Generator:
    """Create a generator, which maps (B, in_channels, H, W) images in [-1, 1] to (B, out_channels, H, W).

    Args:
        model_name: One of `list_models()`, or with `pretrained` one of `list_models(pretrained=True)`.
        pretrained: Load the weights that ship with the package. A name without a tag selects the model's first.
        checkpoint_path: Load weights from a work directory, a .pth or .safetensors file, or `hf://OWNER/NAME`. This
            package's checkpoints also supply the constructor's arguments. A plain `state_dict` file does not.
        member: The council member to load from the checkpoint.
        direction: The direction to load from the checkpoint: "AtoB" or "BtoA".
        **kwargs: Arguments of the generator's constructor. They override those of the checkpoint.

    Returns:
        The generator, on the CPU: in evaluation mode if weights were loaded, else in training mode.
    """
    generator_types = _get_generator_types()
    if pretrained:
        if checkpoint_path:
            raise UserError("Pass pretrained=True or checkpoint_path, not both.")
        checkpoint_path = _find_pretrained_checkpoint(model_name)
        model_name = model_name.partition(".")[0]
    elif model_name in list_pretrained_checkpoints():
        raise UserError(f"'{model_name}' names pretrained weights, so it needs pretrained=True.")
    check_choice("model", model_name, generator_types)
    cfg = dict(kwargs, type=generator_types[model_name])
    state = None
    if checkpoint_path:
        try:
            return _restore_generator(open_checkpoint(checkpoint_path)[1], cfg, member, direction)
        except CorruptCheckpointError:
            if (state := _read_state_dict(Path(checkpoint_path).expanduser())) is None:
                raise
    if (member, direction) != (0, "AtoB"):
        raise UserError("member and direction select a generator of an i2i_zoo checkpoint, given as checkpoint_path.")
    if state is None:
        return MODELS.build(cfg)
    with skip_pretrained_weights(True):
        generator = MODELS.build(cfg)
    load_weights(generator, state)
    return generator.eval()


def _find_pretrained_checkpoint(model_name: str) -> Path:
    checkpoints = list_pretrained_checkpoints()
    for name, path in checkpoints.items():
        if model_name in (name, name.partition(".")[0]):
            return path
    raise UserError(
        f"'{model_name}' has no pretrained weights. The pretrained models are {', '.join(checkpoints)}. "
        "Pass checkpoint_path= to load your own."
    )


def _restore_generator(checkpoint: Checkpoint, cfg: dict[str, Any], member: int, direction: str) -> Generator:
    blueprint = checkpoint["meta"]["blueprint"]
    if (stored_type := blueprint["generator"]["type"]) != cfg["type"]:
        raise UserError(f"The checkpoint's generator is {stored_type}, not {cfg['type']}.")
    model = restore_generators(checkpoint, {**blueprint, "generator": {**blueprint["generator"], **cfg}})
    return model.get_inference_generators(direction, member)[0]


def _read_state_dict(path: Path) -> dict[str, Tensor] | None:
    """Return the contents of `path` if it is a file of named tensors and nothing else."""
    try:
        state = safetensors.torch.load_file(path) if path.suffix == SAFETENSORS else read_weights(path)
    except (OSError, UserError, safetensors.SafetensorError):
        return None
    return state if isinstance(state, dict) and all(isinstance(value, Tensor) for value in state.values()) else None
