"""Discriminators built on backbones or on other discriminators."""

import pytest
import timm
import torch

from i2i_zoo.errors import UserError
from i2i_zoo.models import (
    BackboneDiscriminator,
    CouncilDiscriminator,
    Discriminator,
    FrozenBackbone,
    MultiScaleDiscriminator,
    PatchGANDiscriminator,
)
from i2i_zoo.models.discriminators.augmented import AUGMENTATIONS, apply_cutout, jitter_color, shift_randomly
from i2i_zoo.models.discriminators.base import DiscriminatorOutput
from i2i_zoo.models.methods.lsesim import VGG16
from i2i_zoo.registry import MODELS
from tests.helpers import SMALL_BACKBONE, assert_same_function, make_random_images, perturb_weights


@pytest.mark.parametrize("network_class", [MultiScaleDiscriminator, CouncilDiscriminator])
def test_min_size_leaves_one_logit_at_the_coarser_scale(network_class):
    network = network_class(width=2)
    logit_maps = network(torch.rand(1, network.in_channels, network.min_size, network.min_size))
    assert [logits.shape[2] for logits in logit_maps] == [2, 1]


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("test_resnet", {}),
        ("test_convnext", {}),
        ("test_efficientnet", dict(layers=[0, 2])),
        ("test_vit", dict(size=64)),
        ("test_vit", dict(zoom=1.3)),
        ("swin_tiny_patch4_window7_224", dict(layers=[0], zoom=2)),
        ("swin_tiny_patch4_window7_224", dict(layers=[0, 1], size=56)),
    ],
)
def test_any_family_of_backbone_scores_an_image_and_passes_it_a_gradient(name, kwargs):
    network = BackboneDiscriminator(backbone=dict(type="FrozenBackbone", name=name, pretrained=False, **kwargs))
    image = torch.rand(2, 3, max(network.min_size, 8), 50, requires_grad=True)
    logit_maps = network.train()(image)
    assert {logits.shape[:2] for logits in logit_maps} == {(2, 1)} and not network.mixes_images
    sum(logits.sum() for logits in logit_maps).backward()
    assert image.grad.any()
    assert {name.split(".")[0] for name, p in network.named_parameters() if p.grad is not None} == {"heads"}


def test_a_backbone_loads_its_weights_file_and_stops_at_its_last_layer():
    network, image = timm.create_model("test_resnet").eval(), torch.rand(2, 3, 20, 28)
    torch.save(network.state_dict(), "weights.pth")
    cfg = dict(type="FrozenBackbone", name="test_resnet", layers=["act1", "layer1"], weights="weights.pth")
    backbone = BackboneDiscriminator(backbone=cfg, init="normal").backbone
    mean, std = (torch.tensor(network.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    torch.testing.assert_close(backbone(2 * image - 1), network.forward_intermediates((image - mean) / std)[1][:2])
    assert not any("layer2" in name for name in backbone.state_dict())


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [("test_vit", (64, 100), (6, 9)), ("test_vit", (2, 256), (1, 24)), ("test_resnet", (32, 48), (24, 36))],
)
def test_a_zoomed_backbone_follows_the_images_size_to_the_nearest_patch(name, image, expected):
    backbone = FrozenBackbone(name, layers=[0], zoom=1.5, pretrained=False)
    assert backbone(torch.rand(1, 3, *image))[0].shape[2:] == expected


def test_lsesims_layers_are_relu3_1_relu4_1_and_relu4_3():
    with torch.device("meta"):
        layers = timm.create_model(VGG16["name"]).features
    names, stage, number = {}, 1, 0
    for index, layer in enumerate(layers):
        stage, number = (stage + 1, 0) if isinstance(layer, torch.nn.MaxPool2d) else (stage, number)
        if isinstance(layer, torch.nn.ReLU):
            names[f"features.{index}"] = f"relu{stage}_{(number := number + 1)}"
    assert [names[layer] for layer in VGG16["layers"]] == ["relu3_1", "relu4_1", "relu4_3"]


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        (dict(name="local-dir:."), "timm has no backbone"),
        (dict(layers=["layr1"]), "Did you mean 'layer1'"),
        (dict(layers=[9]), r"layers=\[9\]"),
        (dict(size=64, zoom=2), "a size or a zoom"),
        (dict(name="test_vit", layers=["blocks.1"], zoom=2), "by number"),
        (dict(layers=2), "a list of level numbers"),
        (dict(pretrained=True, weights="absent.pth"), "'absent.pth' does not exist"),
    ],
)
def test_invalid_backbone_arguments_raise_user_error(kwargs, message):
    with pytest.raises(UserError, match=message):
        FrozenBackbone(**{"name": "test_resnet", "pretrained": False, **kwargs})


