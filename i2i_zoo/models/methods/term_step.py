"""Adding the configured loss terms to the updates of any method's step.

A step does not evaluate the terms itself. It receives proxies of its optimizers, which add the terms to each loss.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from i2i_zoo.errors import UserError, format_suggestion, get_first_line, is_out_of_memory
from i2i_zoo.models.discriminators.conditioned import SourceConditionedDiscriminator
from i2i_zoo.models.generators.base import Generator
from i2i_zoo.models.losses.term import LossTerm
from i2i_zoo.models.methods.batch import Batch, reverse_batch
from i2i_zoo.models.methods.named_tensors import COMPUTED_NAMES, NamedTensors
from i2i_zoo.models.methods.updates import Losses, Optimizers, frozen
from i2i_zoo.ops.dispatch import use_double_backward
from i2i_zoo.structures.batch import LABELS_SUFFIX, MASK_SUFFIX
from i2i_zoo.structures.pairs import select_pair_entries

_MASK_ADVICE = {
    f"{role}{suffix}": f"Set train_dataloader.dataset.{role}_mask to a directory of masks."
    for role in ("source", "target")
    for suffix in (MASK_SUFFIX, LABELS_SUFFIX)
}


class TermBinding(NamedTuple):
    """One application of a term: to one generator, or to one of its discriminators.

    Attributes:
        name: The term's key in the config.
        role: "generator" or "discriminator", the network that the term trains.
        optimizer_key: The key in `Method.optimized` of that network's optimizer.
    """

    name: str
    term: LossTerm
    role: str
    optimizer_key: str
    direction: str
    generator_index: int
    generator: Generator
    discriminator: nn.Module | None


class TermStep:
    """The state of the loss terms during one step.

    Args:
        bindings: Every application of every term.
        batch: The converted batch entries.
        declared_names: The method's `tensor_names`.

    Attributes:
        bindings: Those whose direction has all their inputs.
        tensors: The named tensors, by generator index.
        pair_tensors: Likewise for the terms on `truth`, if only some source images have one. Their `source` is the
            batch's `paired_source`, which the step does not see.
    """

    def __init__(self, bindings: Sequence[TermBinding], batch: Batch, declared_names: Sequence[str]) -> None:
        batches = dict(AtoB=batch, BtoA=reverse_batch(batch))
        names = {direction: {*COMPUTED_NAMES, *declared_names, *each} for direction, each in batches.items()}
        pair_batch = select_pair_entries(batch)

        def uses_pairs(binding: TermBinding) -> bool:
            return pair_batch is not None and binding.direction == "AtoB" and "truth" in binding.term.inputs

        def get_names(binding: TermBinding) -> set[str]:
            return {*COMPUTED_NAMES, *(pair_batch or ())} if uses_pairs(binding) else names[binding.direction]

        self.bindings = [each for each in bindings if get_names(each).issuperset(each.term.inputs)]
        applicable_terms = {each.term for each in self.bindings}
        for each in bindings:
            if each.term not in applicable_terms:
                missing = next(name for name in each.term.inputs if name not in get_names(each))
                scope = "the few images that have a truth" if uses_pairs(each) else each.direction
                advice = _MASK_ADVICE.get(missing) or format_suggestion(missing, get_names(each))
                raise UserError(
                    f"{each.term.path}.inputs has '{missing}', but neither the method nor train_dataloader.dataset "
                    f"supplies that tensor for {scope}. {advice}"
                )
            if not any(parameter.requires_grad for parameter in getattr(each, each.role).parameters()):
                raise UserError(f"{each.term.path} has nothing to train, because the {each.role} is frozen.")
        self.tensors = {
            each.generator_index: NamedTensors(each.generator, batches[each.direction]) for each in self.bindings
        }
        self.pair_tensors = {
            each.generator_index: NamedTensors(each.generator, pair_batch or {})
            for each in filter(uses_pairs, self.bindings)
        }
        self._proxies: dict[str, _OptimizerWithTerms] = {}

    def get_tensors(self, binding: TermBinding) -> NamedTensors:
        """Return the named tensors from which `binding` takes its inputs."""
        is_paired = binding.generator_index in self.pair_tensors and "truth" in binding.term.inputs
        return (self.pair_tensors if is_paired else self.tensors)[binding.generator_index]

    @contextmanager
    def add_terms(self, optimizers: Optimizers, iteration: int) -> Iterator[Optimizers]:
        """The context of the step. Yields `optimizers`, with a proxy for each that has a term due at `iteration`."""
        for binding in self.bindings:
            if binding.term.is_due(iteration):
                key = binding.optimizer_key
                self._proxies.setdefault(key, _OptimizerWithTerms(optimizers[key], self)).bindings.append(binding)
        with ExitStack() as hooks:
            for index, tensors in self.tensors.items():
                # A hook sees no masks. `output` and `focus_mask` must come from one pass, so both are then computed.
                if not any(
                    each.generator_index == index and "focus_mask" in each.term.inputs for each in self.bindings
                ):
                    hooks.enter_context(tensors.generator.register_forward_hook(tensors.record_generator_call))
            yield dict(optimizers.items()) | self._proxies
        for key, proxy in self._proxies.items():
            for term in (each.term for each in proxy.bindings if each.term.interval > 1 and not proxy.logs):
                raise UserError(
                    f"{term.path}.interval={term.interval} requires an update of the optimizer '{key}' on every step "
                    "that is a multiple of it, but the step skipped one. Use interval=1."
                )

    def merge_logs(self, losses: Losses) -> Losses:
        """Return the step's own `losses`, and each term's sum within an update, averaged over the updates."""
        logs = [log for proxy in self._proxies.values() for log in proxy.logs]
        merged = dict(losses)
        for name, term in {each.name: each.term for each in self.bindings}.items():
            if values := [log[name] for log in logs if name in log]:
                key = term.path.removeprefix("model.") if name in losses else name
                merged[key] = values[0] if len(values) == 1 else torch.stack(values).mean()
        return merged

    def check_terms(self) -> None:
        """Evaluate every term whose inputs exist outside the step, so that a term with a late `start` fails now."""
        for binding in {(each.term, each.direction): each for each in self.bindings}.values():
            if self.is_ready(binding):
                try:
                    self.evaluate_term(binding)
                except (RuntimeError, TypeError) as error:
                    if is_out_of_memory(error):
                        raise
                    raise UserError(
                        f"{binding.term.path} fails on inputs={list(binding.term.inputs)}: {get_first_line(error)}"
                    ) from error

    def is_ready(self, binding: TermBinding) -> bool:
        """Return whether all the inputs of `binding` are recorded or can be computed."""
        tensors = self.get_tensors(binding)
        return all(tensors.has_tensor(name, binding.role == "generator") for name in binding.term.inputs)

    def uses_attached_tensor(self, binding: TermBinding) -> bool:
        """Return whether `binding` depends on a graph that the step has built."""
        return not self.get_tensors(binding).attached.keys().isdisjoint(binding.term.inputs)

    def evaluate_term(self, binding: TermBinding) -> Tensor:
        """Return the weighted scalar loss of `binding`, not scaled by its interval."""
        term, tensors, attached = binding.term, self.get_tensors(binding), binding.role == "generator"
        if term.needs_double_backward and attached:
            # The step's tensors may come from compiled code, which cannot be differentiated twice.
            tensors = NamedTensors(binding.generator, tensors.batch)
        for name in term.inputs:
            if not tensors.has_tensor(name, attached):
                cause = "in a form that can be differentiated twice" if term.needs_double_backward and attached else ""
                raise UserError(
                    f"{term.path}.inputs has '{name}', which the step has not recorded "
                    f"{cause or f'before it updates the {binding.role}'}."
                )
        networks = {name: getattr(binding, name) for name in term.network_names}
        other_networks = [network for name, network in networks.items() if name != binding.role]
        with use_double_backward() if term.needs_double_backward else nullcontext(), frozen(*other_networks):
            inputs = [tensors.get_tensor(name, attached) for name in term.inputs]
            if "discriminator" in networks and _needs_source(binding, inputs):
                networks["discriminator"] = SourceConditionedDiscriminator(
                    networks["discriminator"], tensors.batch["source"]
                )
            try:
                loss = term(binding.generator_index, inputs, networks)
            except UserError as error:
                raise UserError(f"{term.path}, with inputs={list(term.inputs)}: {error}") from None
        if not loss.requires_grad:
            raise UserError(f"{term.path}, with inputs={list(term.inputs)}, gives the {binding.role} no gradient.")
        return loss


def _needs_source(binding: TermBinding, inputs: Sequence[Tensor]) -> bool:
    """Return whether the discriminator of `binding` takes the source and an image, while `inputs` are images alone."""
    generator, in_channels = binding.generator, getattr(binding.discriminator, "in_channels", None)
    is_conditional = in_channels == generator.in_channels + generator.out_channels
    return is_conditional and all(x.shape[1:2] != (in_channels,) for x in inputs)


class _OptimizerWithTerms:
    """A proxy of an optimizer wrapper, which adds each of `bindings` once to each update.

    Attributes:
        logs: The values of the terms, for each update so far.
    """

    def __init__(self, wrapper: Any, term_step: TermStep) -> None:
        self._wrapper, self._term_step = wrapper, term_step
        self._applied: dict[int, Tensor] = {}
        self.bindings: list[TermBinding] = []
        self.logs: list[Losses] = []

    def __getattr__(self, name: str) -> Any:
        if name in ("backward", "step"):
            raise UserError(
                f"{self.bindings[0].term.path} cannot be applied, because the step calls the optimizer's {name}(). "
                "Update with descend() and settle()."
            )
        return getattr(self._wrapper, name)

    def add_gradient(self, loss: Tensor) -> None:
        """Backpropagate `loss`, with the terms that share its graph."""
        self._wrapper.add_gradient(self._add_terms(loss, is_final=False))

    def update_params(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Backpropagate `loss` with the remaining terms, and step the optimizer."""
        self._wrapper.update_params(self._add_terms(loss, is_final=True), *args, **kwargs)
        log: Losses = {}
        for index, value in self._applied.items():
            name = self.bindings[index].name
            log[name] = log[name] + value if name in log else value
        self.logs.append(log)
        self._applied = {}

    def _add_terms(self, loss: Tensor, is_final: bool) -> Tensor:
        step = self._term_step
        indices = [
            index
            for index, binding in enumerate(self.bindings)
            if index not in self._applied
            and (is_final or (step.uses_attached_tensor(binding) and step.is_ready(binding)))
        ]
        for index in indices:
            binding = self.bindings[index]
            value = step.evaluate_term(binding)
            self._applied[index] = value.detach()
            loss = loss + (value if binding.term.interval == 1 else binding.term.interval * value)
        for binding in self.bindings:
            if binding.role == "generator":
                step.get_tensors(binding).release_graphs()
        return loss


def find_optimizer_key(groups: Mapping[str, Sequence[nn.Module]], network: nn.Module, term: LossTerm) -> str:
    """Return the key in `groups`, which `Method.optimized` returned, of the one optimizer that trains `network`."""
    parameters = set(network.parameters())
    keys = [key for key, modules in groups.items() if any(parameters.intersection(m.parameters()) for m in modules)]
    if len(keys) != 1:
        raise UserError(
            f"{term.path} requires exactly one optimizer for {type(network).__name__}, but optimized() has {len(keys)}."
        )
    return keys[0]
