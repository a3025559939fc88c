"""The Triton kernels against the blocks' reference forms: on a GPU, or else under Triton's interpreter."""

import copy
from contextlib import nullcontext

import pytest
import torch

from i2i_zoo.models import DPSA, DepthwiseConv, HybridPerceptionBlock, PatchGANDiscriminator, ResidualBlock
from i2i_zoo.models.blocks.adain import AdaINConv
from i2i_zoo.models.blocks.conv import LEAKY_RELU, Conv, ConvNormAct, TappedConvNormAct, build_same_conv
from i2i_zoo.models.blocks.norm import INSTANCE_NORM, TokenNorm
from i2i_zoo.models.blocks.resample import BlurDown, build_upsample_conv
from i2i_zoo.models.blocks.to_image import ToImage
from i2i_zoo.ops.dispatch import get_kernels, use_kernels
from tests.helpers import perturb_weights

pytest.importorskip("triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = [pytest.mark.gpu] if DEVICE == "cuda" else []
GELU, RELU = dict(type="GELU"), dict(type="ReLU")

# Each block, and the shapes of its arguments. No side or channel count is a multiple of a tile.
BLOCKS = dict(
    norm_gelu=(lambda: ConvNormAct(build_same_conv(3, 40, 3), 40, INSTANCE_NORM, GELU), [(2, 3, 13, 21)]),
    bias_leaky_relu=(lambda: ConvNormAct(Conv(3, 33, 4, 2, 1), 33, None, LEAKY_RELU), [(2, 3, 26, 30)]),
    tap_blur=(
        lambda: TappedConvNormAct(build_same_conv(3, 5, 3), 5, INSTANCE_NORM, RELU, BlurDown(5)),
        [(2, 3, 9, 12)],
    ),
    style=(lambda: AdaINConv(build_upsample_conv(4, 6, "nearest"), 6, INSTANCE_NORM, RELU), [(2, 4, 7, 6), (2, 12)]),
    transposed=(lambda: ConvNormAct(build_upsample_conv(4, 6, "transposed"), 6, INSTANCE_NORM, RELU), [(1, 4, 5, 6)]),
    bilinear=(lambda: build_upsample_conv(3, 2, "bilinear"), [(2, 3, 1, 7)]),
    reflect=(lambda: build_same_conv(3, 2, 7, "reflect"), [(2, 3, 4, 11)]),
    stem=(lambda: build_same_conv(3, 20, 7, "reflect"), [(2, 3, 9, 10)]),
    even_kernel=(lambda: Conv(1, 16, 4, padding=1), [(2, 1, 9, 12)]),
    to_image=(lambda: ToImage(build_same_conv(20, 3, 7)), [(2, 20, 7, 10)]),
    residual=(lambda: ResidualBlock(6), [(2, 6, 7, 10)]),
    depthwise=(lambda: DepthwiseConv(3), [(1, 3, 17, 18)]),
    wide_depthwise=(lambda: DepthwiseConv(70, bias=False), [(2, 70, 2, 3)]),
    token_norm=(lambda: TokenNorm(70), [(2, 5, 9, 70)]),
    dpsa=(lambda: DPSA(24, num_heads=2, out_proj=True), [(2, 24, 5, 17)]),
    dpsa_long_rows=(lambda: DPSA(4, num_heads=1, keep=(3, 7)), [(1, 4, 2, 70)]),
    hybrid=(lambda: HybridPerceptionBlock(8, attention=dict(type="DPSA", num_heads=2)), [(1, 8, 6, 5)]),
)


def run_block(block, inputs, context, second_order=False):
    """Return the block's outputs, and the gradients of a fixed projection of them, in float64."""
    weight = next(block.parameters())
    inputs = [x.to(weight).requires_grad_() for x in inputs]
    with context:
        outputs = block(*inputs)
    outputs = [outputs] if torch.is_tensor(outputs) else outputs
    loss = sum((y * torch.arange(y.numel(), device=y.device).view(y.shape).sin()).sum() for y in outputs)
    if second_order:
        loss = torch.autograd.grad(loss, inputs[0], create_graph=True)[0].square().sum()
    gradients = torch.autograd.grad(loss, [*inputs, *block.parameters()], materialize_grads=True)
    return [[x.detach().double().cpu() for x in group] for group in (outputs, gradients)]


def assert_matches_reference(block, inputs, tolerance, second_order=False, dtype=None):
    expected = run_block(copy.deepcopy(block).double(), inputs, nullcontext(), second_order)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=dtype is not None), use_kernels(DEVICE):
        actual = run_block(block.to(DEVICE), inputs, torch.autocast(DEVICE, dtype, dtype is not None), second_order)
    for actual_group, expected_group in zip(actual, expected, strict=True):
        # A bias before a norm has a gradient of zero, which has no relative error.
        floor = 0.01 * max(x.norm() for x in expected_group)
        for x, y in zip(actual_group, expected_group, strict=True):
            assert (x - y).norm() <= tolerance * (y.norm() + floor)


@pytest.mark.parametrize("name", BLOCKS)
def test_values_and_gradients_equal_the_reference(name, monkeypatch):
    build_block, shapes = BLOCKS[name]
    calls, kernels = [], get_kernels()
    for key in (key for key in kernels.__all__ if not key.startswith("supports")):
        function = getattr(kernels, key)
        monkeypatch.setattr(kernels, key, lambda *a, function=function, **k: calls.append(1) or function(*a, **k))
    assert_matches_reference(perturb_weights(build_block()), [torch.randn(shape) for shape in shapes], 1e-4)
    assert calls


@pytest.mark.parametrize("name", ["hybrid", "discriminator"])
def test_a_gradient_penalty_equals_the_reference(name):
    build_block, shapes = BLOCKS.get(name, (lambda: PatchGANDiscriminator(width=16, num_layers=1), [(1, 3, 9, 10)]))
    assert_matches_reference(perturb_weights(build_block()), [torch.randn(shapes[0])], 1e-3, second_order=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.03), (torch.float16, 0.004)])
def test_a_full_size_block_in_half_precision_equals_the_reference(dtype, tolerance):
    # Eight rows and columns are all that this attention has, so that rounding cannot change its selection.
    block = HybridPerceptionBlock(256, attention=dict(type="DPSA", keep=8))
    assert_matches_reference(block, [torch.randn(2, 256, 8, 8)], tolerance, dtype=dtype)


@pytest.mark.gpu
def test_the_first_and_last_convolutions_in_bfloat16_equal_the_reference():
    block = torch.nn.Sequential(build_same_conv(3, 64, 7, "reflect"), ToImage(build_same_conv(64, 3, 7, "reflect")))
    assert_matches_reference(block, [torch.randn(2, 3, 70, 90)], 0.01, dtype=torch.bfloat16)


def test_instance_norm_keeps_a_small_variance_under_a_large_mean():
    x = 1000 + torch.randn(1, 2, 20, 20, device=DEVICE) / 10
    actual = get_kernels().activate_normalized(x, None, None, 1e-5, 1.0, False)
    torch.testing.assert_close(actual.double(), torch.nn.functional.instance_norm(x.double()), rtol=0, atol=2e-3)


def test_attention_on_values_that_are_not_finite_stays_in_bounds_and_propagates_them():
    qkv = torch.randn(2, 4, 5, 12, device=DEVICE)
    qkv[0] = torch.nan
    out = get_kernels().attend_pruned(qkv, 2, 2, 2)
    assert out[0].isnan().all() and out[1].isfinite().all()
