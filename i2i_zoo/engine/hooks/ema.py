"""Exponential moving averages of the inference modules."""

import copy
from typing import Any

import torch
from mmengine.hooks import Hook
from torch import Tensor, nn

from i2i_zoo.errors import UserError
from i2i_zoo.models import Method
from i2i_zoo.models.methods.base import EMA_SUFFIX

# The steps between comparisons of frozen parameters by value, which detect a write through `Tensor.data`.
_COMPARISON_INTERVAL = 500


class GeneratorEMAHook(Hook):
    """The config's `ema`: keeps an average `NAME_ema` of each inference module `NAME`, which inference then uses.

    Args:
        decay: The maximum decay. After step n it is min(1 - n^(-2/3), `decay`), so that the initial weights do not
            dominate a short run.
    """

    priority = "HIGH"

    def __init__(self, decay: float = 0.999) -> None:
        if not 0 <= decay < 1:
            raise UserError(f"ema.decay must be at least 0 and below 1, not {decay}.")
        self.decay = decay

    def attach_averages(self, model: Method) -> None:
        """Add the averages to `model`, as copies of its inference modules."""
        modules = model.get_inference_modules()
        # One copy of all modules preserves any weights that they share.
        for name, average in copy.deepcopy(modules).items():
            setattr(model, name + EMA_SUFFIX, average.eval().requires_grad_(False))

    def before_train(self, runner: Any) -> None:
        # Listed once, since traversing the modules takes longer than the update on a GPU.
        self.values_by_average: dict[Tensor, Tensor] = {}
        for name, module in runner.model.get_inference_modules().items():
            values = module.state_dict(keep_vars=True)
            for key, average in getattr(runner.model, name + EMA_SUFFIX).state_dict(keep_vars=True).items():
                self.values_by_average[average] = values[key]
        self._select_tensors()

    def _select_tensors(self) -> None:
        """List the tensors to update. A frozen parameter that equals its average, as in a guide, needs no update."""
        self.averages, self.values, self.integer_pairs, self.constants = [], [], [], []
        for average, value in self.values_by_average.items():
            if isinstance(value, nn.Parameter) and not value.requires_grad and torch.equal(average, value):
                self.constants.append(value)
            elif average.is_floating_point():
                self.averages.append(average)
                self.values.append(value.detach())
            else:
                self.integer_pairs.append((average, value))
        self.constant_states = self._get_constant_states()

    def _get_constant_states(self) -> list[tuple[bool, int]]:
        """Return values that change when a hook unfreezes one of `constants` or writes to it."""
        return [(value.requires_grad, value._version) for value in self.constants]

    def after_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        if runner.iter % _COMPARISON_INTERVAL == 0 or self._get_constant_states() != self.constant_states:
            self._select_tensors()
        decay = min(1 - (runner.iter + 1) ** -(2 / 3), self.decay)
        if self.averages:
            torch._foreach_lerp_(self.averages, self.values, 1 - decay)
        for average, value in self.integer_pairs:
            average.copy_(value)
