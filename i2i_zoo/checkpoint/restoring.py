"""Building methods, and loading a checkpoint's tensors into them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from i2i_zoo.checkpoint.format import Checkpoint
from i2i_zoo.errors import UserError
from i2i_zoo.models import Method
from i2i_zoo.models.methods.base import EMA_SUFFIX
from i2i_zoo.models.methods.generators_only import GeneratorsOnly, select_inference_modules
from i2i_zoo.registry import MODELS, Cfg, UnknownComponentError
from i2i_zoo.utils.pretrained import skip_pretrained_weights


def build_method(cfg: Cfg, skip_pretrained_download: bool = False) -> Method:
    """Return the method that `cfg` describes.

    Args:
        cfg: The config's `model`.
        skip_pretrained_download: Leave pretrained parts uninitialized, since a checkpoint is about to be loaded.
    """
    with skip_pretrained_weights(skip_pretrained_download):
        model = MODELS.build(cfg)
    if not isinstance(model, Method):
        raise UserError(f"model.type must be a method, such as CUT, but {type(model).__name__} is not.")
    modules = model.get_inference_modules()
    if "generators" not in modules or any(getattr(model, name, None) is not modules[name] for name in modules):
        raise UserError(
            f"{type(model).__name__}.get_inference_modules() must return attributes by their names, 'generators' "
            f"among them, not {list(modules)}."
        )
    if len(modules) > 1 and not isinstance(model, GeneratorsOnly):
        model.method_cfg = {key: value for key, value in cfg.items() if key not in ("losses", "discriminator_losses")}
    return model


def restore_generators(checkpoint: Checkpoint, blueprint: Cfg | None = None) -> Method:
    """Return the inference modules of `checkpoint`, averaged if possible, built from `blueprint` or from its own."""
    try:
        # Initializing the weights must not advance the caller's random number generator.
        with torch.random.fork_rng(devices=[]):
            model = build_method({**(blueprint or checkpoint["meta"]["blueprint"]), "type": GeneratorsOnly}, True)
    except UnknownComponentError as error:
        raise UserError(
            f"The checkpoint needs the component '{error.name}', which is not registered. If it is your own, import "
            "its module first: --imports MODULE on the command line, or `import MODULE` in Python."
        ) from None
    load_inference_modules(model, checkpoint)
    return model.eval()


def extract_inference_modules(
    checkpoint: Checkpoint, direction: str | None = None, member: int | None = None
) -> tuple[nn.Module, dict[str, Any]]:
    """Return a module whose `state_dict` holds what inference needs from `checkpoint`, and the blueprint for it.

    Args:
        checkpoint: Its averaged weights are used, if it has any.
        direction: Keep only this direction, which becomes "AtoB". None keeps all.
        member: Keep only this member. None keeps all.
    """
    model, blueprint = restore_generators(checkpoint), dict(checkpoint["meta"]["blueprint"])
    if model.is_domain_conditioned and direction:
        raise UserError("One generator translates into every domain, so the file keeps all. Omit --direction and --to.")
    directions = [direction] if direction else model.directions
    indices = [index for name in directions for index in model.get_generator_indices(name, member)]
    blueprint["num_members"] = len(indices) // len(directions)
    if direction:
        domains = model.get_direction_domains(direction)
        blueprint |= dict(directions=["AtoB"], channels=[domain.channels for domain in domains])
        if "is_inverted" in blueprint:
            blueprint["is_inverted"] = list(model.get_polarity(direction))
        if "domains" in blueprint:
            blueprint["domains"] = [*(domain.name for domain in domains), *blueprint["domains"][2:]]
    if "method" in blueprint:
        original_indices = blueprint.get("generator_indices", range(len(model.generators)))
        blueprint["generator_indices"] = [original_indices[index] for index in indices]
    return nn.ModuleDict(select_inference_modules(model, indices)), blueprint


def load_inference_modules(model: Method, checkpoint: Checkpoint) -> None:
    """Load each inference module of `model` from `checkpoint`, from the averaged weights if it has any."""
    suffix = get_inference_weights_prefix(checkpoint).removeprefix("generators")
    for name, module in model.get_inference_modules().items():
        load_weights(module, _select_by_prefix(checkpoint["state_dict"], f"{name}{suffix}."), f"{name}{suffix}.")


def get_inference_weights_prefix(checkpoint: Checkpoint) -> str:
    """Return "generators_ema" if `checkpoint` has averaged weights, and otherwise "generators"."""
    return "generators_ema" if _select_by_prefix(checkpoint["state_dict"], "generators_ema.") else "generators"


def load_start_weights(model: Method, state: Mapping[str, Tensor]) -> None:
    """Load `state`, which has every tensor of `model` except its moving averages, and reset those to the result."""
    average_state = {
        f"{name}{EMA_SUFFIX}.{key}": value
        for name in model.get_inference_modules()
        if getattr(model, name + EMA_SUFFIX, None) is not None
        for key, value in _select_by_prefix(state, f"{name}.").items()
    }
    load_weights(model, {**state, **average_state})


def load_weights(model: nn.Module, state: Mapping[str, Tensor], prefix: str = "") -> None:
    """Load `state` into `model`. Raises `UserError`, with `prefix` before the key, if any key or shape differs."""
    model_shapes, checkpoint_shapes = (
        {key: list(value.shape) for key, value in tensors.items()} for tensors in (model.state_dict(), state)
    )
    if keys := [key for key in model_shapes | checkpoint_shapes if model_shapes.get(key) != checkpoint_shapes.get(key)]:
        raise UserError(
            f"The checkpoint does not fit the model: {len(keys)} tensors differ. The first, {prefix}{keys[0]}, is "
            f"{checkpoint_shapes.get(keys[0], 'absent')} in the checkpoint and "
            f"{model_shapes.get(keys[0], 'absent')} in the model."
        )
    model.load_state_dict(state)


def _select_by_prefix(state: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}
