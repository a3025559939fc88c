"""Generators that take a style code or a domain."""

import pytest
import torch
from torch import nn

from i2i_zoo.errors import UserError
from i2i_zoo.models import Condition, CouncilGenerator, Generator, ITTRGenerator
from i2i_zoo.registry import MODELS, get_parameters
from tests.helpers import make_random_images

GENERATOR_NAMES = [
    name for name, cls in MODELS.module_dict.items() if {"style_dim", "num_domains"} <= {*(get_parameters(cls) or {})}
]


def build_small_generator(name, **kwargs):
    depth = dict(num_layers=3) if name == "UNetGenerator" else dict(num_blocks=1)
    return MODELS.build(dict(type=name, width=4, **depth, **kwargs)).double()


def compute_relative_difference(first, second):
    return ((first - second).norm() / first.norm()).item()


@pytest.mark.parametrize("name", GENERATOR_NAMES)
def test_noise_style_and_domain_each_change_only_their_own_image(name):
    generator = build_small_generator(name, noise_dim=3, style_dim=4, num_domains=3, in_channels=5, out_channels=2)
    image, noise, style = make_random_images(2, 5, 16, 24), torch.randn(2, 7).double(), torch.randn(2, 4).double()
    domain = torch.tensor([0, 1])
    baseline = generator(image, noise, Condition(style, domain))
    second_only = torch.tensor([[1.0], [-1.0]])
    for output in [
        generator(image, noise * second_only, Condition(style, domain)),
        generator(image, noise, Condition(style * second_only, domain)),
        generator(image, noise, Condition(style, torch.tensor([0, 2]))),
    ]:
        assert output.shape == (2, 2, 16, 24)
        torch.testing.assert_close(output[0], baseline[0])
        assert compute_relative_difference(baseline[1], output[1]) > 0.01


@pytest.mark.parametrize("name", GENERATOR_NAMES)
def test_all_entry_points_agree_and_the_default_style_comes_from_the_noise(name):
    generator = build_small_generator(name, noise_dim=0, style_dim=4, num_domains=3)
    image, domain = make_random_images(2, 3, 16, 16), torch.tensor([2, 0])
    noise = generator.create_seeded_noise([1, 2], image)
    expected = generator(image, noise, Condition(domain=domain))
    condition = Condition(noise.clone().requires_grad_(), nn.functional.one_hot(domain, 3))
    translations = [
        generator.run(image, condition=condition),
        generator.translate(image, condition=condition),
        generator.sampler(image)(None, condition),
    ]
    if name == "StarGANGenerator":
        with pytest.raises(UserError, match="no content that is independent"):
            generator.encode_content(image)
    else:
        translations.append(generator.decode_content(generator.encode_content(image)[0], image, condition=condition))
    for translation in translations:
        torch.testing.assert_close(translation.image, expected)
    # A style encoder trains through the style code.
    assert torch.autograd.grad(translation.image.square().sum(), condition.style)[0].all()


def test_one_generator_decodes_the_content_of_another():
    first, second = (CouncilGenerator(width=4, num_blocks=1, noise_dim=0, style_dim=8, focus=None) for _ in range(2))
    image, condition = torch.rand(1, 3, 8, 12), Condition(style=torch.randn(1, 8))
    output = second.decode_content(first.encode_content(image)[0], image, condition=condition).image
    assert not torch.allclose(output, second(image, condition=condition))
    for name in ("stem", "down", "blocks"):
        setattr(second, name, getattr(first, name))
    torch.testing.assert_close(output, second(image, condition=condition))


class DomainConcatenation(Generator):
    """StarGAN's conditioning, written against the base class."""

    num_domains = 2

    def stages(self, image, noise, condition):
        yield "output", torch.cat([image[:, :1], condition.domain[..., None, None].expand(-1, -1, *image.shape[2:])], 1)


class Unconditional(Generator):
    style_dim = 5

    def stages(self, image, noise):
        yield "output", image


def test_a_users_stages_receives_the_condition_only_if_it_names_it():
    image = torch.rand(2, 3, 1, 1)
    output = DomainConcatenation()(image, condition=Condition(domain=torch.tensor([1, 0])))
    assert output[:, 1:].flatten(1).tolist() == [[0, 1], [1, 0]]
    assert Unconditional()(image).equal(image)
    with pytest.raises(UserError, match="no parameter `condition`"):
        Unconditional()(image, condition=Condition(style=torch.zeros(2, 5)))


@pytest.mark.parametrize(
    ("kwargs", "condition", "message"),
    [
        (dict(num_domains=3), None, r"needs condition=Condition\(domain"),
        (dict(num_domains=3), Condition(domain=torch.tensor([0, 3])), "from 0 to 2"),
        (dict(num_domains=3), Condition(domain=torch.tensor([0, -1])), "from 0 to 2"),
        (dict(num_domains=3), Condition(domain=torch.tensor([0])), r"shape \[2, 3\], not \[1, 3\]"),
        (dict(num_domains=3), Condition(domain=torch.tensor([0.0, 1.0])), r"shape \[2, 3\], not \[2\]"),
        (dict(style_dim=3), Condition(style=torch.zeros(2, 4)), r"shape \[2, 3\], not \[2, 4\]"),
        (dict(noise_dim=3), Condition(style=torch.zeros(2, 3)), "style_dim=0, so it takes no style"),
        ({}, Condition(domain=torch.tensor([0, 0])), "num_domains=0, so it takes no domain"),
    ],
)
def test_an_invalid_condition_raises_user_error(kwargs, condition, message):
    generator, image = ITTRGenerator(width=4, num_blocks=1, **kwargs), torch.zeros(2, 3, 8, 8)
    with pytest.raises(UserError, match=message):
        generator(image, condition=condition)
    with pytest.raises(UserError, match=message):
        generator.sampler(image)(None, condition)
