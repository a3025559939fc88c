"""mmengine's `paramwise_cfg`: learning rates and weight decays for subsets of an optimizer's parameters.

mmengine's own constructor makes a group for every tensor, and so a fused optimizer would launch a kernel for each.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import nn

from i2i_zoo.engine.config import get_config_section
from i2i_zoo.errors import UserError, format_suggestion
from i2i_zoo.registry import Cfg

_MULTIPLIER_KEYS = "bias_lr_mult", "bias_decay_mult", "norm_decay_mult", "dwconv_decay_mult", "flat_decay_mult"
_CUSTOM_KEYS = "lr_mult", "decay_mult", "betas"


def build_param_groups(
    model: nn.Module,
    parameters: Sequence[nn.Parameter],
    role_parameters: Sequence[nn.Parameter],
    wrapper_cfg: Cfg,
    defaults: Cfg,
) -> list[dict[str, Any]]:
    """Return one optimizer group for each distinct set of overrides. Any group without overrides is first.

    Args:
        model: The method, whose state dict gives the names that `custom_keys` match.
        parameters: The parameters of `model` that the optimizer updates.
        role_parameters: Those of all optimizers of the same role. Each custom key must match one of them.
        wrapper_cfg: The section of `optim_wrapper` that has the `paramwise_cfg`.
        defaults: The optimizer's `defaults`, whose `lr` and `weight_decay` are multiplied.
    """
    cfg = get_config_section(wrapper_cfg, "paramwise_cfg", ["custom_keys", "bypass_duplicate", *_MULTIPLIER_KEYS])
    custom_cfg = cfg.get("custom_keys") or {}
    if not isinstance(custom_cfg, Mapping):
        raise UserError(f"paramwise_cfg.custom_keys takes a dict, not {custom_cfg!r}.")
    custom_keys = {key: get_config_section(custom_cfg, key, _CUSTOM_KEYS) for key in custom_cfg if key != "_delete_"}
    betas = {key: _parse_betas(key, section.pop("betas", None), defaults) for key, section in custom_keys.items()}
    for section in [{key: cfg[key] for key in _MULTIPLIER_KEYS if key in cfg}, *custom_keys.values()]:
        for key, value in section.items():
            if type(value) not in (int, float) or not value >= 0:
                raise UserError(f"paramwise_cfg's {key} must be a number of at least 0, not {value!r}.")
            if key.endswith("decay_mult") and value not in (0, 1) and not defaults.get("weight_decay"):
                raise UserError(f"paramwise_cfg's {key}={value} has no effect without the optimizer's weight_decay.")

    names = {parameter: name for name, parameter in model.named_parameters()}
    # Where a council is sharded, a key may match only the members of other ranks.
    candidates = names if getattr(model, "member_hosts", 1) > 1 else role_parameters
    _check_custom_keys(custom_keys, [names[parameter] for parameter in candidates])
    grouped: dict[tuple[tuple[float, float], tuple[float, ...]], list[nn.Parameter]] = {((1, 1), ()): []}
    for parameter in parameters:
        name = names[parameter]
        if matches := [key for key in sorted(custom_keys) if key in name]:
            key = max(matches, key=len)
            overrides = (custom_keys[key].get("lr_mult", 1), custom_keys[key].get("decay_mult", 1)), betas[key]
        else:
            overrides = _get_multipliers(model, name, cfg), ()
        grouped.setdefault(overrides, []).append(parameter)
    return [
        dict(params=members)
        | {
            key: defaults[key] * factor
            for key, factor in zip(("lr", "weight_decay"), pair, strict=True)
            if key in defaults
        }
        | (dict(betas=group_betas) if group_betas else {})
        for (pair, group_betas), members in grouped.items()
        if members
    ]


def _parse_betas(key: str, betas: Any, defaults: Cfg) -> tuple[float, ...]:
    """Return the validated `betas` of the custom key `key`, or () for None."""
    if betas is None:
        return ()
    if "betas" not in defaults:
        raise UserError(f"custom_keys.{key}.betas has no effect, because the optimizer has no betas.")
    is_pair = isinstance(betas, list | tuple) and len(betas) == 2
    if not is_pair or not all(type(beta) in (int, float) and 0 <= beta < 1 for beta in betas):
        raise UserError(f"custom_keys.{key}.betas must be two numbers of at least 0 and below 1, not {betas!r}.")
    return tuple(map(float, betas))


def _check_custom_keys(keys: Collection[str], names: Sequence[str]) -> None:
    for key in keys:
        if not any(key in name for name in names):
            suggestion = format_suggestion(
                key, {part for name in names for part in name.split(".") if not part.isdecimal()}
            )
            raise UserError(f"'{key}' in custom_keys matches no trainable parameter of its optimizer. {suggestion}")


def _get_multipliers(model: nn.Module, name: str, cfg: Cfg) -> tuple[float, float]:
    """Return the multipliers of the learning rate and the weight decay of the parameter `name`, by mmengine's rules."""
    # Spectral normalization moves a layer's `weight` to `parametrizations.weight.original`.
    module_name, _, attribute = re.sub(r"parametrizations\.(\w+)\.original$", r"\1", name).rpartition(".")
    module = model.get_submodule(module_name)
    is_norm = any("Norm" in cls.__name__ for cls in type(module).__mro__)
    is_bias = attribute == "bias"
    # In order of precedence.
    conditions = dict(
        norm_decay_mult=is_norm,
        bias_decay_mult=is_bias,
        dwconv_decay_mult=isinstance(module, nn.Conv2d) and module.groups == module.in_channels,
        flat_decay_mult=model.get_parameter(name).ndim == 1,
    )
    decay_multiplier = next((cfg[key] for key, applies in conditions.items() if applies and key in cfg), 1)
    return cfg.get("bias_lr_mult", 1) if is_bias and not is_norm else 1, decay_multiplier
