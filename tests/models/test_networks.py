import pytest
import torch
from torch import nn

from i2i_zoo.errors import UserError
from i2i_zoo.models import CouncilGenerator, ITTRGenerator, PatchGANDiscriminator, ResNetGenerator
from i2i_zoo.models.blocks.to_image import GatedEdit
from i2i_zoo.registry import MODELS
from tests.helpers import make_random_images, perturb_weights
from tests.reference import council
from tests.reference import cut as reference

GENERATORS = [ITTRGenerator, ResNetGenerator]


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("ITTRGenerator", 8_541_955),
        ("ResNetGenerator", 11_378_179),
        ("PatchGANDiscriminator", 2_764_737),
        ("CouncilGenerator", 14_624_908),
        ("MultiScaleDiscriminator", 5_514_114),
        ("CouncilDiscriminator", 6_040_194),
        ("CycleGANGenerator", 11_378_179),
        ("CycleGANDiscriminator", 2_764_737),
    ],
)
def test_defaults_have_the_published_size(name, count):
    assert sum(p.numel() for p in MODELS.build(dict(type=name)).parameters()) == count


def test_default_init_is_cuts():
    conv = ResNetGenerator().blocks[3].first.conv
    assert conv.weight.std().item() == pytest.approx(0.02 * (2 / (2 * 256 * 9)) ** 0.5, rel=0.01)
    assert not conv.bias.any()


@pytest.mark.parametrize("generator_class", GENERATORS)
def test_generator_and_its_taps_equal_the_reference(generator_class):
    generator = perturb_weights(generator_class(width=8, num_blocks=3), 0.1).double()
    x = torch.rand(2, 3, 20, 36, dtype=torch.float64)
    expected = list(reference.generator(generator.state_dict(prefix="generators.0."), x))
    torch.testing.assert_close(generator.features(x, [*generator.default_taps, "output"]), expected)
    assert [generator.tap_channels[tap] for tap in generator.default_taps] == [tap.shape[1] for tap in expected[:-1]]


@pytest.mark.parametrize("name", ["ITTRGenerator", "ResNetGenerator", "CycleGANGenerator", "CouncilGenerator"])
@pytest.mark.parametrize("num_downsamples", [1, 3])
def test_any_depth_and_channel_count_accepts_its_min_size(name, num_downsamples):
    cfg = dict(type=name, width=4, num_blocks=1, num_downsamples=num_downsamples, in_channels=5, out_channels=2)
    generator = MODELS.build(cfg)
    side = generator.min_size
    output, _, taps = generator.run(torch.rand(2, 5, side, side), taps=list(generator.tap_channels))
    assert output.shape == (2, 2, side, side) and taps[-1].shape[2] == side // 2**num_downsamples
    assert [tap.shape[1] for tap in taps] == list(generator.tap_channels.values())


def test_features_stop_at_the_last_tap():
    generator, executed_blocks = ITTRGenerator(width=4), []
    for number, block in enumerate(generator.blocks, 1):
        block.register_forward_hook(lambda *_, number=number: executed_blocks.append(number))
    generator.features(torch.rand(1, 3, 8, 8), generator.default_taps)
    assert executed_blocks == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("generator_class", [*GENERATORS, CouncilGenerator])
@pytest.mark.parametrize("skip", [True, "gated"])
@pytest.mark.parametrize("init", ["normal", None])
def test_input_skip_starts_as_the_identity(generator_class, skip, init):
    x = torch.linspace(-1, 1, 3 * 8 * 12).view(1, 3, 8, 12)
    torch.testing.assert_close(
        generator_class(width=4, num_blocks=1, input_skip=skip, init=init)(x), x, atol=0.5 / 127.5, rtol=0
    )


def test_a_gated_edit_attenuates_adds_and_clips():
    layer, x, base = (
        perturb_weights(GatedEdit(5, 3, "zeros")).double(),
        make_random_images(2, 5, 4, 7),
        make_random_images(2, 3, 4, 7),
    )
    raw = nn.functional.conv2d(x, layer.conv.weight, layer.conv.bias, padding=1)
    expected = (base - raw[:, 3:] * base + raw[:, :3]).clamp(-1, 1)
    assert 0.1 < (expected.abs() == 1).double().mean() < 0.9
    torch.testing.assert_close(layer(x, base), expected)


