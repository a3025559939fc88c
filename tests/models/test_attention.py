"""The attentions that DPSA is compared with. DPSA itself is in test_dpsa.py."""

import pytest
import torch
import torch.nn.functional as F

from i2i_zoo.models import DPSA, FullAttention, SpatialReductionAttention, TokenSparseAttention
from tests.helpers import assert_same_function, perturb_weights


def apply_layer_norm(layer, tokens):
    return F.layer_norm(tokens, tokens.shape[-1:], layer.weight, layer.bias)


def compute_by_head(layer, x, attend, context=lambda tokens: tokens):
    """`attend(q, k, v)` for each image and head, on (tokens, channels) matrices."""
    images = []
    for image in x:
        tokens = apply_layer_norm(layer.norm, image.permute(1, 2, 0))
        sources = [(layer.query, tokens), (layer.key, context(tokens)), (layer.value, context(tokens))]
        q, k, v = ((t.flatten(0, 1) @ linear.weight.T).chunk(layer.num_heads, dim=1) for linear, t in sources)
        images.append(torch.cat([attend(*head) for head in zip(q, k, v, strict=True)], dim=1).T)
    return torch.stack(images).view(x.shape)


def compute_scaled_attention(q, k, v):
    return (q @ k.T / q.shape[1] ** 0.5).softmax(1) @ v


@pytest.fixture(params=[(5, 10), (1, 1), (9, 4)])
def x(request):
    return torch.randn(2, 12, *request.param, dtype=torch.float64, requires_grad=True)


def test_full_attention(x):
    layer = perturb_weights(FullAttention(12, 3)).double()
    assert_same_function(layer(x), compute_by_head(layer, x, compute_scaled_attention), [x, *layer.parameters()])


def test_spatial_reduction_attention(x):
    layer = perturb_weights(SpatialReductionAttention(12, 3, reduction=3)).double()

    def reduce_tokens(tokens):
        cells = [cell for band in tokens.split(3) for cell in band.split(3, dim=1)]
        sums = [torch.einsum("hwc,ochw->o", c, layer.reduce.weight[..., : c.shape[0], : c.shape[1]]) for c in cells]
        return apply_layer_norm(layer.reduced_norm, torch.stack(sums) + layer.reduce.bias)[None]

    assert_same_function(
        layer(x), compute_by_head(layer, x, compute_scaled_attention, reduce_tokens), [x, *layer.parameters()]
    )


def test_token_sparse_attention(x):
    layer = perturb_weights(TokenSparseAttention(12, 3)).double()

    def attend(q, k, v):
        logits = F.normalize(q) @ F.normalize(k).T
        selected = logits.sum(0).argsort(descending=True)[: int(x.shape[2] ** 0.5) * int(x.shape[3] ** 0.5)]
        return logits[:, selected].softmax(1) @ v[selected]

    assert_same_function(layer(x), compute_by_head(layer, x, attend), [x, *layer.parameters()])


def test_dpsa_without_its_l2_norm(x):
    layer, (height, width) = perturb_weights(DPSA(12, 3, l2_norm=False)).double(), x.shape[2:]

    def attend(q, k, v):
        scores = (q @ k.T).sum(0).view(height, width)
        rows = scores.sum(1).argsort(descending=True)[: int(height**0.5)]
        columns = scores.sum(0).argsort(descending=True)[: int(width**0.5)]
        selected = [int(row * width + column) for row in rows for column in columns]
        return (q @ k[selected].T).softmax(1) @ v[selected]

    assert_same_function(layer(x), compute_by_head(layer, x, attend), [x, *layer.parameters()])
