"""UNetGenerator, plain and on timm encoders, and timm's blocks as body blocks."""

from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from einops import rearrange

from i2i_zoo import Translator
from i2i_zoo.errors import UserError
from i2i_zoo.models import ITTRGenerator, TimmBlock, UNetGenerator
from i2i_zoo.runtime.tiling import translate_in_tiles
from i2i_zoo.structures.pixels import denormalize_pixels, normalize_pixels
from tests.helpers import METHODS, MethodHarness, make_random_images, make_test_image, perturb_weights, train_small


def run_pix2pix_unet(weights, x, level, level_count):
    """The recursive form of the paper's network, from the input of `level` to the input of its up-convolution."""

    def apply_layer(convolve, name, x, normalize):
        x = convolve(x, weights[f"{name}.conv.weight"], weights[f"{name}.conv.bias"], stride=2, padding=1)
        return F.instance_norm(x) if normalize else x

    is_outermost, is_innermost = level == 0, level == level_count - 1
    y = x if is_outermost else F.leaky_relu(x, 0.2)
    y = apply_layer(F.conv2d, f"down.{level}", y, not (is_outermost or is_innermost))
    y = y if is_innermost else run_pix2pix_unet(weights, y, level + 1, level_count)
    name = "to_image" if is_outermost else f"up.{level_count - 1 - level}"
    y = apply_layer(F.conv_transpose2d, name, y.relu(), not is_outermost)
    return y.tanh() if is_outermost else torch.cat([x, y], dim=1)


def test_the_plain_unet_equals_pix2pixs_and_has_its_size():
    generator, x = perturb_weights(UNetGenerator(width=2, num_layers=5)).double(), make_random_images(2, 3, 32, 64)
    torch.testing.assert_close(generator(x), run_pix2pix_unet(generator.state_dict(), x, 0, 5))
    with torch.device("meta"):
        assert round(sum(parameter.numel() for parameter in UNetGenerator().parameters()) / 1e6, 1) == 54.4


def test_dropout_applies_to_pix2pixs_three_stages_in_training_only():
    generator, x = UNetGenerator(width=1, dropout=0.5), torch.rand(1, 3, 256, 256)
    assert generator.dropout_stages == (1, 2, 3)
    assert not generator(x).equal(generator(x))
    assert generator.eval()(x).equal(generator(x))


@pytest.mark.parametrize(
    ("encoder", "kwargs"),
    [
        (None, dict(num_layers=3, upsample="bilinear", input_skip=True)),
        (None, dict(num_layers=3, input_skip="gated")),
        ("test_resnet", dict(input_skip="gated")),
        ("test_convnext", dict(input_skip=True, upsample="transposed")),
        ("test_vit", dict(input_skip=True, encoder_layers=[1, 3])),
        # Channels-last feature maps, a fixed input size, a patch size of 14, and unpadded convolutions.
        ("test_mambaout", dict(input_skip=True)),
        ("test_maxvit", dict(input_skip=True, num_layers=3)),
        ("eva02_tiny_patch14_224", dict(input_skip=True, num_layers=1)),
        ("inception_v3", dict(input_skip=True, num_layers=2)),
    ],
)
def test_any_encoder_has_valid_taps_and_starts_as_the_identity_at_any_size(encoder, kwargs):
    generator = UNetGenerator(
        encoder, encoder_pretrained=False, width=4, in_channels=5, out_channels=5, **kwargs
    ).eval()
    for size in [(3, 5), (37, 70)]:
        image = torch.rand(1, 5, *size) - 0.5
        torch.testing.assert_close(generator.translate(image).image, image)
    taps = generator.features(generator.pad_to_valid_size(image), list(generator.tap_channels))
    assert [tap.shape[1] for tap in taps] == list(generator.tap_channels.values())


@pytest.mark.parametrize("encoder", [None, "test_resnet"])
@pytest.mark.parametrize("method", METHODS)
def test_every_method_trains_a_unet_with_noise_and_the_focus_head(method, encoder):
    generator = dict(_delete_=True, type="UNetGenerator", width=4, num_layers=2, noise_dim=3)
    generator |= dict(encoder=encoder, encoder_pretrained=False) if encoder else {}
    overrides = {"model.generator": generator, "model.focus_loss": dict(type="FocusLoss"), "model.channels": 4}
    harness = MethodHarness(METHODS[method], **overrides)
    losses = harness.step()
    assert "focus" in losses and torch.stack(list(losses.values())).isfinite().all()
    weight_names = [name for name, _ in harness.model.generators.named_parameters("generators") if "weight" in name]
    assert [name for name in weight_names if not harness.gradients[name].any()] == []


