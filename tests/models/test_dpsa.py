import math

import pytest
import torch

from i2i_zoo.errors import UserError
from i2i_zoo.models import DPSA
from tests.helpers import assert_same_function, perturb_weights


def compute_by_equations(layer, x, keep=None):
    """Equations 9 to 14, token by token."""
    _, channels, height, width = x.shape
    size = channels // layer.num_heads
    positions = [(r, c) for r in range(height) for c in range(width)]
    num_rows, num_columns = keep or (math.floor(height**0.5), math.floor(width**0.5))
    images = []
    for image in x:
        tokens = {}
        for r, c in positions:
            t = image[:, r, c] - image[:, r, c].mean()
            tokens[r, c] = t / (t.square().mean() + 1e-5).sqrt() * layer.norm.weight + layer.norm.bias
        out = {position: [] for position in positions}
        for head in range(layer.num_heads):
            q, raw_k, v = (
                {p: each.weight[head * size : (head + 1) * size] @ tokens[p] for p in positions}
                for each in (layer.query, layer.key, layer.value)
            )
            q, k = ({p: t / t.square().sum().sqrt() for p, t in each.items()} for each in (q, raw_k))
            with torch.no_grad():
                row_scores = [sum(q[p] @ k[r, c] for p in positions for c in range(width)) for r in range(height)]
                column_scores = [sum(q[p] @ k[r, c] for p in positions for r in range(height)) for c in range(width)]
            rows = sorted(range(height), key=lambda r: -row_scores[r])[:num_rows]
            columns = sorted(range(width), key=lambda c: -column_scores[c])[:num_columns]
            selected = [(r, c) for r in rows for c in columns]
            attended = k if layer.normalize_keys else raw_k
            for p in positions:
                weights = [torch.exp(q[p] @ attended[j]) for j in selected]
                out[p].append(sum(w * v[j] for w, j in zip(weights, selected, strict=True)) / sum(weights))
        joined = torch.stack([torch.cat(out[p]) for p in positions], dim=1)
        images.append(getattr(layer.proj, "weight", torch.eye(channels).double()) @ joined)
    return torch.stack(images).view(x.shape)


@pytest.mark.parametrize(
    ("height", "width", "kwargs"),
    [
        (5, 10, {}),
        (9, 4, dict(out_proj=True)),
        (6, 5, dict(normalize_keys=False)),
        (5, 7, dict(keep=(4, 2))),
        (3, 5, dict(keep=(16, 16))),
        (1, 7, {}),
        (5, 1, {}),
        (1, 1, {}),
    ],
)
def test_values_and_gradients_equal_the_equations(height, width, kwargs):
    layer = perturb_weights(DPSA(24, num_heads=3, **kwargs)).double()
    x = torch.randn(2, 24, height, width, dtype=torch.float64, requires_grad=True)
    assert_same_function(layer(x), compute_by_equations(layer, x, kwargs.get("keep")), [x, *layer.parameters()])


@pytest.mark.parametrize("seed", range(10))
def test_commutes_with_transposing_and_reordering(seed):
    torch.manual_seed(seed)
    height, width = torch.randint(1, 20, (2,)).tolist()
    layer, x = DPSA(16, num_heads=2).double(), torch.randn(3, 16, height, width, dtype=torch.float64)
    rows, y = torch.randperm(height), layer(x)
    torch.testing.assert_close(layer(x.mT), y.mT)
    torch.testing.assert_close(layer(x[:, :, rows]), y[:, :, rows])
    torch.testing.assert_close(layer(x[1:2]), y[1:2])


def test_ranking_is_float32_under_autocast():
    # The second row leads by less than bfloat16 can show.
    key = torch.tensor([1.0, 1.0001, 0.5]).view(1, 3, 1, 1, 1)
    with torch.autocast("cpu", torch.bfloat16):
        rows = DPSA(1, num_heads=1).select_tokens(torch.ones_like(key), key)
    assert rows.flatten().tolist() == [1]


@pytest.mark.parametrize("kwargs", [dict(num_heads=5), dict(keep=0), dict(keep=(1, 2, 3))])
def test_refuses_impossible_kwargs(kwargs):
    with pytest.raises(UserError, match=next(iter(kwargs))):
        DPSA(16, **kwargs)


def test_gradients_repeat_bit_for_bit(set_thread_count):
    set_thread_count(2)
    # Heads keep some of the same tokens, so threads that added to them in any order would round differently.
    layer, x = DPSA(256, keep=12), torch.randn(1, 256, 16, 16, requires_grad=True)
    first, *others = (torch.autograd.grad(layer(x).square().sum(), x)[0] for _ in range(5))
    assert all(first.equal(other) for other in others)
