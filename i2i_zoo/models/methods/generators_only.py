"""A method's inference modules, without the networks and losses that trained them."""

from collections.abc import Sequence

from torch import Tensor, nn

from i2i_zoo.errors import UserError
from i2i_zoo.models.building import build_network
from i2i_zoo.models.methods.base import Method
from i2i_zoo.models.methods.updates import Losses, Optimizers
from i2i_zoo.registry import Cfg
from i2i_zoo.structures.domains import DEFAULT_DOMAIN_NAMES
from i2i_zoo.structures.pixels import PerDomain


class GeneratorsOnly(Method):
    """The modules that testing and translating need, built from the result of `Method.get_blueprint`.

    Args:
        generator, channels, num_members, directions, domains, is_domain_conditioned, is_inverted: As in the trained
            method.
        focused: Whether a loss on masks gave the generators their default focus head.
        method: The trained method's config, if it has inference modules besides `generators`.
        generator_indices: The indices that the generators had in that method, if an export selected some of them.
    """

    max_domain_count = None

    def __init__(
        self,
        generator: Cfg,
        channels: PerDomain,
        num_members: int,
        directions: Sequence[str],
        focused: bool,
        domains: Sequence[str] = DEFAULT_DOMAIN_NAMES,
        method: Cfg | None = None,
        generator_indices: Sequence[int] | None = None,
        is_domain_conditioned: bool = False,
        is_inverted: Sequence[bool] = (False, False),
    ) -> None:
        self.directions, self.is_domain_conditioned = tuple(directions), is_domain_conditioned
        self.is_inverted = bool(is_inverted[0]), bool(is_inverted[1])
        focus_loss = dict(type="FocusLoss") if focused else None
        super().__init__(generator, num_members, channels=channels, focus_loss=focus_loss, domains=domains)
        modules = {} if method is None else select_inference_modules(build_network(method, Method), generator_indices)
        self.method_cfg, self.inference_names = method, tuple(dict.fromkeys(["generators", *modules]))
        for name in self.inference_names[1:]:
            self.add_module(name, modules[name])

    def get_inference_modules(self) -> dict[str, nn.Module]:
        return {name: getattr(self, name) for name in self.inference_names}

    def optimized(self) -> dict[str, list[nn.Module]]:
        return {}

    def step(self, source: Tensor, target: Tensor, optimizers: Optimizers, iteration: int) -> Losses:
        raise UserError("Generators alone cannot train. Set load_from to their file in a training config.")


def select_inference_modules(model: Method, generator_indices: Sequence[int] | None) -> dict[str, nn.Module]:
    """Return the inference modules of `model`, with each per-generator list reduced to any `generator_indices`."""
    modules = dict(model.get_inference_modules())
    for name, module in modules.items():
        if generator_indices is not None and isinstance(module, nn.ModuleList) and len(module) == len(model.generators):
            modules[name] = nn.ModuleList(module[index] for index in generator_indices)
    return modules
