"""Detecting losses and gradients that are not finite. The optimizer wrappers skip such updates independently."""

from collections import Counter
from collections.abc import Callable, Mapping

from mmengine.dist import all_gather_object
from torch import Tensor

from i2i_zoo.engine.optim import stack_scalars
from i2i_zoo.errors import UserError

MAX_NON_FINITE_STEPS = 10
# In steps. Each check synchronizes with the device, as the default hooks do at this interval in any case.
_CHECK_INTERVAL = 50


class NonFiniteMonitor:
    """Stops a run in which one value has not been finite for `MAX_NON_FINITE_STEPS` consecutive steps.

    Only the steps that report a value count for it, since a method may update a network on some steps only.

    Values stay on their device until they are checked. All processes must check together.

    Args:
        log_fn: Receives a warning at the first of each series of non-finite steps.
    """

    def __init__(self, log_fn: Callable[[str], None]) -> None:
        self.log_fn = log_fn
        self.pending_values: dict[int, Mapping[str, Tensor]] = {}
        # The number of consecutive non-finite steps of each value that was not finite when last reported.
        self.non_finite_counts: Counter[str] = Counter()
        self.is_latest_step_finite = True

    def record_step(self, step: int, losses: Mapping[str, Tensor], norms: Mapping[str, Tensor]) -> None:
        """Keep the `losses` and the gradient `norms` of `step` for the next check."""
        values = {f"the loss '{name}'": loss for name, loss in losses.items()}
        self.pending_values[step] = values | {f"the gradient for '{name}'": norm for name, norm in norms.items()}

    def check_if_due(self) -> None:
        """Call `check_finite` if `_CHECK_INTERVAL` steps are unchecked."""
        if len(self.pending_values) >= _CHECK_INTERVAL:
            self.check_finite()

    def check_finite(self, max_steps: int = MAX_NON_FINITE_STEPS) -> bool:
        """Return whether the latest step was finite. Raises `UserError` if a value has not been for `max_steps`."""
        pending, self.pending_values = self.pending_values, {}
        values = [value for step_values in pending.values() for value in step_values.values()]
        is_finite = iter(stack_scalars(values).isfinite().tolist() if values else ())
        flags_by_rank = all_gather_object(
            {step: {name: next(is_finite) for name in step_values} for step, step_values in pending.items()}
        )
        for step in pending:
            flags = [item for rank_flags in flags_by_rank for item in rank_flags[step].items()]
            names = list(dict.fromkeys(name for name, flag in flags if not flag))
            if names and not self.non_finite_counts:
                self.log_fn(f"Warning: at step {step}, {names[0]} is not finite. Non-finite updates are skipped.")
            for name in dict(flags).keys() - names:
                del self.non_finite_counts[name]
            self.non_finite_counts.update(names)
            self.is_latest_step_finite = not names
        for name, step_count in self.non_finite_counts.most_common(1):
            if step_count >= max_steps:
                raise UserError(
                    f"Training diverged: {name} has not been finite for {step_count} steps. Earlier checkpoints are "
                    "unchanged. Try a lower learning rate, or --cfg-options fast_path.precision=float32."
                )
        return self.is_latest_step_finite