@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_augmentations_are_differentiable(name):
    def augment_with_seed(image):
        torch.manual_seed(1)
        return AUGMENTATIONS[name](image)

    assert torch.autograd.gradcheck(augment_with_seed, make_random_images(2, 3, 4, 8).requires_grad_())


def test_color_equals_its_formula():
    x = make_random_images(4, 3, 5, 6)
    torch.manual_seed(1)
    brightness, saturation, contrast = torch.rand(3, 4, 1, 1, 1, dtype=torch.float64)
    y = x + brightness - 0.5
    y = (y - y.mean(1, keepdim=True)) * 2 * saturation + y.mean(1, keepdim=True)
    y = (y - y.mean((1, 2, 3), keepdim=True)) * (contrast + 0.5) + y.mean((1, 2, 3), keepdim=True)
    torch.manual_seed(1)
    torch.testing.assert_close(jitter_color(x), y)


def test_translation_shifts_by_an_eighth_and_cutout_masks_half_of_each_side():
    dots = torch.zeros(400, 1, 8, 16)
    dots[:, :, 4, 8] = 1
    positions = {tuple(position) for position in shift_randomly(dots).nonzero()[:, 2:].tolist()}
    assert positions == {(row, column) for row in range(3, 6) for column in range(6, 11)}
    masks = apply_cutout(torch.ones(400, 1, 8, 16)) == 0
    assert set(masks.any(3).sum(2).flatten().tolist()) == {2, 3, 4}
    assert set(masks.any(2).sum(2).flatten().tolist()) == {4, 5, 6, 7, 8}


def test_one_backbone_pass_over_the_fakes_serves_both_phases():
    parts = [dict(type="BackboneDiscriminator", backbone=SMALL_BACKBONE), dict(type="PatchGANDiscriminator", width=2)]
    inner = dict(type="CombinedDiscriminator", discriminators=parts)
    network = MODELS.build(dict(type="AugmentedDiscriminator", discriminator=inner)).double()
    (fake, real), image_counts = make_random_images(2, 2, 3, 24, 24), []
    fake.requires_grad_()
    backbone = network.discriminator.parts[0].backbone
    backbone.register_forward_pre_hook(lambda _, inputs: image_counts.append(len(inputs[0])))
    torch.manual_seed(0)
    scores = network.score_phases(fake, real)
    assert torch.autograd.grad(sum(x.sum() for x in scores.fake), fake, allow_unused=True) == (None,)
    torch.manual_seed(0)
    torch.testing.assert_close((scores.fake, scores.real), (network(fake), network(real)))
    perturb_weights(network.discriminator.parts[0].heads)
    rescored = scores.rescore_fake()
    assert sum(image_counts) == 8  # Half of them are for the comparison above.
    torch.manual_seed(0)
    assert_same_function(
        *(torch.cat([x.flatten() for x in logit_maps]) for logit_maps in (rescored, network(fake))), [fake]
    )


class CAMDiscriminator(Discriminator):
    """A user's discriminator that returns CAM logits."""

    def __init__(self, in_channels):
        super().__init__()
        self.in_channels = in_channels
        self.conv, self.cam = torch.nn.Conv2d(in_channels, 1, 3), torch.nn.Linear(in_channels, 2)

    def forward_outputs(self, image):
        return DiscriminatorOutput([self.conv(image)], cam_logits=[self.cam(image.mean((2, 3)))])


