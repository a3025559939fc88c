"""Optimizer wrappers, and the training step that uses them."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from mmengine.optim import OptimWrapper, OptimWrapperDict
from torch import Tensor, nn

from i2i_zoo.engine.config import get_config_section
from i2i_zoo.engine.distributed import average_gradients
from i2i_zoo.engine.param_groups import build_param_groups
from i2i_zoo.errors import UserError
from i2i_zoo.models import Method
from i2i_zoo.ops.precision import disable_autocast
from i2i_zoo.registry import OPTIMIZERS, Cfg

# A gradient that overflows at a loss scale below this counts as non-finite.
_MIN_LOSS_SCALE = 2**-10
# The device types whose fused optimizers skip an update given `found_inf`. On others, such as mps, the host decides.
_FOUND_INF_DEVICE_TYPES = "cpu", "cuda"


class SyncedOptimWrapper(OptimWrapper):
    """Updates outside autocast, with gradients averaged over the ranks, and skips an update that is not finite.

    Averaging here, and not in a DDP wrapper, lets a method call and freeze its networks in any order, and keeps the
    names in a checkpoint the same for any number of processes.

    Args:
        optimizer: If it has no parameters, because all are frozen, the wrapper ignores every loss.
        is_replicated: Whether the other ranks train the same parameters, so that gradients are averaged.
        loss_scaling: Whether to scale the loss dynamically, so that float16 gradients do not underflow.
        **kwargs: mmengine's `accumulative_counts` and `clip_grad`.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, is_replicated: bool = True, loss_scaling: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(optimizer, **kwargs)
        # mmengine shows schedulers this extra group if there are several. The optimizer's state dict would lack it.
        self.base_param_settings = None  # type: ignore[assignment]
        parameters = self._list_parameters()
        self.is_frozen, self.is_replicated = not parameters, is_replicated
        self.scaler = torch.amp.GradScaler(parameters[0].device.type, 2.0**12) if loss_scaling and parameters else None
        self.gradient_norm: Tensor | None = None

    @property
    def is_capturable(self) -> bool:
        """Whether every update runs the same kernels, with no decision on the host, so that it can be captured."""
        is_fused = type(self.optimizer) in (torch.optim.Adam, torch.optim.AdamW) and self.optimizer.defaults["fused"]
        return self.is_frozen or (bool(is_fused) and self._accumulative_counts == 1)

    def _list_parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def update_params(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Backpropagate the scalar `loss` and, on every `accumulative_counts`-th call, update the parameters."""
        if not self.is_frozen:
            with disable_autocast(loss):
                super().update_params(loss, *args, **kwargs)

    def add_gradient(self, loss: Tensor) -> None:
        """Backpropagate the scalar `loss`, which frees its graph. The next `update_params` applies the gradients."""
        # A term that depends only on frozen networks has no graph.
        if loss.requires_grad and not self.is_frozen:
            with disable_autocast(loss):
                self.scale_loss(loss).backward()

    def scale_loss(self, loss: Tensor) -> Tensor:
        """Return `loss` divided by `accumulative_counts`, and multiplied by the loss scale if there is one."""
        loss = super().scale_loss(loss)
        return loss if self.scaler is None else self.scaler.scale(loss)

    def step(self, **kwargs: Any) -> None:
        """Average, unscale and clip the gradients, and apply them if they are finite. `kwargs` go to the optimizer."""
        gradients = [parameter.grad for parameter in self._list_parameters() if parameter.grad is not None]
        if self.is_replicated:
            average_gradients(gradients)
        if self.scaler is not None:
            self.scaler.unscale_(self.optimizer)
            self.scaler.update()
        norm = self.gradient_norm = nn.utils.get_total_norm(gradients)
        is_finite = norm < math.inf
        if self.scaler is not None:
            # The scaler finds its scale by overflowing, which is not divergence.
            is_scale_exhausted = self.scaler.scale(torch.ones_like(norm)) < _MIN_LOSS_SCALE
            self.gradient_norm = norm.where(is_finite | is_scale_exhausted, 0)
        if getattr(self.optimizer, "_step_supports_amp_scaling", False) and norm.device.type in _FOUND_INF_DEVICE_TYPES:
            # A fused optimizer skips the update on the device, so the host does not synchronize.
            self.optimizer.found_inf = (~is_finite).float()
        elif not is_finite:
            return
        super().step(**kwargs)

    def _clip_grad(self) -> None:
        """Clip without logging the norm, for which mmengine's method synchronizes with the device."""
        self.clip_func(self._list_parameters(), **self.clip_grad_kwargs)

    def pop_gradient_norm(self) -> Tensor | None:
        """Return the gradient norm of the latest update, or None if there has been none since the last call."""
        norm, self.gradient_norm = self.gradient_norm, None
        return norm

    def initialize_count_status(self, model: nn.Module, init_counts: int, max_counts: int) -> None:
        """Do nothing. mmengine assumes one update per step, but an optimizer may start late or make several."""

    def get_accumulation_state(self) -> dict[str, Any]:
        """Return this rank's count of backward passes, its accumulated gradients and any loss scale."""
        gradients = [None if parameter.grad is None else parameter.grad.cpu() for parameter in self._list_parameters()]
        scaler_state = {} if self.scaler is None else dict(loss_scale=self.scaler.state_dict())
        return dict(passes=self._inner_count, gradients=gradients, **scaler_state)

    def restore_state(
        self,
        state: dict[str, Any],
        passes: int,
        gradients: list[Tensor | None],
        loss_scale: dict[str, Any] | None = None,
    ) -> None:
        """Load the moments from the optimizer's state dict `state`, but not its learning rates.

        The other arguments are the entries of `get_accumulation_state`.
        """
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": state["state"]})
        self._inner_count = passes
        if self.scaler is not None and loss_scale is not None:
            self.scaler.load_state_dict(loss_scale)
        # The run may resume in another precision.
        factor = (1 if self.scaler is None else self.scaler.get_scale()) / (loss_scale["scale"] if loss_scale else 1)
        # The fused kernels read a parameter, its gradient and its moments in memory order, so all need one layout.
        for parameter, gradient in zip(self._list_parameters(), gradients, strict=True):
            parameter.grad = None if gradient is None else torch.empty_like(parameter).copy_(gradient * factor)
        for parameter, moments in self.optimizer.state.items():
            for name, value in moments.items():
                if isinstance(value, Tensor) and value.shape == parameter.shape:
                    moments[name] = torch.empty_like(parameter).copy_(value)


class StepResult(NamedTuple):
    """The losses of a step by name, and the gradient norms of its updates by optimizer. All are scalar tensors."""

    losses: dict[str, Tensor]
    norms: dict[str, Tensor]


def stack_scalars(values: Sequence[Tensor]) -> Tensor:
    """Return the mean of each of `values`, in a tensor of shape (len(values),)."""
    return torch.stack([value.mean() if value.ndim else value for value in values])


def run_train_step(model: Method, optimizers: Any, batch: Mapping[str, Any], iteration: int) -> StepResult:
    """Train `model` on `batch` with the wrappers `optimizers`, after `iteration` earlier steps."""
    losses = model.train_step(batch, optimizers, iteration)
    norms = {name: norm for name, wrapper in optimizers.items() if (norm := wrapper.pop_gradient_norm()) is not None}
    return StepResult(losses, norms)


def get_optimizer_role(name: str) -> str:
    """Return the section of `optim_wrapper` for the optimizer `name`: `generator` for `generator.2`."""
    return name.partition(".")[0]


def build_optimizers(
    model: Method, cfg: Cfg, fused: bool, loss_scaling: bool = False, frozen_parameters: Collection[Tensor] = ()
) -> OptimWrapperDict:
    """Return a wrapper for each entry of `model.get_optimizer_groups()` that has trainable or frozen parameters.

    Args:
        model: The method.
        cfg: The config, whose `optim_wrapper` has a section for each role.
        fused: Whether to use an optimizer's fused kernel, if it has one.
        loss_scaling: As for `SyncedOptimWrapper`.
        frozen_parameters: The result of `freeze_tensors`. A step still calls the wrapper of a frozen network.
    """
    networks_by_name, wrappers = model.get_optimizer_groups(), {}
    sections = get_config_section(cfg, "optim_wrapper", [get_optimizer_role(name) for name in networks_by_name])
    frozen_ids = set(map(id, frozen_parameters))
    all_parameters = {
        name: [parameter for network in networks for parameter in network.parameters()]
        for name, networks in networks_by_name.items()
    }
    for name, candidates in all_parameters.items():
        parameters = [parameter for parameter in candidates if parameter.requires_grad]
        if not parameters and frozen_ids.isdisjoint(map(id, candidates)):
            continue
        role = get_optimizer_role(name)
        section = get_config_section(sections, role, ["optimizer", "paramwise_cfg", "clip_grad", "accumulative_counts"])
        if "optimizer" not in section:
            raise UserError(f"{type(model).__name__} requires optim_wrapper.{role}.optimizer.")
        optimizer = _build_optimizer(section["optimizer"], role, [dict(params=parameters)], fused)
        if section.get("paramwise_cfg") and parameters:
            # Every member of a council has an optimizer, and a custom key may match only one of them.
            role_parameters = [
                parameter
                for other in all_parameters
                if get_optimizer_role(other) == role
                for parameter in all_parameters[other]
                if parameter.requires_grad
            ]
            groups = build_param_groups(model, parameters, role_parameters, section, optimizer.defaults)
            optimizer = _build_optimizer(section["optimizer"], role, groups, fused)
        kwargs = {key: value for key, value in section.items() if key not in ("optimizer", "paramwise_cfg")}
        wrappers[name] = SyncedOptimWrapper(optimizer, model.member_hosts == 1, loss_scaling, **kwargs)
    return OptimWrapperDict(**wrappers)


def _build_optimizer(cfg: Cfg, role: str, groups: list[dict[str, Any]], fused: bool) -> torch.optim.Optimizer:
    try:
        return OPTIMIZERS.build(cfg, default_args=dict(params=groups), optional_kwargs=dict(fused=fused or None))
    except (TypeError, ValueError) as error:
        raise UserError(f"optim_wrapper.{role}.optimizer: {error}") from None
