"""Conversion, from files with the official code's names and layouts."""

import re
import shlex
from pathlib import Path

import pytest
import torch
from torch import nn

from i2i_zoo import Translator
from i2i_zoo.models import CouncilGenerator
from tests.helpers import load_checkpoint_weights, perturb_weights
from tests.reference import council
from tests.reference import cut as plain


class FixedFilter(nn.Module):
    def __init__(self, channels, size, function):
        super().__init__()
        self.register_buffer("filt", torch.ones(channels, 1, size, size))
        self.forward = function


class Block(nn.Module):
    def __init__(self, dim, dropout, norm, bias, reflect):
        super().__init__()
        first, second = (
            [*[nn.ReflectionPad2d(1)] * reflect, nn.Conv2d(dim, dim, 3, 1, 0 if reflect else 1, bias=bias), norm(dim)]
            for _ in range(2)
        )
        self.conv_block = nn.Sequential(*first, nn.ReLU(), *[nn.Dropout()] * dropout, *second)

    def forward(self, x):
        return x + self.conv_block(x)


def build_official_resnet(
    channels=(3, 3), blocks=6, blur=False, bilinear=False, dropout=False, norm=nn.InstanceNorm2d, reflect=True
):
    bias = norm is nn.InstanceNorm2d
    layers = [nn.ReflectionPad2d(3), nn.Conv2d(channels[0], 4, 7, bias=bias), norm(4), nn.ReLU()]
    for dim in (8, 16):
        layers += [nn.Conv2d(dim // 2, dim, 3, 1 if blur else 2, 1, bias=bias), norm(dim), nn.ReLU()]
        layers += [FixedFilter(dim, 3, plain.blur_down)] * blur
    layers += [Block(16, dropout, norm, bias, reflect) for _ in range(blocks)]
    for dim in (8, 4):
        layers += [FixedFilter(2 * dim, 4, nn.Upsample(scale_factor=2, mode="bilinear").forward)] * bilinear
        conv = nn.Conv2d(2 * dim, dim, 3, 1, 1) if bilinear else nn.ConvTranspose2d(2 * dim, dim, 3, 2, 1, 1, bias=bias)
        layers += [conv, norm(dim), nn.ReLU()]
    return randomize_norms(nn.Sequential(*layers, nn.ReflectionPad2d(3), nn.Conv2d(4, channels[1], 7), nn.Tanh()))


class UNetLevel(nn.Module):
    """The levels of a U-Net from `depth` inwards. Each is nested in the `model` of the previous one."""

    def __init__(self, norm, channels=(3, 3), level_count=7, depth=0):
        super().__init__()
        bias, outer, inner = norm is nn.InstanceNorm2d, 2 * min(2**depth // 2, 8), 2 * min(2**depth, 8)
        is_innermost, self.is_outermost = depth == level_count - 1, depth == 0
        down = nn.Conv2d(outer or channels[0], inner, 4, 2, 1, bias=bias)
        up = nn.ConvTranspose2d(inner * (2 - is_innermost), outer or channels[1], 4, 2, 1, bias=bias or not depth)
        if is_innermost:
            layers = nn.LeakyReLU(0.2), down, nn.ReLU(), up, norm(outer)
        elif self.is_outermost:
            layers = down, UNetLevel(norm, channels, level_count, 1), nn.ReLU(), up, nn.Tanh()
        else:
            nested = UNetLevel(norm, channels, level_count, depth + 1)
            layers = nn.LeakyReLU(0.2), down, norm(inner), nested, nn.ReLU(), up, norm(outer)
        self.model = nn.Sequential(*layers)

    def forward(self, x):
        return self.model(x) if self.is_outermost else torch.cat([x, self.model(x)], dim=1)


def randomize_norms(network):
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
                nn.init.uniform_(tensor, 0.5, 1)
    return network.eval()


def save_legacy_file(network, name, prefix="model.", **extra):
    torch.save(
        dict(reversed(network.state_dict(prefix=prefix).items())) | extra, name, _use_new_zipfile_serialization=False
    )


def assert_same_output(network, generator, size=(24, 36), image_count=2):
    x = torch.rand(image_count, generator.in_channels, *size) * 2 - 1
    torch.testing.assert_close(generator(x), network(x), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "kwargs",
    [
        {},
        dict(blur=True, bilinear=True, blocks=9),
        dict(blur=True),
        dict(bilinear=True),
        dict(dropout=True, channels=(1, 3)),
        dict(norm=nn.BatchNorm2d, dropout=True),
        dict(norm=nn.Identity, blur=True),
        dict(reflect=False),
    ],
)
def test_every_resnet_variant_converts(run_cli, kwargs):
    save_legacy_file(
        network := build_official_resnet(**kwargs),
        "latest_net_G.pth",
        "module.model.",
        **({} if "norm" in kwargs else {"model.2.running_var": torch.ones(4)}),
    )
    run_cli("convert", "latest_net_G.pth", "model.pth")
    translator = Translator.from_checkpoint("model.pth")
    assert translator.size == 256
    assert_same_output(network, translator.members[0])


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, nn.InstanceNorm2d, nn.Identity])
def test_every_unet_converts(run_cli, norm):
    save_legacy_file(network := randomize_norms(UNetLevel(norm, channels=(1, 3))), "latest_net_G.pth")
    printed = run_cli("convert", "latest_net_G.pth", "model.pth")
    assert ("--image-statistics" in printed) == (norm is nn.BatchNorm2d)
    assert_same_output(network, Translator.from_checkpoint("model.pth").members[0], (128, 256))


def test_image_statistics_equal_training_mode_at_batch_size_1(run_cli, run_cli_expect_error):
    save_legacy_file(network := randomize_norms(UNetLevel(nn.BatchNorm2d)), "batch_norm.pth")
    run_cli("convert", "batch_norm.pth", "model.pth", "--image-statistics")
    assert_same_output(network.train(), Translator.from_checkpoint("model.pth").members[0], (128, 256), image_count=1)
    save_legacy_file(build_official_resnet(), "instance_norm.pth")
    assert "is for batch norm" in run_cli_expect_error("convert", "instance_norm.pth", "out.pth", "--image-statistics")


def test_both_cyclegan_generators_convert_and_the_printed_command_fine_tunes_them(
    run_cli, run_cli_expect_error, data_root
):
    forward_network, reverse_network = build_official_resnet(blocks=2), build_official_resnet(blocks=2)
    save_legacy_file(forward_network, "latest_net_G_A.pth")
    save_legacy_file(reverse_network, "latest_net_G_B.pth")
    printed = run_cli("convert", "latest_net_G_B.pth", "latest_net_G_A.pth", "my model.pth", "--image-size", 24)
    for direction, network in dict(AtoB=forward_network, BtoA=reverse_network).items():
        assert_same_output(network, Translator.from_checkpoint("my model.pth", direction=direction).members[0])
    command = shlex.split(printed.splitlines()[-1].replace("DIR", str(data_root)))[1:]
    command += [
        "optim_wrapper.generator.optimizer.lr=0.0",
        "model.discriminator.width=4",
        "--no-validate",
        "--max-iters",
        1,
    ]
    assert "'width': 4" in run_cli_expect_error(*command, "--cfg-options", "model.generator.width=8")
    run_cli(*command, "--work-dir", "run")
    assert load_checkpoint_weights("run")["generators.1.stem.conv.weight"].equal(reverse_network[1].weight)


OFFICIAL_NAMES = [
    (r"stem", "enc_content.model.0"),
    (r"down\.(\d)", lambda m: f"enc_content.model.{int(m[1]) + 1}"),
    (r"blocks\.(\d)\.(\w+)", lambda m: f"enc_content.model.3.model.{m[1]}.model.{int(m[2] == 'second')}"),
    (r"up\.(\d)\.(first|second)", lambda m: f"dec.model.0.model.{m[1]}.model.{int(m[2] == 'second')}"),
    (r"up\.(\d)", lambda m: f"dec.model.{[2, 3, 5, 6, 7, 8][int(m[1]) - 2]}"),
    (r"to_image", "dec.model.9"),
    (r"mapping\.hidden\.(\d)", lambda m: f"mlp.model.{int(m[1]) // 2}.fc"),
    (r"mapping\.styles", "mlp.model.2.fc"),
]


def test_council_members_convert(run_cli):
    states = []
    for member in range(2):
        kwargs = dict(width=4, num_blocks=2, noise_dim=7, mapping_width=9, focus=dict(type="FocusHead", num_masks=2))
        states.append(state := perturb_weights(CouncilGenerator(**kwargs), 0.1).state_dict())
        for pattern, official in OFFICIAL_NAMES:
            state = {re.sub(f"^{pattern}", official, name): value for name, value in state.items()}
        unused = {"enc_style.model.0.conv.weight": torch.ones(2), "dec.model.2.norm.running_mean": torch.ones(8)}
        torch.save(dict(b2a=dict(sorted((state | unused).items()))), f"b2a_gen_{member}_01000000.pt")
    run_cli("convert", *sorted(Path().glob("*.pt")), "council.safetensors")
    x, z = torch.rand(2, 3, 16, 24), torch.randn(2, 7)
    for state, generator in zip(states, Translator.from_checkpoint("council.safetensors").members, strict=True):
        expected = council.generator({f"g.{name}": value for name, value in state.items()}, "g", x, z)[0]
        torch.testing.assert_close(generator(x, z), expected, atol=1e-4, rtol=0)


def test_a_refusal_names_the_file_and_the_cause(run_cli_expect_error, trained_run):
    resnet, weight = build_official_resnet(blocks=1).state_dict(prefix="model."), torch.ones(4, 3, 7, 7)
    causes = {
        "a list, not a state dict": [1, 2],
        "entry 'optimizer' is a dict": dict(optimizer={}),
        "no weights": {},
        "a discriminator": {"model.0.weight": torch.ones(4, 3, 4, 4)},
        "projection head": {"mlp_0.0.weight": torch.ones(4, 3)},
        "StyleGAN2": {"encoder.convs.1.0.weight": weight},
        "without reflection padding": {"model.0.weight": weight},
        "no residual blocks": {"model.1.weight": weight},
        "two downsampling stages": {"enc_content.model.0.conv.weight": weight},
        "first layer, 'conv1' with a weight of shape [4, 3, 7, 7]": {"conv1.weight": weight},
        "layer 'model.30' has weight_orig but no weight": resnet | {"model.30.weight_orig": weight},
        "9 layers with weights, but the nearest CycleGANGenerator has 8": resnet | {"model.30.weight": weight},
        "model.4.weight is [4, 3, 7, 7], but the nearest": resnet | {"model.4.weight": weight},
    }
    for cause, contents in causes.items():
        torch.save(contents, "weights.pth")
        message = run_cli_expect_error("convert", "weights.pth", "out.pth")
        assert "'weights.pth' is not a generator that can be converted" in message and cause in message
    assert "already an i2i_zoo checkpoint" in run_cli_expect_error("convert", trained_run / "best.pth", "out.pth")
    assert not Path("out.pth").exists()


def test_mismatched_files_are_refused(run_cli_expect_error):
    save_legacy_file(build_official_resnet(), "a.pth")
    save_legacy_file(build_official_resnet(), "b.pth")
    save_legacy_file(build_official_resnet(blocks=2), "short.pth")
    assert "different generators" in run_cli_expect_error("convert", "a.pth", "short.pth", "out.pth")
    assert "Give one generator" in run_cli_expect_error("convert", "a.pth", "b.pth", "out.pth")
    assert "'b.pth' exists" in run_cli_expect_error("convert", "a.pth", "b.pth")
    assert "convert`" in run_cli_expect_error("export", "a.pth", "out.onnx")
    assert not list(Path().glob("out*"))
