from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F

from i2i_zoo.models import GELU, HybridPerceptionBlock, InstanceNorm
from i2i_zoo.models.blocks.conv import Conv, ConvNormAct, DepthwiseConv, PointwiseConv
from i2i_zoo.models.blocks.resample import BlurDown, UpsampleConv
from i2i_zoo.models.blocks.to_image import GatedEdit
from i2i_zoo.ops.compile_state import is_compiling_for_speed
from i2i_zoo.ops.cpu.conv_gradients import ConvWithMatrixGradient
from i2i_zoo.ops.cpu.gelu import RationalGELU
from i2i_zoo.ops.dispatch import use_reference_forms
from tests.helpers import assert_same_function, perturb_weights
from tests.reference import cut as plain


def make_leaf_tensor(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def test_instance_norm_equals_torchs_to_the_second_derivative():
    x = make_leaf_tensor(2, 3, 4, 5)
    assert_same_function(InstanceNorm(3)(x), F.instance_norm(x), [x])
    assert torch.autograd.gradgradcheck(InstanceNorm(3), [x])


def test_instance_norm_keeps_a_nearly_flat_map_and_its_layout():
    x = (1 + 0.01 * torch.randn(2, 8, 64, 48)).contiguous(memory_format=torch.channels_last)
    y = InstanceNorm(8)(x)
    assert y.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(y.double(), F.instance_norm(x.double()), atol=1e-4, rtol=0)


def test_instance_norm_may_be_followed_by_an_in_place_activation():
    x = make_leaf_tensor(2, 3, 4, 5)
    layer = ConvNormAct(torch.nn.Identity(), 3, dict(type="InstanceNorm"), dict(type="ReLU", inplace=True))
    assert_same_function(layer(x), F.relu(F.instance_norm(x)), [x])


@pytest.fixture(params=["eager", "compiled", "reference"])
def each_form(request, monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: request.param == "compiled")
    with use_reference_forms() if request.param == "reference" else nullcontext():
        yield


@pytest.mark.parametrize("padding_mode", ["zeros", "reflect", "replicate"])
@pytest.mark.parametrize(("outputs", "size"), [(3, 7), (1, 5), (6, 3)])
def test_conv_equals_torchs(each_form, padding_mode, outputs, size):
    layer, x = Conv(16, outputs, size, 1, size // 2, padding_mode).double(), make_leaf_tensor(2, 16, 5, 9)
    assert_same_function(layer(x), torch.nn.Conv2d.forward(layer, x), [x, layer.weight, layer.bias])


@pytest.mark.parametrize("size", [2, 3, 5])
def test_depthwise_conv_equals_torchs(each_form, size):
    layer, x = DepthwiseConv(6, size).double(), make_leaf_tensor(2, 6, 5, 9)
    assert_same_function(layer(x), torch.nn.Conv2d.forward(layer, x), [x, layer.weight, layer.bias])


@pytest.mark.parametrize("avx2", [False, True])
def test_pointwise_conv_equals_torchs(monkeypatch, avx2):
    monkeypatch.setattr("i2i_zoo.ops.cpu.conv._IS_AVX2", avx2)
    layer, x = PointwiseConv(6, 4).double(), make_leaf_tensor(2, 6, 5, 9)
    assert_same_function(layer(x), torch.nn.Conv2d.forward(layer, x), [x, layer.weight, layer.bias])


@pytest.mark.parametrize("size", [(2, 3), (5, 8), (6, 7)])
def test_blurring_equals_its_filter_with_and_without_a_gradient(size):
    layer, x, taps = BlurDown(3).double(), make_leaf_tensor(2, 3, *size), torch.tensor([1, 2, 1]).double() / 4
    windows = F.pad(x, (1, 1, 1, 1), mode="reflect").unfold(2, 3, 2).unfold(3, 3, 2)
    assert_same_function(layer(x), windows @ taps @ taps, [x])
    torch.testing.assert_close(layer(x.detach()), windows @ taps @ taps)


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@pytest.mark.parametrize("size", [(1, 1), (4, 7)])
def test_upsample_conv_equals_upsampling_then_convolving(each_form, mode, size):
    layer, x = UpsampleConv(3, 5, mode).double(), make_leaf_tensor(2, 3, *size)
    expected = F.conv2d(F.interpolate(x, scale_factor=2, mode=mode), layer.weight, layer.bias, padding=1)
    assert_same_function(layer(x), expected, [x, layer.weight, layer.bias])


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("size", "stride", "padding"), [(3, 1, 0), (3, 2, 1), (4, 1, 1), (4, 2, 1), (7, 1, 3)])
def test_matrix_weight_gradient_equals_torchs(transposed, size, stride, padding):
    inputs = (
        make_leaf_tensor(2, 3, 9, 12),
        make_leaf_tensor(*((3, 5) if transposed else (5, 3)), size, size),
        make_leaf_tensor(5),
    )
    expected = (F.conv_transpose2d if transposed else F.conv2d)(*inputs, stride, padding)
    assert_same_function(ConvWithMatrixGradient.apply(*inputs, stride, padding, transposed), expected, inputs)


def test_rational_gelu_is_exact_to_float32():
    x = torch.cat([torch.linspace(-9, 9, 100_001), torch.tensor([-1e30, -1e3, 1e3, 1e30])]).requires_grad_()
    wide = x.detach().double().requires_grad_()
    ours, exact = RationalGELU.apply(x), F.gelu(wide)
    torch.testing.assert_close(ours.double(), exact, atol=1.5e-6, rtol=3e-7)
    slopes = torch.autograd.grad(ours.sum(), x)[0].double(), torch.autograd.grad(exact.sum(), wide)[0]
    torch.testing.assert_close(*slopes, atol=6e-7, rtol=0)


class SelfEdit(GatedEdit):
    def __init__(self):
        super().__init__(32, 32, "reflect")

    def to(self, dtype):
        """Its weights stay in float32."""
        return self

    def forward(self, x):
        return super().forward(x, x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "build",
    [lambda: InstanceNorm(32), GELU, lambda: UpsampleConv(32, 40, "nearest"), SelfEdit, lambda: DepthwiseConv(32)],
)
def test_hand_written_gradients_survive_tracing(build, dtype):
    torch.compiler.reset()
    layer, x = build().to(dtype), torch.randn(2, 32, 48, 44, dtype=dtype, requires_grad=True)
    outputs = layer(x), torch.compile(layer, backend="aot_eager", fullgraph=True)(x)
    direction = torch.randn_like(outputs[0])
    gradients = (torch.autograd.grad(y, [x, *layer.parameters()], direction) for y in outputs)
    for expected, traced in zip(*gradients, strict=True):
        assert (traced - expected).norm() < 0.01 * expected.norm()


def test_compiling_is_told_from_exporting():
    class Marker(torch.nn.Module):
        def forward(self, x):
            return x + int(is_compiling_for_speed())

    forms = [Marker(), torch.compile(Marker(), backend="eager")]
    forms += [torch.export.export(Marker(), (torch.ones(1),), strict=strict).module() for strict in (False, True)]
    assert [form(torch.zeros(1)).item() for form in forms] == [0, 1, 0, 0]


def test_hybrid_block_equals_the_plain_one(each_form):
    block, x = perturb_weights(HybridPerceptionBlock(32)).double(), make_leaf_tensor(2, 32, 5, 9)
    weights = {f"b.{name}": value for name, value in block.named_parameters()}
    assert_same_function(block(x), plain.hybrid_block(weights, "b", x), [x, *block.parameters()])
    with torch.no_grad():
        torch.testing.assert_close(block(x), plain.hybrid_block(weights, "b", x))


@pytest.mark.parametrize("absent", ["attention", "local"])
def test_an_absent_branch_equals_a_silenced_one(absent):
    whole, x = perturb_weights(HybridPerceptionBlock(16)).double(), make_leaf_tensor(2, 16, 5, 6)
    silenced, kept = (slice(16, 32), slice(0, 16)) if absent == "attention" else (slice(0, 16), slice(16, 32))
    whole.fuse.weight.data[:, silenced] = 0
    state = {name: value for name, value in whole.state_dict().items() if absent not in name}
    block = HybridPerceptionBlock(16, **{absent: None}).double()
    block.load_state_dict({**state, "fuse.weight": state["fuse.weight"][:, kept]})
    torch.testing.assert_close(block(x), whole(x))


def test_without_branches_or_skip_only_the_ffn_is_left():
    block, x = HybridPerceptionBlock(16, attention=None, local=None, ffn_skip=False), torch.randn(2, 16, 3, 4)
    assert torch.equal(block(x), block.ffn(x))