class NegatedPatchGAN(PatchGANDiscriminator):
    """A user's discriminator that overrides `forward` and returns a list."""

    def forward(self, image):
        return [-logits for logits in super().forward(image)]


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_wrappers_return_the_class_logits_cam_logits_and_features_of_their_parts(channels):
    parts = [
        dict(type="PatchGANDiscriminator", width=2, num_layers=2, num_classes=5),
        dict(type="MultiScaleDiscriminator", width=2, num_layers=2, num_classes=5),
        dict(type="BackboneDiscriminator", backbone=SMALL_BACKBONE, num_classes=5),
        dict(type=CAMDiscriminator),
        dict(type=NegatedPatchGAN, width=2, num_layers=2),
    ]
    ensemble = dict(type="CombinedDiscriminator", discriminators=parts)
    network = MODELS.build(dict(type="AugmentedDiscriminator", discriminator=ensemble, in_channels=channels))
    network = perturb_weights(network, 0.05).double().eval()
    fake, real = make_random_images(2, channels, 16, 20), make_random_images(3, channels, 16, 20)
    outputs = network.compute_outputs(fake)
    torch.testing.assert_close(outputs.logits, network(fake))
    assert [x.shape for x in outputs.class_logits] == [(2, 5)] * (1 + 2 + 2)
    assert [x.shape for x in outputs.cam_logits] == [(2, 2)]
    assert len(outputs.features) == 3 + 2 * 2 + 2
    class_head = network.discriminator.parts[0].class_heads[0]
    torch.testing.assert_close(outputs.class_logits[0], class_head(outputs.features[2].mean((2, 3))))
    torch.testing.assert_close(network.compute_both_outputs(fake, real), (outputs, network.compute_outputs(real)))


def test_a_discriminator_without_a_forward_pass_raises_user_error():
    with pytest.raises(UserError, match="must define forward or forward_outputs"):
        Discriminator()(torch.zeros(1, 3, 4, 4))


def test_the_wrappers_pass_num_classes_to_their_discriminators():
    parts = [dict(type="PatchGANDiscriminator", width=2, num_layers=1)] * 2
    inner = dict(type="CombinedDiscriminator", discriminators=parts)
    network = MODELS.build(dict(type="AugmentedDiscriminator", discriminator=inner, num_classes=5))
    assert [logits.shape for logits in network.compute_outputs(torch.zeros(3, 3, 16, 16)).class_logits] == [(3, 5)] * 2


BATCH_HEADS_CONFIG = dict(type="BackboneDiscriminator", backbone=SMALL_BACKBONE, width=4, batch_heads=True)


def test_batch_heads_score_each_images_distance_to_its_batch():
    network, images = MODELS.build(BATCH_HEADS_CONFIG).double(), make_random_images(3, 3, 16, 16)
    head_count, outputs = len(network.heads), network.compute_outputs(images)
    collapsed = network(images[:1].expand_as(images))
    assert len(outputs.logits) == 2 * head_count
    for index, head in enumerate(network.batch_heads):
        descriptors = head.projection(outputs.features[index]).mean((2, 3))
        expected = (descriptors - descriptors.sum(0) / 3).abs() @ head.logits.weight.flatten() + head.logits.bias
        torch.testing.assert_close(outputs.logits[head_count + index], expected.view(3, 1, 1, 1))
        torch.testing.assert_close(collapsed[head_count + index].flatten(), head.logits.bias.expand(3))
    with pytest.raises(UserError, match="batch size of at least 2"):
        network(images[:1])


class CenteringDiscriminator(Discriminator):
    mixes_images = True

    def __init__(self, in_channels):
        super().__init__()
        self.in_channels = in_channels

    def forward(self, image):
        return [(image - image.mean(0))[:, :1]]


@pytest.mark.parametrize("part", [BATCH_HEADS_CONFIG, dict(type=CenteringDiscriminator)])
def test_wrappers_never_mix_real_and_fake_images_in_a_batch_statistic(part):
    combined = dict(type="CombinedDiscriminator", discriminators=[part])
    network = MODELS.build(dict(type="AugmentedDiscriminator", policy=[], discriminator=combined)).double()
    fake, real = make_random_images(2, 3, 3, 16, 16)
    expected, scores = (network(fake), network(real)), network.score_phases(fake, real)
    torch.testing.assert_close(network.score_both(fake, real), expected)
    torch.testing.assert_close((scores.fake, scores.real), expected)
    torch.testing.assert_close(scores.rescore_fake(), expected[0])
