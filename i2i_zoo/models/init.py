"""Weight initialization."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.utils import parametrize

from i2i_zoo.errors import check_choice
from i2i_zoo.utils.init_cfg import is_initialized

_SCHEMES: dict[str, Callable[[Tensor, float], Tensor]] = {
    "xavier": lambda weight, gain: nn.init.xavier_normal_(weight, gain),
    "normal": lambda weight, gain: nn.init.normal_(weight, std=gain),
    "kaiming": lambda weight, gain: nn.init.kaiming_normal_(weight),
}


@contextmanager
def mark_loaded_modules() -> Iterator[None]:
    """Set mmengine's flag `is_init` on each submodule that is built and given a state dict inside this context."""

    def mark_module(module: Any, incompatible_keys: Any) -> None:
        module.is_init = True

    with ExitStack() as handles:

        def watch_submodule(parent: nn.Module, name: str, submodule: nn.Module | None) -> None:
            if submodule is not None:
                handles.enter_context(submodule.register_load_state_dict_post_hook(mark_module))

        handles.enter_context(register_module_module_registration_hook(watch_submodule))
        yield


def initialize_weights(network: nn.Module, scheme: str | None, gain: float) -> None:
    """Reinitialize the weight of every convolution and linear layer below `network`, and zero their biases.

    A pretrained submodule keeps its weights. Any other submodule with an `init_weights` method, as in mmengine, is
    initialized by that method.

    Args:
        network: The module whose descendants are initialized in place.
        scheme: "xavier", "normal", "kaiming", or None to keep each layer's own initialization.
        gain: The gain of "xavier", or the standard deviation of "normal".
    """
    if scheme is not None:
        check_choice("init", scheme, _SCHEMES)
    for layer in network.children():
        if is_initialized(layer):
            continue
        if callable(init_weights := getattr(layer, "init_weights", None)):
            init_weights()
            continue
        if scheme is not None and isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
            weight = _SCHEMES[scheme](layer.weight, gain)
            if parametrize.is_parametrized(layer, "weight"):
                # `layer.weight` is then a computed tensor, and only an assignment reaches the stored one.
                layer.weight = weight.detach()  # type: ignore[assignment]
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
        initialize_weights(layer, scheme, gain)


def remove_conv_biases(*modules: nn.Module) -> None:
    """Remove the bias of every convolution in `modules`, in place."""
    for layer in nn.ModuleList(modules).modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            layer.bias = None
