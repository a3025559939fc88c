"""A loss term: one entry of `model.losses` or `model.discriminator_losses`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from i2i_zoo.errors import UserError, check_choice, check_count
from i2i_zoo.models.training_buffers import Memory
from i2i_zoo.registry import MODELS, Cfg, get_component, get_parameters

_TERM_KEYS = ("inputs", "weight", "start", "interval", "direction")
_NETWORK_PARAMETERS = ("generator", "discriminator")


class LossTerm(nn.Module):
    """A loss module with its inputs and its schedule.

    The loss class may define these attributes:

    - `default_inputs`: the tensor names to use if the config has no `inputs`.
    - `needs_double_backward`: True if the loss differentiates a gradient.
    - `term_section`: the only config key under which the loss may be listed.
    - `term_adapter`: for a loss that takes features, a module class that computes them from images. It is built with
      `loss`, the loss's config, and with any of its own parameters that the term's config has.

    Args:
        path: The term's dotted key in the config, for error messages.
        cfg: The loss's config, with any of `inputs`, `weight`, `start`, `interval` and `direction`.
        generators: The method's generators. A loss whose constructor names `generator` is built for each of them.

    Attributes:
        instances: One loss module that all generators share or, if it has trainable parameters or a `Memory`, one each.
        network_names: Those of "generator" and "discriminator" that the loss's `forward` names.
    """

    def __init__(self, path: str, cfg: Cfg, generators: Sequence[nn.Module]) -> None:
        super().__init__()
        self.path, self.inputs = path, get_term_inputs(path, cfg)
        self.start, self.interval, self.direction = cfg.get("start", 0), cfg.get("interval", 1), cfg.get("direction")
        check_count(f"{path}.start", self.start, minimum=0)
        check_count(f"{path}.interval", self.interval)
        if self.direction is not None:
            check_choice(f"{path}.direction", self.direction, ("AtoB", "BtoA"))
        self.weight = cfg.get("weight", 1.0)
        if isinstance(self.weight, bool) or not isinstance(self.weight, int | float):
            raise UserError(f"{path}.weight must be a number, not {self.weight!r}.")

        component = get_component(MODELS, cfg)
        if not path.startswith(section := getattr(component, "term_section", "")):
            raise UserError(f"{path}: {component.__name__} belongs in {section}.")
        loss_cfg = {key: value for key, value in cfg.items() if key not in _TERM_KEYS}
        if "weight" in cfg and "weight" in (get_parameters(component) or {}):
            loss_cfg["weight"], self.weight = self.weight, 1.0
        if adapter := getattr(component, "term_adapter", None):
            adapter_cfg = {key: loss_cfg.pop(key) for key in get_parameters(adapter) or {} if key in loss_cfg}
            component, loss_cfg = adapter, dict(adapter_cfg, type=adapter, loss=loss_cfg)
        first = self._build_instance(loss_cfg, generators[0])
        is_shared = "generator" not in (get_parameters(component) or {}) and not _has_state(first)
        others = [] if is_shared else [self._build_instance(loss_cfg, generator) for generator in generators[1:]]
        self.instances = nn.ModuleList([first, *others])
        self.needs_double_backward = getattr(first, "needs_double_backward", False)
        forward_parameters = get_parameters(first.forward) or {}
        self.network_names = tuple(name for name in _NETWORK_PARAMETERS if name in forward_parameters)

    def _build_instance(self, cfg: Cfg, generator: nn.Module) -> nn.Module:
        try:
            instance = MODELS.build(cfg, optional_kwargs=dict(generator=generator))
        except UserError as error:
            raise UserError(f"{self.path}: {error}") from None
        if not isinstance(instance, nn.Module):
            raise UserError(f"{self.path} must be a torch.nn.Module, but {type(instance).__name__} is not.")
        return instance

    def get_instance(self, generator_index: int) -> nn.Module:
        """Return the loss module for the generator at `generator_index`."""
        return self.instances[generator_index if len(self.instances) > 1 else 0]

    def is_due(self, iteration: int) -> bool:
        """Return whether the term applies after `iteration` steps. Each comparison is a branch of a CUDA graph."""
        has_started = self.start == 0 or iteration >= self.start
        return has_started and (self.interval == 1 or iteration % self.interval == 0)

    def forward(self, generator_index: int, inputs: Sequence[Tensor], networks: Mapping[str, nn.Module]) -> Tensor:
        """Return the weighted scalar loss of `inputs`. `networks` holds the networks in `network_names`."""
        loss = self.get_instance(generator_index)(*inputs, **networks)
        if not isinstance(loss, Tensor) or loss.ndim:
            actual = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise UserError(f"The loss must return a scalar tensor, not {actual}.")
        return loss if self.weight == 1 else self.weight * loss


def _has_state(module: nn.Module) -> bool:
    is_trainable = any(parameter.requires_grad for parameter in module.parameters())
    return is_trainable or any(isinstance(submodule, Memory) for submodule in module.modules())


def get_term_inputs(path: str, cfg: Cfg) -> tuple[str, ...]:
    """Return the tensor names of the term `cfg` at `path`: its `inputs`, or else its class's `default_inputs`."""
    component = get_component(MODELS, cfg)
    inputs = cfg.get("inputs", getattr(component, "default_inputs", None))
    names = (inputs,) if isinstance(inputs, str) else inputs
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise UserError(
            f"{path}.inputs must list the tensors to call {component.__name__} with, such as ['output', 'source'], "
            f"not {inputs!r}."
        )
    return tuple(names)


def parse_term_configs(section: str, terms: Any) -> dict[str, Cfg]:
    """Validate the value `terms` of the config key `section`, and return its entries that are not None."""
    if terms is not None and (not isinstance(terms, Mapping) or "type" in terms):
        raise UserError(f"{section} must be a dict of named terms, such as dict(name=dict(type=...)), not {terms!r}.")
    configs = {name: cfg for name, cfg in (terms or {}).items() if cfg is not None and name != "_delete_"}
    for name, cfg in configs.items():
        if not isinstance(cfg, Mapping) or "type" not in cfg:
            raise UserError(f"{section}.{name} must be dict(type=..., ...) or None, not {cfg!r}.")
        if not isinstance(name, str) or not name or "." in name or hasattr(nn.ModuleDict(), name):
            raise UserError(f"{name!r} cannot name a term in {section}: it is not a valid key of a ModuleDict.")
    return configs


def build_terms(section: str, configs: Mapping[str, Cfg], generators: Sequence[nn.Module]) -> nn.ModuleDict:
    """Return a `LossTerm` for each of `configs`, which `parse_term_configs` returned for `section`."""
    # Adding a term must not change the initial weights of the networks that are built after it.
    with torch.random.fork_rng(devices=[]):
        return nn.ModuleDict({name: LossTerm(f"{section}.{name}", cfg, generators) for name, cfg in configs.items()})
