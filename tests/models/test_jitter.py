from itertools import permutations

import pytest
import torch
from torchvision.transforms.v2 import functional

from i2i_zoo.models import jitter

OPERATIONS = [getattr(functional, f"adjust_{name}") for name in ("brightness", "contrast", "saturation", "hue")]


@pytest.mark.parametrize("channels", [1, 3])
def test_every_order_equals_torchvisions(channels):
    order = torch.tensor(list(permutations(range(4))))
    # Few levels, so that black, gray and ties between channels all occur.
    images = torch.randint(4, (len(order), channels, 9, 11)) / 3
    amounts = torch.cat([torch.rand(len(order), 3) + 0.5, torch.rand(len(order), 1) - 0.5], dim=1)
    actual = jitter.adjust_colors(images, amounts[:, :3], amounts[:, 3], order)
    for result, image, amount, indices in zip(actual, images, amounts.tolist(), order, strict=True):
        for index in indices:
            image = OPERATIONS[index](image, amount[index])
        # torchvision's gray weights add up to 0.9999.
        torch.testing.assert_close(result, image, rtol=0, atol=3e-4)


def test_the_random_draws_span_their_ranges(monkeypatch):
    monkeypatch.setattr(jitter, "adjust_colors", lambda images, *draws: draws)
    factors, hue_shifts, order = jitter.jitter_colors(torch.zeros(2000, 3, 1, 1), strength=0.5, hue=0.3)
    assert [*map(float, (*factors.aminmax(), *hue_shifts.aminmax()))] == pytest.approx([0.5, 1.5, -0.3, 0.3], abs=0.01)
    assert {*map(tuple, order.tolist())} == {*permutations(range(4))}
