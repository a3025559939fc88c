"""QS-Attn's sampler and MoNCE, against their equations."""

import pytest
import torch
import torch.nn.functional as F

from i2i_zoo.errors import UserError
from i2i_zoo.models import ITTRGenerator, MoNCELoss, PatchNCELoss, QueryAttentionHead
from i2i_zoo.models.heads import query_attention
from i2i_zoo.models.losses.patch_nce import PatchNCETerm
from i2i_zoo.registry import MODELS
from tests.helpers import assert_same_function, make_random_images


def make_unit_vectors(*shape):
    return F.normalize(torch.randn(shape, dtype=torch.float64), dim=-1)


def compute_monce(query, key, epsilon, mode, negative_weight, num_iterations):
    similarity, diagonal = query @ key.T, torch.eye(len(query), dtype=torch.bool)
    plan = (torch.where(diagonal, -10, similarity if mode == "hard" else 1 - similarity) / epsilon).exp()
    for _ in range(num_iterations):
        plan = plan / plan.sum(1, keepdim=True)
        plan = plan / plan.sum(0, keepdim=True)
    weights, terms = negative_weight * (len(query) - 1) * plan + 1e-8, (similarity / 0.07).exp()
    return -(terms.diagonal() / (terms.diagonal() + (weights * terms * ~diagonal).sum(1))).log().mean()


@pytest.mark.parametrize("mode", ["hard", "easy"])
@pytest.mark.parametrize(("epsilon", "negative_weight", "num_iterations"), [(0.1, 1, 50), (1, 0.5, 3), (0.3, 2, 1)])
def test_monce_equals_its_equation(mode, epsilon, negative_weight, num_iterations):
    queries = [make_unit_vectors(2, count, 5).requires_grad_() for count in (7, 4)]
    keys = [make_unit_vectors(*query.shape) for query in queries]
    arguments = epsilon, mode, negative_weight, num_iterations
    losses = [compute_monce(q[i], k[i], *arguments) for q, k in zip(queries, keys, strict=True) for i in range(2)]
    assert_same_function(MoNCELoss(*arguments, weight=3)(queries, keys), 3 * torch.stack(losses).mean(), queries)


def test_monce_with_equal_similarities_is_patch_nce():
    queries, keys = ([make_unit_vectors(1, 1, 4).expand(1, 9, 4)] for _ in range(2))
    torch.testing.assert_close(MoNCELoss(0.1)(queries, keys), PatchNCELoss()(queries, keys))


@pytest.mark.parametrize("mode", ["hard", "easy"])
@pytest.mark.parametrize("opposite_count", [0, 1, 128, 255])
def test_monce_is_finite_in_float32_at_its_smallest_epsilon(mode, opposite_count):
    query, key = torch.ones(1, 256, 1, requires_grad=True), torch.ones(1, 256, 1)
    key[:, :opposite_count] = -1
    loss = MoNCELoss(0.05, mode)([query], [key])
    assert loss.isfinite() and torch.autograd.grad(loss, query)[0].isfinite().all()


@pytest.mark.parametrize("chunk_elements", [1, 300, 2**22])
@pytest.mark.parametrize("num_patches", [6, 50])
def test_the_sampler_mixes_features_by_the_rows_of_lowest_entropy(monkeypatch, chunk_elements, num_patches):
    monkeypatch.setattr(query_attention, "_MAX_CHUNK_ELEMENTS", chunk_elements)
    head = QueryAttentionHead([3, 4], 1, dim=5, num_patches=num_patches, init=None).double()
    source_maps, output_maps = ([make_random_images(2, dim, 5, 7).requires_grad_() for dim in (3, 4)] for _ in range(2))
    positions = head.sample(source_maps)
    expected = []
    for source, output in zip(source_maps[1].flatten(2), output_maps[1].flatten(2), strict=True):
        attention = (source.T @ source).softmax(1)
        rows = torch.distributions.Categorical(attention).entropy().argsort()[:num_patches]
        z = head.mlps[1](attention[rows] @ output.T)
        expected.append(z / (z.norm(dim=1, keepdim=True) + 1e-7))
    assert_same_function(head(output_maps, positions)[1], torch.stack(expected), [source_maps[1], output_maps[1]])
    assert positions[0].shape == (2, min(num_patches, 35)) and positions[0].dtype == torch.int64


@pytest.mark.parametrize(("head", "has_gradient"), [("QueryAttentionHead", True), ("PatchProjectionHead", False)])
def test_a_term_differentiates_the_attention_of_its_original(head, has_gradient):
    generator = ITTRGenerator(width=4, num_blocks=1, init=None)
    term = PatchNCETerm(generator, dict(type="MoNCELoss"), head=dict(type=head, dim=4, num_patches=4))
    image, original = (torch.rand(1, 3, 12, 16, requires_grad=True) for _ in range(2))
    term(image, original, generator=generator).backward()
    assert (original.grad is not None and bool(original.grad.any())) == has_gradient


@pytest.mark.parametrize(
    ("cfg", "message"),
    [
        (dict(type="MoNCELoss", epsilon=0.01), "epsilon must be at least 0.05"),
        (dict(type="MoNCELoss", mode="hardest"), "Did you mean 'hard'"),
        (dict(type="MoNCELoss", negative_weight=0), "negative_weight must be above 0"),
        (dict(type="MoNCELoss", num_iterations=0), "num_iterations must be an integer of at least 1"),
        (dict(type="QueryAttentionHead", in_channels=[3]), "num_attention_taps is 2, above the limit of 1"),
    ],
)
def test_an_invalid_argument_is_named(cfg, message):
    with pytest.raises(UserError, match=message):
        MODELS.build(cfg)
