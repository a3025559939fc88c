"""The named tensors of one step, which loss terms take as inputs."""

from typing import Any

import torch
from torch import Tensor

from i2i_zoo.models.generators.base import Generator
from i2i_zoo.models.methods.batch import Batch
from i2i_zoo.structures.condition import Condition
from i2i_zoo.structures.pixels import convert_channels

# These are computed on demand if the step has not recorded them.
COMPUTED_NAMES = ("output", "identity", "focus_mask")


class NamedTensors:
    """The batch entries of one generator's direction, and the tensors that the step has computed from them.

    Args:
        generator: Computes `output`, `identity` and `focus_mask`.
        batch: The converted entries, where `source` is the generator's input.

    Attributes:
        attached: The recorded tensors whose autograd graph has not been freed.
        detached: The latest value of every recorded tensor, for the terms of a discriminator.
    """

    def __init__(self, generator: Generator, batch: Batch) -> None:
        self.generator, self.batch = generator, batch
        self.attached: dict[str, Tensor] = {}
        self.detached: dict[str, Tensor] = {}

    def record_tensors(self, **tensors: Tensor | None) -> None:
        """Store `tensors` by name, except those that are None."""
        for name, tensor in tensors.items():
            if tensor is not None:
                self.detached[name] = tensor.detach()
                if tensor.requires_grad or name not in COMPUTED_NAMES:
                    self.attached[name] = tensor

    def record_generator_call(self, generator: Generator, arguments: tuple[Any, ...], output: Tensor) -> None:
        """A forward hook that records `generator(source)` as `output`, and `generator(target)` as `identity`."""
        for key, name in (("source", "output"), ("target", "identity")):
            if arguments and arguments[0] is self.batch[key]:
                self.record_tensors(**{name: output})

    def release_graphs(self) -> None:
        """Forget the attached tensors, whose graph a backward pass is about to free."""
        self.attached = {name: tensor for name, tensor in self.attached.items() if not tensor.requires_grad}

    def has_tensor(self, name: str, attached: bool) -> bool:
        """Return whether `get_tensor` can return `name` now."""
        return name in COMPUTED_NAMES or name in self.batch or name in (self.attached if attached else self.detached)

    def get_tensor(self, name: str, attached: bool) -> Tensor:
        """Return the tensor `name`, with its autograd graph if `attached`. The generator runs only if it has to."""
        recorded = self.attached if attached else self.detached
        if name in COMPUTED_NAMES and name not in recorded:
            with torch.set_grad_enabled(attached):
                computed = self._compute_tensors(name)
            self.record_tensors(**computed)
            return computed[name]
        return recorded[name] if name in recorded else self.batch[name]

    def _compute_tensors(self, name: str) -> dict[str, Any]:
        domain = self.batch.get("target_domain") if self.generator.num_domains else None
        condition = None if domain is None else Condition(domain=domain)
        if name == "identity":
            target = convert_channels(self.batch["target"], self.generator.in_channels)
            return dict(identity=self.generator.run(target, condition=condition).image)
        translation = self.generator.run(self.batch["source"], condition=condition)
        return dict(output=translation.image, focus_mask=translation.masks)
