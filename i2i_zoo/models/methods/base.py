"""The base class of every training method."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from mmengine.model import BaseModel
from torch import Tensor, nn

from i2i_zoo.errors import UserError, check_choice, check_count
from i2i_zoo.models.blocks.norm import has_batch_statistics
from i2i_zoo.models.building import build_network
from i2i_zoo.models.discriminators.base import Discriminator
from i2i_zoo.models.generators.base import Generator
from i2i_zoo.models.heads.focus import FOCUS_HEAD
from i2i_zoo.models.losses.term import build_terms, get_term_inputs, parse_term_configs
from i2i_zoo.models.methods.batch import Batch, convert_batch, convert_entry, select_step_arguments
from i2i_zoo.models.methods.term_step import TermBinding, TermStep, find_optimizer_key
from i2i_zoo.models.methods.updates import Losses, Optimizers
from i2i_zoo.registry import MODELS, Cfg
from i2i_zoo.structures.domains import DEFAULT_DOMAIN_NAMES, DomainSpec
from i2i_zoo.structures.pixels import PerDomain, parse_channel_pair

EMA_SUFFIX = "_ema"
_MIN_PIXELS_TO_SPLIT_BACKWARD = 2**15


class Method(BaseModel):
    """Owns the networks, and defines how one step trains them.

    The engine handles precision, compilation, seeding, weight averaging and distribution.

    Args:
        channels: The channel count of both domains, or a pair. The networks and the data sets follow it.
        domains: The names of the domains. "AtoB" translates the first into the second.
        losses: Loss terms for every generator, by the name under which each is logged.
        discriminator_losses: Loss terms for every generator's discriminator, likewise.
        focus_loss: A loss on the generator's masks. A generator whose config has no `focus` then gets FocusHead.
        focus_start: The step from which `focus_loss` applies.

    Attributes:
        directions: The directions that the method trains.
        tensor_names: The names that `step` passes to `record_tensors`, besides those that every method has.
        is_domain_conditioned: Whether one generator translates into every domain. It is built with `num_domains`.
        max_domain_count: The maximum length of `domains`, or None for no limit.
        domains: A `DomainSpec` for each domain. Its value range is that of the batch, not of the files.
        is_inverted: For the first two domains, whether the networks see their negatives. `step` receives those, and
            `get_inference_generators` hides them.
        generators: `num_members` generators for each of `directions`, ordered by direction.
        generators_ema: Their exponential moving averages, or None if the run keeps none.
        member_hosts, host_rank: The number of ranks that the members are sharded across, and this process's rank.
        method_cfg: The method's own config, which `build_method` stores if `get_blueprint` needs it.
    """

    directions: tuple[str, ...] = ("AtoB",)
    tensor_names: tuple[str, ...] = ()
    is_domain_conditioned = False
    max_domain_count: int | None = 2
    member_hosts, host_rank = 1, 0
    is_inverted: tuple[bool, bool] = (False, False)
    method_cfg: Cfg | None = None
    generators: Any
    generators_ema: Any
    generator_terms: Any
    discriminator_terms: Any

    def __init__(
        self,
        generator: Cfg,
        num_members: int = 1,
        /,
        channels: PerDomain = 3,
        focus_loss: Cfg | None = None,
        focus_start: int = 0,
        domains: Sequence[str] = DEFAULT_DOMAIN_NAMES,
        losses: Cfg | None = None,
        discriminator_losses: Cfg | None = None,
    ) -> None:
        super().__init__(data_preprocessor=nn.Identity())
        self.source_channels, self.target_channels = parse_channel_pair(channels)
        self.domains = self._create_domains(domains)
        check_count("model.num_members", num_members)
        check_count("model.focus_start", focus_start, minimum=0)
        self.channels, self.num_members, self.focus_start = channels, num_members, focus_start
        if self.is_domain_conditioned:
            if self.source_channels != self.target_channels:
                raise UserError(f"{type(self).__name__} has one generator, so model.channels cannot be {channels}.")
            if generator.get("num_domains", len(domains)) != len(domains):
                raise UserError(f"model.generator.num_domains must be unset, or {len(domains)} as in model.domains.")
            generator = {**generator, "num_domains": len(domains)}
        self.generator_cfg = generator

        sections = {"model.losses": losses, "model.discriminator_losses": discriminator_losses}
        term_configs = {section: parse_term_configs(section, terms) for section, terms in sections.items()}
        if repeated := set.intersection(*map(set, term_configs.values())):
            raise UserError(f"model.losses and model.discriminator_losses both have the key '{min(repeated)}'.")
        mask_users = ["model.focus_loss"] * (focus_loss is not None) + [
            f"{section}.{name}"
            for section, configs in term_configs.items()
            for name, cfg in configs.items()
            if "focus_mask" in get_term_inputs(f"{section}.{name}", cfg)
        ]
        self.requires_masks = bool(mask_users)
        optional_kwargs = dict(focus=FOCUS_HEAD) if mask_users else {}
        self.generators = nn.ModuleList(
            build_network(
                generator, Generator, optional_kwargs, in_channels=source.channels, out_channels=target.channels
            )
            for source, target in map(self.get_direction_domains, self.directions)
            for _ in range(num_members)
        )
        for network in self.generators if self.is_domain_conditioned else ():
            network.default_domain = 1
        self.generators_ema = None
        self.focus_loss = None if focus_loss is None else MODELS.build(focus_loss)
        if mask_users and self.generator.focus is None:
            raise UserError(
                f"{mask_users[0]} requires masks, but {type(self.generator).__name__} has focus=None. "
                f'Set model.generator.focus=dict(type="FocusHead") or {mask_users[0]}=None.'
            )
        self.generator_terms, self.discriminator_terms = (
            build_terms(section, configs, self.generators) for section, configs in term_configs.items()
        )
        self._term_step: TermStep | None = None

    def _create_domains(self, names: Sequence[str]) -> tuple[DomainSpec, ...]:
        is_list_of_names = isinstance(names, list | tuple) and all(isinstance(name, str) and name for name in names)
        if not is_list_of_names or not 2 <= len(set(names)) == len(names):
            raise UserError(f"model.domains must be a list of at least two distinct names, not {names!r}.")
        if len(names) > (self.max_domain_count or len(names)):
            raise UserError(
                f"{type(self).__name__} takes {self.max_domain_count} model.domains, not {len(names)}. "
                "StarGAN and FixedPointGAN take any number."
            )
        return (DomainSpec(names[0], self.source_channels), *(DomainSpec(n, self.target_channels) for n in names[1:]))

    @property
    def generator(self) -> Generator:
        """The first generator. All others are built from the same config."""
        return self.generators[0]

    @property
    def domain_names(self) -> tuple[str, ...]:
        """The name of each domain, in the order of their indices."""
        return tuple(domain.name for domain in self.domains)

    def resolve_direction(self, direction: str | None = None, to: str | None = None) -> str:
        """Return "BtoA" if `direction` is that or the target domain `to` is the first one, and otherwise "AtoB"."""
        check_choice("direction", direction or "AtoB", ("AtoB", "BtoA"))
        if to is None:
            return direction or "AtoB"
        check_choice("domain", to, self.domain_names)
        if direction == "BtoA" and to != self.domain_names[0]:
            raise UserError(f"The direction BtoA translates into '{self.domain_names[0]}', not '{to}'. Give only one.")
        return "BtoA" if to == self.domain_names[0] else "AtoB"

    def get_direction_domains(self, direction: str) -> tuple[DomainSpec, DomainSpec]:
        """Return the source and the target domain of `direction`, "AtoB" or "BtoA"."""
        check_choice("direction", direction, ("AtoB", "BtoA"))
        first, second = self.domains[:2]
        return (first, second) if direction == "AtoB" else (second, first)

    def get_polarity(self, direction: str) -> tuple[bool, bool]:
        """Return `is_inverted` for the source and the target of `direction`."""
        return self.is_inverted if direction == "AtoB" else self.is_inverted[::-1]

    def get_inference_modules(self) -> dict[str, nn.Module]:
        """Return every module that inference needs, by attribute name. An override keeps `generators`.

        The engine averages, restores, exports and compiles these. A ModuleList as long as `generators` is taken to
        hold one module for each generator.
        """
        return dict(generators=self.generators)

    def get_inference_module(self, name: str) -> Any:
        """Return the moving average of the inference module `name` if the run keeps one, and otherwise the module."""
        average = getattr(self, name + EMA_SUFFIX, None)
        return getattr(self, name) if average is None else average

    def get_generator_indices(self, direction: str = "AtoB", member: int | None = None) -> list[int]:
        """Return the indices in `generators` of all members for `direction`, or only of `member`."""
        check_choice("direction", direction, ("AtoB", "BtoA"))
        direction = "AtoB" if self.is_domain_conditioned else direction
        if direction not in self.directions:
            raise UserError(f"This model was trained in one direction, so it cannot translate {direction}.")
        if member is not None and member not in range(self.num_members):
            valid_members = ", ".join(map(str, range(self.num_members)))
            hint = " For the reverse direction, use --direction BtoA." * (len(self.directions) > 1)
            raise UserError(f"This model has no member {member}, only {valid_members}.{hint}")
        offset = self.directions.index(direction) * self.num_members
        return [offset + index for index in range(self.num_members) if member in (None, index)]

    def get_inference_generators(
        self, direction: str = "AtoB", member: int | None = None, to: str | None = None
    ) -> list[Generator]:
        """Return the generators, averaged if possible, for `direction` or for the target domain named `to`.

        They are all members, or only `member`. Calling one without a `Condition` translates into that domain.
        """
        direction, generators = self.resolve_direction(direction, to), self.get_inference_module("generators")
        polarity = self.get_polarity(direction)
        members = [
            generators[index].bind_polarity(*polarity) for index in self.get_generator_indices(direction, member)
        ]
        domain_index = self.domain_names.index(to or self.get_direction_domains(direction)[1].name)
        return [each.bind_domain(domain_index) for each in members] if self.is_domain_conditioned else members

    def get_blueprint(self) -> dict[str, Any]:
        """Return the arguments of `GeneratorsOnly`, which builds the inference modules. Checkpoints store them."""
        blueprint = dict(
            generator=self.generator_cfg,
            channels=[self.source_channels, self.target_channels],
            num_members=self.num_members,
            directions=list(self.directions),
            focused=self.requires_masks,
        )
        if self.domain_names != DEFAULT_DOMAIN_NAMES:
            blueprint["domains"] = list(self.domain_names)
        if any(self.is_inverted):
            blueprint["is_inverted"] = list(self.is_inverted)
        if self.is_domain_conditioned:
            blueprint["is_domain_conditioned"] = True
        return blueprint if self.method_cfg is None else blueprint | dict(method=self.method_cfg)

    @abstractmethod
    def optimized(self) -> dict[str, list[nn.Module]]:
        """Return the networks that each optimizer updates, by its key. `generator.2` is configured as `generator`."""

    def get_optimizer_groups(self) -> dict[str, list[nn.Module]]:
        """Return `optimized`, with each loss term's modules added to the optimizer that applies the term."""
        groups = {key: list(modules) for key, modules in self.optimized().items()}
        for binding in self._term_bindings:
            instance = binding.term.get_instance(binding.generator_index)
            is_trainable = any(parameter.requires_grad for parameter in instance.parameters())
            if is_trainable and instance not in groups[binding.optimizer_key]:
                groups[binding.optimizer_key].append(instance)
        return groups

    @abstractmethod
    def step(self, source: Tensor, target: Tensor, optimizers: Optimizers, iteration: int) -> Losses:
        """Train on one batch. An override receives any other batch entry, such as `truth`, by naming it after these.

        Args:
            source, target: Images of each domain, (N, C, H, W) in [-1, 1].
            optimizers: The optimizers, by the keys of `optimized`.
            iteration: The number of earlier steps.

        Returns:
            The scalar losses to log, by name.
        """

    def train_step(self, data: Any, optim_wrapper: Any, iteration: int = 0) -> Losses:
        """Call `run_step` on `data`, a batch from the data loader. Returns the losses detached."""
        losses = self.run_step(self._convert_batch(data), optim_wrapper, iteration)
        return {name: loss.detach() for name, loss in losses.items()}

    def run_step(self, batch: Batch, optimizers: Optimizers, iteration: int) -> Losses:
        """Call `step` on the converted entries `batch`, with the loss terms applied. Returns all losses to log."""
        source, target, arguments = batch["source"], batch["target"], select_step_arguments(type(self).step, batch)
        if not self._term_bindings:
            return self.step(source, target, optimizers, iteration, **arguments)
        self._term_step = term_step = TermStep(self._term_bindings, batch, self.tensor_names)
        try:
            with term_step.add_terms(optimizers, iteration) as proxies:
                return term_step.merge_logs(self.step(source, target, proxies, iteration, **arguments))
        finally:
            self._term_step = None

    def check_batch(self, data: Batch) -> None:
        """Raise `UserError` if `step` or a loss term cannot take `data`, a batch from the data loader."""
        batch = self._convert_batch(data)
        select_step_arguments(type(self).step, batch)
        if self.is_domain_conditioned and len(self.domains) > 2 and not {"source_domain", "target_domain"} <= {*data}:
            raise UserError(
                f"With {len(self.domains)} model.domains, the items of train_dataloader.dataset need the entries "
                "source_domain and target_domain. Use --domains, or the data set MultiDomainImages."
            )
        if not self._term_bindings:
            return
        modes = {module: module.training for module in self.modules()}
        # Evaluation mode leaves batch statistics and spectral norm vectors unchanged.
        self.eval()
        try:
            with torch.random.fork_rng(devices=[]):
                TermStep(self._term_bindings, batch, self.tensor_names).check_terms()
        finally:
            for module, is_training in modes.items():
                module.training = is_training

    def normalize_batch(self, pixels: Tensor) -> Tensor:
        """Return uint8 or uint16 `pixels` (N, C, H, W) in [-1, 1], with the model's device and dtype."""
        return convert_entry("source", pixels, next(self.parameters()))

    def _convert_batch(self, data: Batch) -> dict[str, Any]:
        return convert_batch(data, next(self.parameters()), self.is_inverted)

    @property
    def is_recording(self) -> bool:
        """Whether the current step has loss terms, so that `record_tensors` has an effect."""
        return self._term_step is not None

    def record_tensors(self, generator_index: int = 0, /, **tensors: Tensor | None) -> None:
        """Make `tensors` of the current step available, by name, to the terms of the generator `generator_index`."""
        if self._term_step is not None and generator_index in self._term_step.tensors:
            self._term_step.tensors[generator_index].record_tensors(**tensors)

    def get_discriminators(self, generator_index: int) -> list[nn.Module]:
        """Return the discriminators that score the generator `generator_index`, for `discriminator_losses`.

        The default is all those in `optimized` if there is one generator, and otherwise the one at the same index.
        """
        networks = dict.fromkeys(network for modules in self.optimized().values() for network in modules)
        discriminators = list(_find_discriminators(networks))
        if len(self.generators) == 1:
            return discriminators
        return discriminators[generator_index : generator_index + 1] * (len(discriminators) == len(self.generators))

    @cached_property
    def _term_bindings(self) -> tuple[TermBinding, ...]:
        """Computed on first use, when a subclass has built its networks and the members are sharded."""
        bindings: list[TermBinding] = []
        for role, terms in (("generator", self.generator_terms), ("discriminator", self.discriminator_terms)):
            for name, term in terms.items():
                if term.direction not in (None, *self.directions):
                    raise UserError(f"{term.path}.direction is {term.direction}, which this method does not train.")
                for index in range(len(self.generators)):
                    bindings += self._bind_term(name, term, role, index)
        return tuple(bindings)

    def _bind_term(self, name: str, term: Any, role: str, index: int) -> Iterator[TermBinding]:
        direction, generator = self.directions[index // self.num_members], self.generators[index]
        if term.direction not in (None, direction) or not self.is_local_member(index % self.num_members):
            return
        uses_discriminator = role == "discriminator" or "discriminator" in term.network_names
        discriminators: list[Any] = self.get_discriminators(index) if uses_discriminator else [None]
        if not discriminators:
            raise UserError(
                f"{term.path} requires a discriminator, but {type(self).__name__}.get_discriminators({index}) has none."
            )
        for discriminator in discriminators:
            key = find_optimizer_key(self.optimized(), generator if role == "generator" else discriminator, term)
            yield TermBinding(name, term, role, key, direction, index, generator, discriminator)

    def shard_members(self, rank: int, world_size: int) -> None:
        """Shard the members, so that member i trains on rank `i % world_size`. A method that can overrides this."""
        raise UserError(f"spread_members is for a council, which {type(self).__name__} is not.")

    def is_local_member(self, member: int) -> bool:
        """Return whether this process trains `member`."""
        return member % self.member_hosts == self.host_rank

    def get_member_modules(self, member: int) -> list[nn.Module]:
        """Return the modules of `member`: its entry in each of the method's ModuleLists, and its loss terms."""
        modules = [child[member] for child in self.children() if isinstance(child, nn.ModuleList) and child]
        return modules + [term.instances[member] for term in self._list_terms() if len(term.instances) > 1]

    def _list_terms(self) -> list[Any]:
        return [*self.generator_terms.values(), *self.discriminator_terms.values()]

    def get_loss_start_iterations(self) -> dict[str, int]:
        """Return the step from which each loss with a start applies, by its dotted key under `model`."""
        starts = {f"{term.path.removeprefix('model.')}.start": term.start for term in self._list_terms()}
        return starts if self.focus_loss is None else dict(focus_start=self.focus_start) | starts

    def compute_focus_loss(self, masks: Tensor | None, iteration: int, image_count: int | None = None) -> Losses:
        """Return `focus_loss` of the first `image_count` of `masks` (N, M, H, W) as "focus", if it applies."""
        if self.focus_loss is None or masks is None or iteration < self.focus_start:
            return {}
        return dict(focus=self.focus_loss(masks[:image_count]))

    def should_split_backward(self, batch: Tensor) -> bool:
        """Return whether to backpropagate each part of a loss on `batch` (N, C, H, W) before computing the next.

        For large batches on a CPU, that lowers the peak memory and improves cache locality.
        """
        is_large = batch.is_cpu and batch[:, 0].numel() >= _MIN_PIXELS_TO_SPLIT_BACKWARD
        return is_large and not has_batch_statistics(self.generator)

    def check_identity_loss(self, identity_loss: Cfg | None) -> None:
        """Raise `UserError` if `identity_loss` is set although the two domains differ in their channels."""
        if identity_loss is not None and self.source_channels != self.target_channels:
            raise UserError("The identity loss needs domains with the same channels. Set model.identity_loss=None.")

    def check_size(self, height: int, width: int) -> None:
        """Raise `UserError` if any network cannot train on images of `height` and `width`."""
        self.generator.check_size(height, width)
        for network in self.modules():
            if min(height, width) < (min_size := getattr(network, "min_size", 1)):
                raise UserError(f"{type(network).__name__} needs sides of at least {min_size}, not {width}x{height}.")

    def forward(self, image: Tensor, noise: Tensor | None = None) -> Tensor:
        """Translate `image` (N, C, H, W) in [-1, 1], of any size, with the first member and `noise` (N, noise_dim)."""
        return self.get_inference_generators()[0].translate(image, noise).image


def _find_discriminators(modules: Iterable[nn.Module]) -> Iterator[nn.Module]:
    """Yield the outermost discriminators in `modules`."""
    for module in modules:
        yield from [module] if isinstance(module, Discriminator) else _find_discriminators(module.children())
