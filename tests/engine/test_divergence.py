"""Counting the steps on which a value is not finite."""

import pytest
import torch

from i2i_zoo.engine.divergence import MAX_NON_FINITE_STEPS, NonFiniteMonitor
from i2i_zoo.errors import UserError


def record_updates(monitor, values):
    """Report each of `values` as the loss "gan" of the last of five steps."""
    for step in range(5 * len(values)):
        losses = dict(gan=torch.tensor(values[step // 5])) if step % 5 == 4 else {}
        monitor.record_step(step, dict(discriminator=torch.tensor(1.0), **losses), {})


def test_steps_without_a_loss_do_not_reset_its_count():
    monitor = NonFiniteMonitor((messages := []).append)
    record_updates(monitor, [torch.nan] * MAX_NON_FINITE_STEPS)
    with pytest.raises(UserError, match="'gan' has not been finite for 10 steps"):
        monitor.check_finite()
    assert len(messages) == 1


def test_a_finite_value_resets_its_count():
    monitor = NonFiniteMonitor((messages := []).append)
    record_updates(monitor, [*[torch.inf] * (MAX_NON_FINITE_STEPS - 1), 1.0] * 2)
    assert monitor.check_finite() and len(messages) == 2
