"""Learning rate schedulers."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import mmengine.hooks
from mmengine.optim import OptimWrapper, OptimWrapperDict
from mmengine.optim.scheduler import OneCycleParamScheduler, _ParamScheduler

from i2i_zoo.engine.optim import get_optimizer_role
from i2i_zoo.errors import UserError, check_choice, check_positive, format_suggestion
from i2i_zoo.evaluation import Metric
from i2i_zoo.registry import HOOKS, PARAM_SCHEDULERS, Cfg, get_component


@PARAM_SCHEDULERS.register_module()
class FlatThenLinearLR(_ParamScheduler):
    """CUT's schedule: a constant learning rate, and then a linear decay to zero.

    Args:
        optimizer: The optimizer or its wrapper, which the engine supplies.
        end: The step at which the learning rate reaches zero. The engine supplies the length of the run.
        flat: The fraction of `end` during which the learning rate is constant.
    """

    def __init__(self, optimizer: Any, end: int, flat: float = 0.5) -> None:
        if not 0 <= flat <= 1:
            raise UserError(f"FlatThenLinearLR's flat is a fraction of the run, from 0 to 1, not {flat}.")
        # The number of steps of decay. Checkpoints store it under this name.
        self.falling = max(end * (1 - flat), 1)
        super().__init__(optimizer, "lr", end=end, by_epoch=False)

    def _get_value(self) -> list[float]:
        return [lr * min((self.end - self.last_step) / self.falling, 1) for lr in self.base_values]


@PARAM_SCHEDULERS.register_module()
class StaircaseLR(_ParamScheduler):
    """Multiplies the learning rate by a constant at intervals that are a fraction of the run.

    Args:
        optimizer: The optimizer or its wrapper, which the engine supplies.
        end: The last step of the schedule. The engine supplies the length of the run.
        every: The interval, as a fraction of `end`.
        gamma: The multiplier.
    """

    def __init__(self, optimizer: Any, end: int, every: float, gamma: float = 0.1) -> None:
        check_positive("StaircaseLR's every", every)
        self.every, self.gamma = every, gamma
        super().__init__(optimizer, "lr", end=end, by_epoch=False)

    def _get_value(self) -> list[float]:
        decay_count = self.last_step // max(round(self.every * self.end), 1)
        return [lr * self.gamma**decay_count for lr in self.base_values]


@HOOKS.register_module()
class ParamSchedulerHook(mmengine.hooks.ParamSchedulerHook):
    """Steps every scheduler after each training step, and gives each validation's scores to those that monitor one."""

    def after_val_epoch(self, runner: Any, metrics: Any = None) -> None:
        # A resumed run validates its checkpoint's step again, which must not count twice.
        if runner.iter in runner.validation_scores:
            return
        scores = runner.validation_scores[runner.iter] = {name: float(score) for name, score in metrics.items()}
        for schedulers in runner.param_schedulers.values():
            apply_validation_scores(schedulers, scores)


def build_schedulers(
    cfg: Any, optimizers: OptimWrapperDict, max_iters: int, metrics: Sequence[Metric] = ()
) -> dict[str, list[_ParamScheduler]]:
    """Return the schedulers of each optimizer, by its name. All count in steps.

    Args:
        cfg: The config's `param_scheduler`: None, a scheduler, a list of them, or a dict of those by optimizer role.
        optimizers: The wrappers by name.
        max_iters: The length of the run, which is the default `end` of each scheduler.
        metrics: The validation metrics, whose scores a plateau scheduler can monitor.
    """
    cfgs_by_role = _split_by_role(cfg, {get_optimizer_role(name) for name in optimizers.keys()})  # noqa: SIM118
    schedulers_by_name = {
        name: [_build_scheduler(each, wrapper, max_iters, metrics) for each in cfgs_by_role[get_optimizer_role(name)]]
        for name, wrapper in optimizers.items()
    }
    for schedulers in schedulers_by_name.values():
        for plateau in filter(_monitors_scores, schedulers):
            if any(isinstance(each, OneCycleParamScheduler) and each.end > plateau.begin for each in schedulers):
                raise UserError(f"A one-cycle scheduler would undo {type(plateau).__name__}. Set its end earlier.")
    return schedulers_by_name


