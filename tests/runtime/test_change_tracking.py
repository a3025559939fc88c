"""What invalidates a captured step."""

import pytest
import torch

from i2i_zoo.runtime.change_tracking import Snapshot


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda state: None, False),
        (lambda state: state.update(weight=float("0.5"), betas=tuple([0.5, 0.9]), ignored=1), False),
        (lambda state: state["tensor"].add_(1), False),
        (lambda state: state.update(weight=0.25), True),
        (lambda state: state.update(betas=(0.5, 0.99)), True),
        (lambda state: state.update(tensor=state["tensor"].clone()), True),
        (lambda state: state.update(added=None), True),
        (lambda state: state.update(renamed=state.pop("weight")), True),
        (lambda state: state["nested"][0].update(depth=3), True),
        (lambda state: state["nested"].append(0), True),
    ],
)
def test_only_a_value_that_python_could_read_counts_as_a_change(change, expected):
    state = dict(weight=0.5, betas=(0.5, 0.9), tensor=torch.zeros(1), nested=[dict(depth=2)], ignored=0)
    snapshot = Snapshot([(state, {"ignored"})])
    change(state)
    assert snapshot.has_changed() == expected
