"""The base class of periodic hooks."""

from typing import Any

from mmengine.hooks import Hook

from i2i_zoo.engine.loops import is_due
from i2i_zoo.errors import check_count


class PeriodicHook(Hook):
    """A hook that acts at a fixed interval, and after the last step.

    Args:
        interval: In steps. None is a tenth of the run, clamped between `min_interval` and 5,000.
    """

    min_interval = 500

    def __init__(self, interval: int | None = None) -> None:
        if interval is not None:
            check_count(f"{type(self).__name__}'s interval", interval)
        self.interval = interval

    def is_due(self, runner: Any) -> bool:
        """Return whether the hook acts after the step that `runner` is running."""
        return is_due(runner.iter + 1, runner.max_iters, self.interval, self.min_interval)
