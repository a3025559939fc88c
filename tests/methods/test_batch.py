"""The batch entries that reach a step."""

import pytest
import torch

from i2i_zoo.errors import UserError
from i2i_zoo.models.methods.batch import reverse_batch
from i2i_zoo.registry import MODELS
from tests.methods.harness import ModelHarness, UserMethod

IMAGES = torch.tensor([0, 255], dtype=torch.uint8).view(1, 1, 1, 2)


@MODELS.register_module(force=True)
class EchoMethod(UserMethod):
    def step(self, source, target, optimizers, iteration, truth, source_mask=None, *, label=None, depth=None):
        entries = dict(truth=truth, source_mask=source_mask, label=label, depth=depth)
        return {key: value for key, value in entries.items() if value is not None}


def run_echo_step(**entries):
    return ModelHarness("EchoMethod").model.train_step(dict(source=IMAGES, target=IMAGES, **entries), {})


def test_a_step_receives_the_entries_that_it_names():
    labels = torch.tensor([3], dtype=torch.uint8)
    actual = run_echo_step(truth=IMAGES, depth=(IMAGES.int() * 257).to(torch.uint16), label=labels, name=["unused"])
    signal = torch.tensor([[[[-1.0, 1.0]]]], dtype=torch.float64)
    torch.testing.assert_close(actual, dict(truth=signal, depth=signal, label=labels))


@pytest.mark.parametrize(
    ("mask", "expected"),
    [(IMAGES, 1), (IMAGES // 255, 1), (IMAGES.to(torch.uint16), 1), (IMAGES.bool(), 1), (IMAGES / 510, 0.5)],
)
def test_a_mask_arrives_between_zero_and_one(mask, expected):
    actual = run_echo_step(truth=IMAGES, source_mask=mask)["source_mask"]
    assert actual.dtype == torch.float64 and actual.flatten().tolist() == [0, expected]


def test_a_missing_entry_is_named():
    with pytest.raises(UserError, match=r"EchoMethod\.step requires the batch entry 'truth'.* only source, target"):
        run_echo_step()


def test_the_reverse_direction_swaps_the_domains_and_has_no_truth():
    batch = dict(source=1, target=2, source_mask=3, truth=4)
    assert reverse_batch(batch) == dict(target=1, source=2, target_mask=3)