@pytest.mark.parametrize("freeze_encoder", [True, False])
def test_a_pretrained_encoder_keeps_its_weights_and_restores_without_its_file(data_root, freeze_encoder):
    pretrained = perturb_weights(timm.create_model("test_resnet"), 0.05).state_dict()
    torch.save(pretrained, "encoder.pth")
    generator = dict(_delete_=True, type="UNetGenerator", width=4, num_layers=2, encoder="test_resnet")
    generator |= dict(encoder_weights="encoder.pth", freeze_encoder=freeze_encoder)
    runner = train_small(METHODS["cut"], data_root, **{"model.generator": generator, "val_dataloader": None})
    Path("encoder.pth").unlink()
    restored = Translator.from_checkpoint("run").members[0]
    torch.testing.assert_close(restored.state_dict(), runner.model.generator.state_dict(), rtol=0, atol=0)
    network = restored.encoder.network
    changed_names = {name for name, value in network.state_dict().items() if not value.equal(pretrained[name])}
    assert changed_names == (set() if freeze_encoder else {name for name, _ in network.named_parameters()})
    # Three Adam steps move no weight by more than about three times the learning rate.
    assert all((value - pretrained[name]).abs().max() < 1e-3 for name, value in network.named_parameters())


@pytest.mark.parametrize("encoder", [None, "test_resnet"])
@torch.no_grad()
def test_tiles_overlap_and_match_a_single_pass(encoder):
    generator = UNetGenerator(encoder, None, False, width=4, num_layers=4, init="kaiming").eval()
    pixels = torch.from_numpy(np.array(make_test_image(128, 96))).permute(2, 0, 1)
    tile_sizes = []

    def translate_tile(tile):
        tile_sizes.append(tile.shape[1:].numel())
        return generator.translate(normalize_pixels(tile)[None]).image[0]

    # A quarter of this tile is less than `size_multiple`.
    translate_in_tiles(generator, translate_tile, pixels, 48)
    assert sum(tile_sizes[1:]) > 1.5 * pixels[0].numel()
    tiled = translate_in_tiles(generator, translate_tile, pixels, 96)
    assert (tiled.float() - denormalize_pixels(translate_tile(pixels))).abs().mean() < 4


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        (dict(encoder="resnet-18"), "Did you mean 'resnet18'"),
        (dict(freeze_encoder=True), "need `encoder`"),
        (dict(num_layers=1), "at least 2"),
        (dict(num_layers=3, dropout=0.5), "downsamples by 64 or more"),
        (dict(encoder="test_resnet", num_layers=9), "cannot be an encoder with the levels"),
        (dict(encoder="test_resnet", encoder_layers=["layer1"]), "a list of level indices"),
        (dict(encoder="test_resnet", encoder_layers=[0], num_layers=2), "not both"),
        (dict(encoder="test_resnet", encoder_weights="a.pth"), "only with encoder_pretrained=True"),
        (dict(encoder="test_resnet", encoder_weights="a.pth", encoder_pretrained=True), "'a.pth' does not exist"),
        (dict(num_layers=5), "multiples of 32 .* smaller model.generator.num_layers"),
    ],
)
def test_invalid_unet_arguments_raise_user_error(kwargs, message):
    with pytest.raises(UserError, match=message):
        UNetGenerator(**{"width": 2, "encoder_pretrained": False, **kwargs}).check_size(48, 48)


@pytest.mark.parametrize("dim", [8, 10])
@pytest.mark.parametrize(
    ("name", "kwargs", "layout"),
    [
        ("convnext.ConvNeXtBlock", {}, "b c h w"),
        ("resnet.BasicBlock", {}, "b c h w"),
        ("vision_transformer.Block", dict(num_heads=2), "b (h w) c"),
        ("mambaout.GatedConvBlock", {}, "b h w c"),
    ],
)
def test_a_timm_block_receives_its_own_layout(name, kwargs, layout, dim):
    block, x = perturb_weights(TimmBlock(dim, name, **kwargs)), torch.randn(2, dim, dim, dim)
    assert block.training
    expected = block.block(rearrange(x, f"b c h w -> {layout}"))
    torch.testing.assert_close(rearrange(block(x), f"b c h w -> {layout}"), expected)


def test_a_timm_block_trains_as_a_body_block_from_a_config():
    block = dict(type="TimmBlock", name="vision_transformer.Block", num_heads=2)
    harness = MethodHarness("ittr/ittr-cut_horse2zebra", **{"model.generator.block": block})
    harness.step()
    assert harness.gradients["generators.0.blocks.0.block.attn.qkv.weight"].any()


@pytest.mark.parametrize(
    ("block", "message"),
    [
        (dict(name="ConvNeXtBlock"), "Did you mean '.*ConvNeXtBlock'"),
        (dict(name="resnet.ResNet"), "Unknown timm block"),
        (dict(name="vision_transformer.Block"), "'num_heads'"),
        (dict(name="vision_transformer.Block", num_heads=3), "cannot be built with"),
        (dict(kernel=3), "Did you mean 'kernel_size'"),
        (dict(stride=2), "to the same shape"),
    ],
)
def test_an_invalid_timm_block_raises_user_error(block, message):
    with pytest.raises(UserError, match=message):
        ITTRGenerator(width=2, num_blocks=1, block=dict(type="TimmBlock", **block))
