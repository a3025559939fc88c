"""Starting a new run from the weights of `load_from`, or from those of them that fit the model."""

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from i2i_zoo.checkpoint.format import Checkpoint
from i2i_zoo.checkpoint.restoring import load_start_weights
from i2i_zoo.engine.tensor_patterns import format_tensor_names, select_tensor_names
from i2i_zoo.errors import UserError
from i2i_zoo.models import Method
from i2i_zoo.models.methods.base import EMA_SUFFIX

Patterns = str | Sequence[str] | None


def load_initial_weights(
    model: Method, checkpoint: Checkpoint, load_only: Patterns, log_fn: Callable[[str], None]
) -> None:
    """Load each tensor of `checkpoint` that has the name and the shape of one in `model`, and log what was loaded.

    Args:
        model: Its other tensors keep their values, and its moving averages restart from the result.
        checkpoint: Its own moving averages are ignored.
        load_only: Patterns, as for `select_tensor_names`, that restrict the loading. None allows every tensor.
        log_fn: Receives the summary.

    Raises:
        UserError: If no weight is loaded for one of `load_only` or, without `load_only`, for the generators.
    """
    state, saved = _remove_averages(model.state_dict()), _rename_generators(model, checkpoint)
    requested = list(state) if load_only is None else select_tensor_names("load_only", load_only, state)
    loaded = {name: saved[name] for name in requested if _fits(name, saved, state)}
    if load_only is None:
        # Biases and constant buffers have the same shapes in many unrelated networks.
        weight_names = [name for name, value in model.named_parameters() if name in state and value.ndim > 1]
        required = dict(generators=[name for name in weight_names if name.startswith("generators.")])
    else:
        patterns = [load_only] if isinstance(load_only, str) else load_only
        required = {pattern: select_tensor_names("load_only", pattern, state) for pattern in patterns}
    if not required:
        raise UserError("load_only is empty, so load_from would load nothing. Set one of them to None.")
    for pattern, names in required.items():
        if names and not loaded.keys() & names:
            raise UserError(
                f"The checkpoint does not fit the model: load_from has no weights for '{pattern}'. "
                f"{_describe_mismatch(names[0], saved, state)} Its generators are {checkpoint['meta']['blueprint']}. "
                "load_only selects other modules to load."
            )
    load_start_weights(model, state | loaded)

    log_fn(f"load_from supplies {format_tensor_names(loaded, state)}.")
    if skipped := [name for name in requested if name not in loaded]:
        example = next((name for name in skipped if name in saved), skipped[0])
        log_fn(
            f"Warning: load_from lacks {format_tensor_names(skipped, state)}, which keep their initial values. "
            + _describe_mismatch(example, saved, state)
        )
    if load_only is None and (unused := [name for name in saved if name not in state]):
        log_fn(f"The model does not use load_from's {format_tensor_names(unused, saved)}.")


def is_fully_covered(model: Method, checkpoint: Checkpoint) -> bool:
    """Return whether `checkpoint` has every tensor of `model`, other than its moving averages, in the same shape."""
    state, saved = _remove_averages(model.state_dict()), _rename_generators(model, checkpoint)
    return all(_fits(name, saved, state) for name in state)


def _fits(name: str, saved: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> bool:
    return name in saved and saved[name].shape == state[name].shape


def _describe_mismatch(name: str, saved: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> str:
    saved_shape = list(saved[name].shape) if name in saved else "absent"
    return f"{name} is {saved_shape} in the checkpoint and {list(state[name].shape)} in the model."


def _remove_averages(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: value for name, value in state.items() if not name.partition(".")[0].endswith(EMA_SUFFIX)}


def _rename_generators(model: Method, checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Return the checkpoint's tensors, with each generator at the index of its direction and member in `model`.

    A generator that `model` lacks is named by its direction and member instead, as in `generators.BtoA-0`.
    """
    blueprint, renamed = checkpoint["meta"]["blueprint"], {}
    for name, value in _remove_averages(checkpoint["state_dict"]).items():
        if name.startswith("generators."):
            _, index, suffix = name.split(".", 2)
            direction_index, member = divmod(int(index), blueprint["num_members"])
            direction = blueprint["directions"][direction_index]
            if direction in model.directions and member < model.num_members:
                index = str(model.directions.index(direction) * model.num_members + member)
            else:
                index = f"{direction}-{member}"
            renamed[f"generators.{index}.{suffix}"] = value
        else:
            renamed[name] = value
    return renamed
