"""Config values that depend on the device or on the image size."""

from collections.abc import Mapping
from typing import Any

from mmengine.config import Config

from i2i_zoo.errors import UserError, check_choice
from i2i_zoo.structures.sizes import check_size, get_sides

BY_DEVICE, BY_IMAGE_SIZE = "_by_device_", "_by_image_size_"
_DEFAULT_KEY = "default"
_DEVICE_KEYS = "cpu", "cuda", "mps", _DEFAULT_KEY


def resolve_selectors(cfg: Config, device_type: str | None = None) -> None:
    """Replace each selector in `cfg` by its value for `device_type` and for the config's `image_size`.

    Args:
        cfg: The config, which is modified in place.
        device_type: "cpu", "cuda" or "mps". None is that of the default device.
    """
    short_side = None
    if "image_size" in cfg:
        cfg.image_size = _resolve_node(cfg.image_size, "image_size", device_type, None)
        check_size("image_size", cfg.image_size)
        short_side = min(get_sides(cfg.image_size))
    for key in list(cfg):
        cfg[key] = _resolve_node(cfg[key], key, device_type, short_side)


def _resolve_node(node: Any, path: str, device_type: str | None, short_side: int | None) -> Any:
    if type(node) in (list, tuple):
        return type(node)(_resolve_node(item, f"{path}.{i}", device_type, short_side) for i, item in enumerate(node))
    if not isinstance(node, Mapping):
        return node
    if (selector := next((key for key in (BY_DEVICE, BY_IMAGE_SIZE) if key in node), None)) is None:
        return {key: _resolve_node(value, f"{path}.{key}", device_type, short_side) for key, value in node.items()}
    cases, label = node[selector], f"{path}.{selector}"
    if len(node) > 1:
        raise UserError(f"{path} is selected by {selector}, so it takes no other key. Replace the whole value.")
    if not isinstance(cases, Mapping) or _DEFAULT_KEY not in cases:
        raise UserError(f"{label} must be a dict with the key '{_DEFAULT_KEY}', not {cases!r}.")
    key = _select_device(cases, label, device_type) if selector == BY_DEVICE else _select_size(cases, label, short_side)
    return _resolve_node(cases[key], path, device_type, short_side)


def _select_device(cases: Mapping[Any, Any], label: str, device_type: str | None) -> str:
    for key in cases:
        check_choice(f"key of {label}", key, _DEVICE_KEYS)
    if device_type is None:
        from i2i_zoo.utils.devices import get_default_device_type  # Other configs load without torch.

        device_type = get_default_device_type()
    return device_type if device_type in cases else _DEFAULT_KEY


def _select_size(cases: Mapping[Any, Any], label: str, short_side: int | None) -> Any:
    """Return the largest key of `cases` that `short_side` reaches. JSON's keys are strings."""
    sizes = [key for key in cases if key != _DEFAULT_KEY]
    if invalid_keys := [key for key in sizes if not str(key).isdecimal()]:
        raise UserError(f"The keys of {label} are minimum image sizes and '{_DEFAULT_KEY}', not {invalid_keys[0]!r}.")
    if short_side is None:
        raise UserError(f"{label} requires an image_size that does not itself depend on {BY_IMAGE_SIZE}.")
    return max((key for key in sizes if int(key) <= short_side), key=int, default=_DEFAULT_KEY)
