"""U-GAT-IT's blocks and networks, against their equations."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from i2i_zoo.errors import UserError
from i2i_zoo.inference import Translator
from i2i_zoo.models import AdaLIN, LayerInstanceNorm, UGATITDiscriminator, UGATITGenerator, clamp_rho
from i2i_zoo.registry import MODELS
from tests.helpers import assert_same_function, make_random_images, make_test_image, perturb_weights


def compute_adalin(x, rho, scale, shift):
    instance, layer = (
        (x - x.mean(axes, keepdim=True)) / (x.var(axes, keepdim=True) + 1e-5).sqrt() for axes in [(2, 3), (1, 2, 3)]
    )
    rho = rho[:, None, None]
    return (rho * instance + (1 - rho) * layer) * scale[..., None, None] + shift[..., None, None]


def compute_cam_attention(x, cam):
    mean_weight, max_weight = cam.classifier.weight[:, :, None, None]
    return F.conv2d(torch.cat([x * mean_weight, x * max_weight], 1), cam.fuse.weight, cam.fuse.bias)


def convolve_reflected(x, conv, stride=1):
    padding = (conv.weight.shape[2] - 1) // 2
    return F.conv2d(F.pad(x, [padding] * 4, "reflect"), conv.weight, conv.bias, stride)


def randomize_rho(network):
    for name, parameter in network.named_parameters():
        if name.endswith("rho"):
            torch.nn.init.uniform_(parameter)
    return network


@pytest.mark.parametrize("seed", range(4))
def test_both_norms_equal_the_equation(seed):
    torch.manual_seed(seed)
    count, dim, height, width = torch.randint(1, 7, (4,)).tolist()
    x = (make_random_images(count, dim, height, width + 1) + 3 * torch.randn(dim, 1, 1)).requires_grad_()
    style = torch.randn(count, 2 * dim, dtype=torch.float64, requires_grad=True)
    adaptive, affine = (randomize_rho(perturb_weights(cls(dim))).double() for cls in (AdaLIN, LayerInstanceNorm))
    expected = compute_adalin(x, adaptive.rho, style[:, dim:], style[:, :dim])
    assert_same_function(adaptive(x, style), expected, [x, style, adaptive.rho])
    expected = compute_adalin(x, affine.rho, affine.weight, affine.bias)
    assert_same_function(affine(x), expected, [x, *affine.parameters()])


def test_rho_outside_its_range_acts_as_the_bound_and_keeps_its_gradient():
    norm, x = LayerInstanceNorm(3).double(), make_random_images(2, 3, 4, 5)
    norm.rho.data = torch.tensor([-0.5, 0.25, 2], dtype=torch.float64)
    unclamped = norm(x)
    assert torch.autograd.grad(unclamped.square().sum(), norm.rho)[0].all()
    clamp_rho(norm)
    assert norm.rho.tolist() == [0, 0.25, 1]
    torch.testing.assert_close(norm(x), unclamped)


def test_a_single_pixel_has_a_finite_norm():
    assert LayerInstanceNorm(1, rho=0.5)(torch.rand(2, 1, 1, 1)).tolist() == [[[[0]]]] * 2


@pytest.mark.parametrize("grid_size", [None, 3])
def test_the_generator_equals_its_equations(grid_size):
    network = UGATITGenerator(width=3, num_blocks=2, style_grid_size=grid_size)
    network = randomize_rho(perturb_weights(network, 0.1)).double()
    image = make_random_images(2, 3, 12, 12 if grid_size else 20)
    x = F.instance_norm(convolve_reflected(image, network.stem.conv)).relu()
    for stage in network.down:
        x = F.instance_norm(convolve_reflected(x, stage.conv, stride=2)).relu()
    for block in network.blocks:
        x = block(x)
    x = compute_cam_attention(x, network.cam).relu()
    first, second, third = network.style_mlp.parameters()
    pooled = x.flatten(1) if grid_size else x.mean((2, 3))
    shift, scale = (((pooled @ first.T).relu() @ second.T).relu() @ third.T).chunk(2, 1)
    for block in network.adalin_blocks:
        hidden = compute_adalin(convolve_reflected(x, block.first_conv), block.first_norm.rho, scale, shift).relu()
        x = x + compute_adalin(convolve_reflected(hidden, block.second_conv), block.second_norm.rho, scale, shift)
    for stage in network.up:
        x = convolve_reflected(F.interpolate(x, scale_factor=2), stage.conv)
        x = compute_adalin(x, stage.norm.rho, stage.norm.weight, stage.norm.bias).relu()
    expected = convolve_reflected(x, network.to_image.conv).tanh()
    assert_same_function(network(image), expected, list(network.parameters()))


def test_the_discriminator_equals_its_equations_at_its_min_size():
    network = perturb_weights(UGATITDiscriminator(width=3, num_layers=2)).double().eval()
    x = image = make_random_images(2, 3, network.min_size, 19)
    for layer, stride in zip(network.layers, (2, 2, 1), strict=True):
        x = F.leaky_relu(convolve_reflected(x, layer.conv, stride), 0.2)
    pooled = x.mean((2, 3)), F.adaptive_max_pool2d(x, 1).flatten(1)
    cam_logits = [vector @ row / row.norm() for vector, row in zip(pooled, network.cam.classifier.weight, strict=True)]
    logits = convolve_reflected(F.leaky_relu(compute_cam_attention(x, network.cam), 0.2), network.logits)
    outputs = network.compute_outputs(image)
    assert logits.shape[2] == 1
    actual = torch.cat([outputs.logits[0].flatten(1), outputs.cam_logits[0]], 1)
    assert_same_function(actual, torch.column_stack([logits.flatten(1), *cam_logits]), list(network.parameters()))


def test_the_discriminator_stores_pytorchs_initial_weights():
    weights = []
    for spectral_norm in (False, True):
        torch.manual_seed(0)
        conv = UGATITDiscriminator(width=4, spectral_norm=spectral_norm).layers[1].conv
        weights.append(conv.parametrizations.weight.original if spectral_norm else conv.weight)
    assert torch.equal(*weights)


@pytest.mark.parametrize(
    ("cfg", "count"),
    [
        (dict(type="UGATITGenerator"), 10_589_888),
        (dict(type="UGATITGenerator", style_grid_size=64), 278_959_808),
        (dict(type="UGATITDiscriminator"), 3_290_560),
        (dict(type="UGATITDiscriminator", num_layers=5), 53_130_176),
    ],
)
def test_parameter_counts_equal_those_of_the_released_networks(cfg, count):
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in MODELS.build(cfg).parameters()) == count


@pytest.mark.parametrize("grid_size", [None, 4])
def test_tiles_share_their_statistics_and_style(grid_size):
    generator = UGATITGenerator(width=4, num_blocks=1, style_grid_size=grid_size, init="kaiming")
    # The mosaic of this image is the image itself, so tiles differ from a whole pass only near their borders.
    image = np.array(make_test_image(128, 60))
    whole, tiled = (Translator(generator, tile=tile)(image).astype(float) for tile in (None, 96))
    assert whole.std() > 20 and abs(whole - tiled)[:, :60].max() <= 2


@pytest.mark.parametrize(
    ("cfg", "message"),
    [
        (dict(type="AdaLIN", dim=4, rho=1.5), "rho must be from 0 to 1, not 1.5"),
        (dict(type="UGATITGenerator", style_grid_size=0), "style_grid_size must be an integer of at least 1"),
        (dict(type="UGATITGenerator", style_grid_size=256), "style_grid_size is 256, above the limit"),
        (dict(type="UGATITDiscriminator", num_layers=12), "num_layers is 262,144, above the limit"),
    ],
)
def test_an_invalid_argument_is_named(cfg, message):
    with pytest.raises(UserError, match=message):
        MODELS.build(cfg)
