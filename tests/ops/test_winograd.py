import pytest
import torch
import torch.nn.functional as F

from i2i_zoo.models.blocks.conv import build_same_conv
from i2i_zoo.ops.cpu import conv, winograd
from tests.helpers import assert_same_function, needs_compiler


@pytest.mark.parametrize("seed", range(12))
def test_winograd_equals_the_direct_convolution(monkeypatch, seed):
    monkeypatch.setattr(winograd, "_compile_function", lambda function: function)
    torch.manual_seed(seed)
    padding, (batch, rows, columns, inputs, outputs) = seed % 3, torch.randint(1, 5, (5,)).tolist()
    x = torch.randn(batch, 2 * rows + 2, 2 * columns + 2, inputs, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(outputs, 3, 3, inputs, dtype=torch.float64, requires_grad=seed < 9)
    expected = F.conv2d(x.movedim(3, 1), weight.movedim(3, 1), padding=padding).movedim(1, 3)
    assert_same_function(winograd.convolve_winograd(x, weight, padding), expected, [x, weight] if seed < 9 else [x])


@pytest.mark.parametrize(
    ("shape", "is_used"), [((2, 256, 32, 32), True), ((2, 256, 33, 32), False), ((1, 256, 8, 8), False)]
)
@pytest.mark.slow
@needs_compiler
def test_a_wide_conv_uses_winograd_when_compiled_and_stays_within_a_percent_of_float32(monkeypatch, shape, is_used):
    monkeypatch.setattr(conv, "_HAS_AMX", False)
    torch.compiler.reset()
    winograd._compile_function.cache_clear()
    layer, x = build_same_conv(256, 256, 3, "reflect"), torch.randn(shape).relu().requires_grad_()
    with torch.autocast("cpu"):
        half = torch.compile(layer, backend="aot_eager", fullgraph=True)(x)
    direction = torch.randn(shape)
    actual, expected = ([y, *torch.autograd.grad(y, [x, *layer.parameters()], direction)] for y in (half, layer(x)))
    assert winograd._compile_function.cache_info().currsize == 2 * is_used
    assert max((a - b).norm() / b.norm() for a, b in zip(actual, expected, strict=True)) < 0.01
