"""mmengine's `init_cfg`, for components whose constructors do not take it."""

from collections.abc import Iterator, Mapping
from typing import Any

from mmengine.model import weight_init
from torch import Tensor, nn
from torch.nn.utils import parametrize

from i2i_zoo.errors import UserError, format_suggestion
from i2i_zoo.utils.equivalents import LOADING_ADVICE

# PretrainedInit is excluded: a checkpoint stores `init_cfg`, and opening one must not unpickle a file that it names.
_INITIALIZERS = {
    name: getattr(weight_init, f"{name}Init")
    for name in ("Constant", "Xavier", "Normal", "TruncNormal", "Uniform", "Kaiming", "Caffe2Xavier")
}
_NETWORK_LIBRARIES = ("timm.models.", "torchvision.models.")


def is_initialized(module: nn.Module) -> bool:
    """Return whether `module` must keep its weights: it has mmengine's flag `is_init`, or may be pretrained."""
    return getattr(module, "is_init", False) or type(module).__module__.startswith(_NETWORK_LIBRARIES)


def apply_init_cfg(module: Any, init_cfg: Any) -> None:
    """Initialize the layers of `module` that `init_cfg` selects, except those of initialized submodules.

    Args:
        module: A newly built component. It gets the flag `is_init`, so that the enclosing network keeps its weights.
        init_cfg: The config of one of mmengine's initializers, or a list of them to apply in order.
    """
    label = f"{type(module).__name__}'s init_cfg"
    if not isinstance(module, nn.Module):
        raise UserError(f"{label} has no effect, because the component has no weights.")
    for cfg in init_cfg if isinstance(init_cfg, list | tuple) else [init_cfg]:
        initializer = _build_initializer(cfg, label)
        layers = [
            layer
            for layer in _iterate_layers(module)
            if {cls.__name__ for cls in type(layer).__mro__} & {*initializer.layer}
        ]
        if not layers:
            raise UserError(
                f"{label} selects no layer with layer={cfg.get('layer')!r}. Name a class, such as 'Conv2d'."
            )
        # `layers` is already selected, by all base classes. mmengine would consider only the direct ones.
        initializer.wholemodule = True
        for layer in layers:
            try:
                _initialize_layer(layer, initializer)
            except ValueError as error:
                raise UserError(f"{label}: {error}") from None
    module.is_init = True  # type: ignore[assignment]


def _initialize_layer(layer: Any, initializer: Any) -> None:
    # The initializer would also visit the children of `layer`, so it gets a childless module with the same tensors.
    proxy: Any = nn.Module()
    proxy.weight, proxy.bias = layer.weight.detach(), getattr(layer, "bias", None)
    initializer(proxy)
    if parametrize.is_parametrized(layer, "weight"):
        # Under spectral normalization `weight` is computed, and only an assignment reaches the stored tensor.
        layer.weight = proxy.weight


def _build_initializer(cfg: Any, label: str) -> Any:
    if not isinstance(cfg, Mapping) or not isinstance(name := cfg.get("type"), str):
        raise UserError(f"{label} must be dict(type=..., layer=...) or a list of those, not {cfg!r}.")
    if name not in _INITIALIZERS:
        advice = LOADING_ADVICE if name == "Pretrained" else format_suggestion(name, _INITIALIZERS)
        if name in ("normal", "xavier", "kaiming"):
            advice = f"Use the parameters init='{name}' and init_gain."
        raise UserError(f"{label} cannot have type='{name}'. {advice}")
    if "override" in cfg:
        raise UserError(f"{label} cannot have override. Give the inner component its own init_cfg.")
    try:
        return _INITIALIZERS[name](**{key: value for key, value in cfg.items() if key not in ("type", "_delete_")})
    except TypeError as error:
        raise UserError(f"{label}: {error}") from None


def _iterate_layers(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the modules that have a `weight`, outside initialized submodules."""
    if isinstance(getattr(module, "weight", None), Tensor):
        yield module
    for child in module.children():
        if not is_initialized(child):
            yield from _iterate_layers(child)