def _split_by_role(cfg: Any, roles: Collection[str]) -> dict[str, list[Cfg]]:
    """Return the scheduler configs for each of `roles`.

    Merging `dict(discriminator=...)` over a base's scheduler leaves both in one dict. That scheduler then applies to
    the roles that have no entry.
    """
    cfgs_by_role, default = {}, cfg
    if isinstance(cfg, Mapping):
        cfgs_by_role = {key: value for key, value in cfg.items() if key in roles}
        default = {key: value for key, value in cfg.items() if key not in roles and key != "_delete_"}
        if "type" not in default:
            for key in default:
                raise UserError(
                    f"param_scheduler has no type, and no optimizer '{key}'. {format_suggestion(key, roles)}"
                )
            for role in sorted({*roles} - {*cfgs_by_role}):
                raise UserError(f"param_scheduler has no entry for '{role}'. None keeps its learning rate constant.")
        for key, value in default.items():
            if isinstance(value, Mapping) and "type" in value:
                raise UserError(f"param_scheduler has no optimizer '{key}'. {format_suggestion(key, roles)}")
    selected = {role: cfgs_by_role.get(role, default) for role in roles}
    return {
        role: [] if each is None else list(each) if isinstance(each, list | tuple) else [each]
        for role, each in selected.items()
    }


def _build_scheduler(cfg: Cfg, optimizer: OptimWrapper, max_iters: int, metrics: Sequence[Metric]) -> _ParamScheduler:
    try:
        if getattr(scheduler_class := get_component(PARAM_SCHEDULERS, cfg), "need_val_args", False):
            cfg = _resolve_monitor(cfg, scheduler_class.__name__, metrics)
        scheduler = PARAM_SCHEDULERS.build(cfg, default_args=dict(optimizer=optimizer, end=max_iters))
    except (TypeError, ValueError) as error:
        raise UserError(f"param_scheduler: {error}") from None
    if cfg.get("by_epoch"):
        raise UserError(f"{cfg['type']} cannot have by_epoch=True: schedules count in steps.")
    # mmengine warns if a scheduler steps before its optimizer has, which is correct for an optimizer that starts late.
    optimizer._global_step = 0  # type: ignore[attr-defined]
    # With mmengine's default of True the learning rate would stay constant, since the run is one epoch.
    scheduler.by_epoch = False
    return scheduler


def _resolve_monitor(cfg: Cfg, name: str, metrics: Sequence[Metric]) -> Cfg:
    """Return a plateau scheduler's `cfg`, with `monitor` defaulting to the first score and `rule` to its direction."""
    rules = {
        score: "greater" if metric.is_greater_better(score) else "less" for metric in metrics for score in metric.names
    }
    if not rules:
        raise UserError(f"{name} monitors a validation score, but this run is not validated.")
    monitor = cfg.get("monitor", next(iter(rules)))
    check_choice(f"monitor for {name}", monitor, rules)
    if cfg.get("by_epoch") and ("begin" in cfg or "end" in cfg):
        raise UserError(f"{name}'s begin and end count in steps. Remove by_epoch=True.")
    return dict(monitor=monitor, rule=rules[monitor]) | {key: value for key, value in cfg.items() if key != "by_epoch"}


def _monitors_scores(scheduler: _ParamScheduler) -> bool:
    return getattr(scheduler, "need_val_args", False)


def apply_validation_scores(schedulers: Sequence[_ParamScheduler], scores: dict[str, float]) -> None:
    """Give one validation's `scores` to those of one optimizer's `schedulers` that monitor a score."""
    for plateau in filter(_monitors_scores, schedulers):
        # Scores stored by an earlier run may come from other metrics.
        if plateau.monitor not in scores:
            continue
        groups = plateau.optimizer.param_groups
        previous_lrs = [group["lr"] for group in groups]
        plateau.step(scores)
        ratios = [group["lr"] / lr if lr else 1 for group, lr in zip(groups, previous_lrs, strict=True)]
        for scheduler in schedulers:
            # These compute the learning rate from `base_values`, so they would undo the reduction at the next step.
            if isinstance(scheduler, FlatThenLinearLR | StaircaseLR):
                scheduler.base_values = [lr * ratio for lr, ratio in zip(scheduler.base_values, ratios, strict=True)]


def get_scheduler_states(schedulers: Sequence[_ParamScheduler]) -> list[dict[str, Any]]:
    """Return the numeric entries of each scheduler's state dict. Some have functions too, which cannot be stored."""
    return [_select_numeric_entries(scheduler.state_dict()) for scheduler in schedulers]


def load_scheduler_states(
    schedulers: Sequence[_ParamScheduler], states: Sequence[Cfg], saved_groups: Sequence[Cfg]
) -> None:
    """Restore one optimizer's `schedulers` from `states`, and the values that they set from its `saved_groups`."""
    for scheduler, state in zip(schedulers, states, strict=True):
        scheduler.load_state_dict(state)
        for group, saved_group in zip(scheduler.optimizer.param_groups, saved_groups, strict=True):
            group.update(_select_numeric_entries(saved_group))


def _select_numeric_entries(state: Mapping[str, Any]) -> dict[str, Any]:
    def is_numeric(value: Any) -> bool:
        return all(map(is_numeric, value)) if isinstance(value, list | tuple) else type(value) in (int, float)

    return {key: value for key, value in state.items() if key != "params" and is_numeric(value)}
