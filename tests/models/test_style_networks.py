"""The parts of MUNIT, UNIT, I2ISA and DRIT++."""

import pytest
import torch
import torch.nn.functional as F

from i2i_zoo.analysis.cost import count_macs, count_parameters
from i2i_zoo.models import (
    Condition,
    ContentDiscriminator,
    ConvStyleEncoder,
    DRITGenerator,
    MUNITGenerator,
    SAGANAttention,
    SpatialLayerNorm,
    VariationalStyleEncoder,
)
from i2i_zoo.models.blocks import attention
from i2i_zoo.models.blocks.code_injection import FeatureWiseBlock
from i2i_zoo.ops.norm import compute_instance_statistics
from i2i_zoo.ops.upsampled_conv import convolve_upsampled_5x5
from tests.helpers import assert_same_function, make_random_images, perturb_weights


def convolve_reflected(conv, x, padding):
    return F.conv2d(F.pad(x, [padding] * 4, "reflect"), conv.weight, conv.bias, conv.stride)


@pytest.mark.parametrize("seed", range(8))
def test_the_upsampled_convolution_equals_its_definition(seed):
    torch.manual_seed(seed)
    # Sizes on both sides of the threshold of the tuned form.
    x = make_random_images(1 + seed % 3, 5, *torch.randint(2 if seed < 3 else 12, 19, (2,)).tolist())
    inputs = [t.requires_grad_() for t in (x, make_random_images(3, 5, 5, 5), make_random_images(3))]
    mode = "zeros" if seed == 7 else "reflect"
    padded = F.pad(F.interpolate(x, scale_factor=2), [2] * 4, mode.replace("zeros", "constant"))
    assert_same_function(convolve_upsampled_5x5(*inputs, mode), F.conv2d(padded, *inputs[1:]), inputs)


@pytest.mark.parametrize("statistics_fn", [None, compute_instance_statistics])
@pytest.mark.parametrize("munit_variant", [False, True])
def test_the_layer_norm_follows_its_equation(munit_variant, statistics_fn):
    norm = perturb_weights(SpatialLayerNorm(5, eps=0.1, munit_variant=munit_variant)).double()
    norm.statistics_fn, x = statistics_fn, make_random_images(2, 5, 3, 7).requires_grad_()
    if munit_variant:
        normalized = (x - x.mean((1, 2, 3), keepdim=True)) / (x.std((1, 2, 3), keepdim=True) + 0.1)
    else:
        normalized = F.layer_norm(x, x.shape[1:], eps=0.1)
    expected = normalized * norm.weight[:, None, None] + norm.bias[:, None, None]
    assert_same_function(norm(x), expected, [x, *norm.parameters()])


def test_the_layer_norm_of_a_constant_map_has_a_finite_gradient():
    x = torch.ones(1, 2, 3, 3, requires_grad=True)
    assert torch.autograd.grad(SpatialLayerNorm(2, munit_variant=True)(x).sum(), x)[0].isfinite().all()


@pytest.mark.parametrize("max_keys", [4096, 0], ids=["narrow_keys", "padded_keys"])
def test_sagan_attention_follows_its_equation(monkeypatch, max_keys):
    monkeypatch.setattr(attention, "_MAX_KEYS_TO_STORE_LOGITS", max_keys)
    block, x = SAGANAttention(24).double(), make_random_images(2, 24, 9, 11).requires_grad_()
    assert block(x).equal(x) and block.key.out_features == 3
    perturb_weights(block)
    tokens = x.flatten(2).mT
    output = (block.query(tokens) @ block.key(tokens).mT).softmax(2) @ block.value(tokens)
    assert_same_function(block(x), x + block.gate * output.mT.reshape(x.shape), [x, *block.parameters()])


def test_the_feature_wise_block_equals_an_mlp_over_the_concatenated_code():
    block = FeatureWiseBlock(5, "reflect", dict(type="ReLU")).double()
    x, code = make_random_images(2, 5, 4, 7).requires_grad_(), make_random_images(2, 5).requires_grad_()
    y = x
    for half in (block.first, block.second):
        y = torch.cat(
            [F.instance_norm(convolve_reflected(half.spatial.conv, y, 1)), code[..., None, None].expand_as(x)], 1
        )
        weight = torch.cat([half.from_features.weight, half.from_code.weight[..., None, None]], 1)
        y = half.output.conv(F.conv2d(y, weight, half.from_features.bias).relu()).relu()
    assert_same_function(block(x, code), x + y, [x, code])


@pytest.mark.parametrize("encoder_class", [ConvStyleEncoder, VariationalStyleEncoder])
def test_a_style_encoder_takes_any_size_and_is_deterministic(encoder_class):
    encoder, color = encoder_class(5, 3, width=2, init="kaiming").double(), make_random_images(2, 5, 1, 1)
    expected = encoder(color.expand(-1, -1, 32, 48), return_distribution=True).mean
    assert expected.shape == (2, 3) and not torch.allclose(*expected)
    for size in [(1, 1), (3, 40), (17, 31)]:
        torch.testing.assert_close(encoder(color.expand(-1, -1, *size)), expected)


def test_the_content_discriminator_pads_only_a_map_that_is_too_small():
    network, x = ContentDiscriminator(3, init="kaiming").double(), make_random_images(2, 3, 53, 61)
    y = x
    for layer, padding in zip(network.layers, (1, 1, 1, 0), strict=True):
        y = F.leaky_relu(convolve_reflected(layer.conv, y, padding), 0.01)
    torch.testing.assert_close(network(x), [network.logit_head(y)])
    torch.testing.assert_close(network(x[..., :2, :1]), network(F.pad(x[..., :2, :1], (0, 4, 0, 3))))


@pytest.mark.parametrize("input_skip", [True, "gated"])
@pytest.mark.parametrize("conditioning", ["concat", "feature_wise"])
def test_drits_generator_starts_as_the_identity_with_an_input_skip(conditioning, input_skip):
    generator = DRITGenerator(conditioning, width=2, num_blocks=2, input_skip=input_skip).double()
    image = 0.9 * make_random_images(2, 3, 8, 12)
    torch.testing.assert_close(generator(image, condition=Condition(make_random_images(2, 8))), image)


def test_the_costs_equal_those_in_table_3_of_ittr():
    with torch.device("meta"):
        unit, encoder = MUNITGenerator(style_dim=0), ConvStyleEncoder()
        i2isa = MUNITGenerator(attention=dict(type="SAGANAttention"))
        assert count_macs(unit, 256).layers == pytest.approx(71.1e9, rel=0.002)
        assert count_macs(i2isa, 256).attention == 4096**2 * (32 + 256)
    assert round(count_parameters(unit) / 1e6, 1) == 11.1
    assert round((count_parameters(i2isa) + count_parameters(encoder)) / 1e6, 1) == 15.1