@pytest.mark.parametrize(("direction", "gradient_mask"), [(1.0, [0, 1, 1, 1, 1]), (-1.0, [1, 1, 1, 1, 0])])
def test_a_clipped_pixel_gets_only_a_gradient_towards_the_valid_range(direction, gradient_mask):
    layer, base = GatedEdit(1, 1, "zeros"), torch.tensor([-2, -1, 0.5, 1, 2]).view(1, 1, 1, 5).requires_grad_()
    nn.init.zeros_(layer.conv.bias)
    (direction * layer(torch.zeros_like(base), base)).sum().backward()
    assert base.grad.flatten().tolist() == [direction * each for each in gradient_mask]


@pytest.mark.parametrize("generator_class", GENERATORS)
@pytest.mark.parametrize("size", [(1, 1), (3, 17), (9, 6)])
def test_translate_preserves_pixel_positions(generator_class, size):
    x = torch.rand(1, 3, *size) - 0.5
    torch.testing.assert_close(generator_class(width=4, num_blocks=1, input_skip=True).translate(x).image, x)


def test_a_block_that_changes_the_shape_raises_user_error():
    generator = ITTRGenerator(width=4, block=dict(type=lambda dim: nn.Conv2d(dim, dim, 3)))
    with pytest.raises(UserError, match="Conv2d mapped"):
        generator(torch.rand(1, 3, 16, 16))


def test_a_block_may_initialize_itself():
    class SelfInitializingBlock(nn.Conv2d):
        def __init__(self, dim):
            super().__init__(dim, dim, 1)

        def init_weights(self):
            nn.init.ones_(self.weight)

    assert ResNetGenerator(width=4, block=dict(type=SelfInitializingBlock)).blocks[0].weight.eq(1).all()


def test_patchgan_equals_the_reference():
    network, x = perturb_weights(PatchGANDiscriminator(width=4)).double(), torch.rand(2, 3, 33, 40, dtype=torch.float64)
    torch.testing.assert_close(network(x), [reference.discriminator(network.state_dict(prefix="discriminator."), x)])


@pytest.mark.parametrize("antialias", [True, False])
def test_patchgan_gives_30_by_30_logits_and_scores_its_min_size(antialias):
    network = PatchGANDiscriminator(width=2, antialias=antialias)
    assert network(torch.rand(1, 3, 256, 256))[0].shape == (1, 1, 30, 30)
    assert network(torch.rand(1, 3, network.min_size, network.min_size))[0].shape == (1, 1, 1, 1)


@pytest.mark.parametrize("norm", [dict(type="InstanceNorm"), dict(type="BN"), dict(type="GN", num_groups=2)])
def test_scoring_both_equals_scoring_each(norm):
    network = perturb_weights(PatchGANDiscriminator(width=4, norm_cfg=norm)).double()
    fake, real = torch.rand(2, 3, 32, 40).double(), torch.rand(3, 3, 32, 40).double() - 1
    torch.testing.assert_close(network.score_both(fake, real), (network(fake), network(real)))


def test_the_council_generator_equals_the_reference():
    generator, x, z = (
        perturb_weights(CouncilGenerator(width=4, num_blocks=2), 0.1).double(),
        make_random_images(2, 3, 12, 20),
        make_random_images(2, 64),
    )
    expected = council.generator(generator.state_dict(prefix="g."), "g", x, z)
    torch.testing.assert_close(generator.run(x, z)[:2], expected)
    torch.testing.assert_close(generator.sampler(x)(z)[:2], expected)


@pytest.mark.parametrize("generator_class", [*GENERATORS, CouncilGenerator])
def test_zero_masks_give_the_input_and_unit_masks_give_the_last_layer(generator_class):
    generator, x = (
        generator_class(width=4, num_blocks=1, focus=dict(type="FocusHead", num_masks=2)),
        torch.rand(1, 3, 9, 14),
    )
    last = generator.to_image.conv.requires_grad_(False)
    last.weight.zero_()
    last.bias.copy_(torch.tensor([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, -9, -9]))
    torch.testing.assert_close(generator.translate(x)[:2], (x, torch.zeros(1, 2, 9, 14)))
    last.bias[6:] = 9
    torch.testing.assert_close(generator.translate(x).image[0, :, 8, 13], torch.tensor([0.4, 0.5, 0.6]).tanh())


def test_noise_changes_ittrs_output_at_initialization():
    generator, x = ITTRGenerator(width=8, num_blocks=1, noise_dim=16), torch.rand(1, 3, 16, 16)
    first, repeated, other = (generator(x, generator.create_seeded_noise([seed], x)) for seed in (1, 1, 2))
    assert first.equal(repeated) and (first - other).norm() > 0.1 * first.norm()
