"""The config key `freeze`, which keeps selected parameters and running statistics constant."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import nn

from i2i_zoo.engine.tensor_patterns import format_tensor_names, select_tensor_names
from i2i_zoo.errors import UserError


def freeze_tensors(model: nn.Module, patterns: str | Sequence[str], log_fn: Callable[[str], None]) -> set[nn.Parameter]:
    """Stop training from changing the tensors of `model` that match `patterns`, as for `select_tensor_names`.

    A matching parameter gets no gradient. The module that owns a matching buffer, such as a batch norm, stays in
    evaluation mode. `log_fn` receives a summary.

    Returns:
        The parameters that were trainable and are now frozen.
    """
    state = model.state_dict(keep_vars=True)
    names = select_tensor_names("freeze", patterns, state)
    parameters = {tensor for name in names if isinstance(tensor := state[name], nn.Parameter) and tensor.requires_grad}
    for parameter in parameters:
        parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError(f"freeze={patterns!r} leaves no parameter to train.")
    for name in names:
        if not isinstance(state[name], nn.Parameter):
            module = model.get_submodule(name.rpartition(".")[0])
            # On the instance, because the engine and any hook may call `model.train()` at any time.
            module.train = partial(_set_mode_of_children, module)  # type: ignore[method-assign]
            module.training = False
    log_fn(f"Frozen: {format_tensor_names(names, state)}.")
    return parameters


def _set_mode_of_children(module: nn.Module, mode: bool = True) -> nn.Module:
    type(module).train(module, mode)
    module.training = False
    return module
