"""The structure distance, and its part in selecting best.pth."""

from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F

from i2i_zoo.checkpoint.format import read_checkpoint
from i2i_zoo.engine import runs
from i2i_zoo.errors import UserError
from i2i_zoo.evaluation import MeanMetric
from i2i_zoo.evaluation.structure import StructureDistance
from i2i_zoo.registry import METRICS
from tests.helpers import perturb_weights

BACKBONE = "test_vit.r160_in1k"


@pytest.fixture
def network():
    network = perturb_weights(timm.create_model(BACKBONE, dynamic_img_size=True), 0.1).eval()
    torch.save(network.state_dict(), "vit.pth")
    return network


def compute_similarities(network, image, size):
    """Return the flat similarity matrix of one image, from the keys that the whole network computes."""
    keys = []
    with network.blocks[-1].attn.k_norm.register_forward_hook(lambda module, args, output: keys.append(output)):
        resized = F.interpolate(image[None] / 255, size, mode="bilinear", antialias=True)
        network(2 * resized.expand(-1, 3, -1, -1) - 1)
    tokens = keys[0][0].transpose(0, 1).flatten(1).double().detach().numpy()
    tokens /= np.linalg.norm(tokens, axis=1, keepdims=True)
    return (tokens @ tokens.T).ravel()


@pytest.mark.parametrize(
    ("shape", "size"), [((3, 24, 33), (48, 64)), ((1, 200, 90), (128, 64)), ((3, 2, 3), (16, 16))], ids=str
)
def test_the_scores_follow_their_definitions(network, shape, size):
    metric = StructureDistance(BACKBONE, size=64, weights="vit.pth")
    sources, outputs = torch.randint(256, (2, 2, *shape), dtype=torch.uint8)
    for row, *images in zip(metric.measure(outputs, dict(source=sources)), outputs, sources, strict=True):
        x, y = (compute_similarities(network, image, size) for image in images)
        distance = np.mean((x - y) ** 2)
        expected = [distance, 1 - distance / np.mean((x[:, None] - y) ** 2)]
        np.testing.assert_allclose(row, expected, rtol=1e-3)
    assert metric.reduce(metric.measure(sources, dict(source=sources))) == [0, 1]


def test_a_convolutional_backbone_is_refused_before_any_download():
    with pytest.raises(UserError, match="VisionTransformer, which resnet50 is not"):
        StructureDistance("resnet50")


@METRICS.register_module(force=True)
class ScriptedRetention(MeanMetric):
    names = ("distance", "structure_retained")

    def __init__(self, scores):
        super().__init__()
        self.scores = iter(scores)

    is_greater_better = StructureDistance.is_greater_better

    def measure(self, output, batch):
        return torch.zeros(len(output))

    def reduce(self, measures):
        return next(self.scores)


@pytest.mark.parametrize(("save_best", "expected_step"), [("auto", 2), ("distance", 4), ("structure_retained", 1)])
def test_the_best_checkpoint_does_not_trade_structure_for_distance(tiny_config, save_best, expected_step):
    metric = dict(type="ScriptedRetention", scores=[(200, 1), (100, 0.8), (90, 0.6), (50, 0)])
    overrides = {"val_evaluator": metric, "train_cfg.val_interval": 1, "default_hooks.checkpoint.save_best": save_best}
    runs.train(tiny_config, overrides)
    assert read_checkpoint(Path("work_dirs/tiny/best.pth"))["meta"]["iter"] == expected_step
