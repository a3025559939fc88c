"""The DRN segmenter, its training, and its scores."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.metrics import accuracy_score, jaccard_score, recall_score

from i2i_zoo import Translator
from i2i_zoo.engine import runs
from i2i_zoo.engine.schedules import StaircaseLR
from i2i_zoo.errors import UserError
from i2i_zoo.evaluation import DRNScore, SegmentationScore, score_directory
from i2i_zoo.models import DRNSegmenter
from i2i_zoo.structures.cityscapes import get_palette
from tests.helpers import train_small

COLORS = torch.cat([get_palette(), torch.zeros(1, 3, dtype=torch.uint8)])


def score_with_sklearn(truth, prediction):
    """Class 19 is not scored."""
    truth, prediction = truth[truth < 19], prediction[truth < 19]
    recall = recall_score(truth, prediction, labels=np.unique(truth), average="macro")
    return [
        100 * jaccard_score(truth, prediction, average="macro"),
        100 * accuracy_score(truth, prediction),
        100 * recall,
    ]


def test_the_scores_equal_scikit_learns():
    # Class 0 is never true, 17 never predicted, and 18 neither.
    truth = torch.randint(1, 19, (3, 9, 14))
    truth[truth == 18] = 19
    prediction = torch.where((torch.rand(truth.shape) < 0.5) & (truth < 17), truth, torch.randint(17, truth.shape))
    metric, (true_maps, maps) = SegmentationScore(), (COLORS[each].permute(0, 3, 1, 2) for each in (truth, prediction))
    scores = metric.reduce(metric.measure(maps, dict(truth=true_maps)))
    assert scores == pytest.approx(score_with_sklearn(truth.numpy(), prediction.numpy()))


def test_the_network_has_the_published_size_and_upsamples_bilinearly():
    network, coarse = DRNSegmenter().eval(), []
    # The ImageNet classifier's 16.4 M, less its head of 513,000, and with one for 19 classes.
    assert round((sum(p.numel() for p in network.parameters()) - 19 * 513 + 513_000) / 1e6, 1) == 16.4
    network.seg.register_forward_hook(lambda _, __, output: coarse.append(output))
    (logits,) = network.features(torch.rand(1, 3, 24, 40), ["logits"])
    expected = F.interpolate(coarse[0], scale_factor=8, mode="bilinear")
    torch.testing.assert_close(logits[..., 4:-4, 4:-4], expected[..., 4:-4, 4:-4])


def test_a_narrow_shortcut_is_a_strided_conv():
    conv = DRNSegmenter(width=2).base[3][0].downsample[0].to(memory_format=torch.channels_last)
    x = torch.randn(8, 4, 16, 15).to(memory_format=torch.channels_last)
    expected = F.conv2d(x.double(), conv.weight.double(), stride=2)
    gradients = [torch.autograd.grad(y.square().mean(), conv.weight) for y in (conv(x), expected)]
    torch.testing.assert_close(conv(x), expected.float())
    torch.testing.assert_close(*gradients)


def test_each_file_layout_of_the_drn_authors_loads():
    state = {key: value for key, value in DRNSegmenter().state_dict().items() if "num_batches" not in key}
    assert {"base.0.0.weight", "base.3.0.downsample.1.bias", "base.6.1.bn2.running_var", "base.8.1.bias"} < set(state)
    torch.save(state | {"up.weight": torch.ones(19, 1, 16, 16)}, "bare.pth")
    torch.save(dict(epoch=3, state_dict={f"module.{key}": value for key, value in state.items()}), "run.pth.tar")
    torch.save({key.replace("base.", "layer").replace("seg.", "fc."): x for key, x in state.items()}, "imagenet.pth")
    networks = [DRNScore(name).segmenter for name in ("bare.pth", "run.pth.tar")]
    for network in [*networks, DRNSegmenter(imagenet_weights="imagenet.pth")]:
        assert network.base[5][1].conv2.weight.equal(state["base.5.1.conv2.weight"])
    with pytest.raises(UserError, match="not a DRN-D-22 segmenter"):
        DRNScore("imagenet.pth")


@pytest.fixture(scope="module")
def street_scenes(tmp_path_factory):
    """Scenes of four squares, whose photographs are their label maps in negative, with noise."""
    root, rng = tmp_path_factory.mktemp("street_scenes"), np.random.default_rng(0)
    for split, count in dict(train=24, test=5).items():
        for index in range(count):
            label_map = COLORS.numpy()[rng.choice([0, 8, 10, 13, 19], (2, 2)).repeat(16, 0).repeat(16, 1)]
            photo = (255 - label_map + rng.normal(0, 5, label_map.shape)).clip(0, 255).astype(np.uint8)
            for suffix, pixels in dict(A=label_map, B=photo, Labels=label_map).items():
                (root / f"{split}{suffix}").mkdir(exist_ok=True)
                Image.fromarray(pixels).save(root / f"{split}{suffix}/{index}.png")
    return root


def test_a_trained_segmenter_scores_a_translation(street_scenes, run_cli_expect_error, monkeypatch):
    flags = "--data-root", street_scenes, "--cfg-options", "val_evaluator.fid=None"
    assert "i2i-zoo train drn/drn-d-22_cityscapes" in run_cli_expect_error("train", "cut/cut_cityscapes", *flags)
    small = {"model.generator": dict(type="DRNSegmenter", width=2), "image_size": 32, "data_root": str(street_scenes)}
    small |= {"train_dataloader.batch_size": 8, "train_dataloader.num_workers": 0, "train_cfg.max_epochs": 50}
    runs.train("drn/drn-d-22_cityscapes", small | {"randomness.seed": 1, "fast_path.precision": "float32"})
    assert runs.test("drn/drn-d-22_cityscapes", "work_dirs/drn-d-22_cityscapes")["pixAcc"] > 60  # Chance level is 25.

    with monkeypatch.context() as patch:
        loads, load = [], torch.load
        patch.setattr(torch, "load", lambda *args, **kwargs: loads.append(args) or load(*args, **kwargs))
        DRNScore("work_dirs/drn-d-22_cityscapes/best.pth")
    assert len(loads) == 1

    train_small("cut/cut_cityscapes", street_scenes, image_size=32, **{"model.generator.init": "kaiming"})
    scores = runs.test("cut/cut_cityscapes", "run")
    outputs = sorted(Path("run/test").glob("*/output/*.png"))
    predictions = Translator.from_checkpoint("work_dirs/drn-d-22_cityscapes/best.pth")(outputs)
    truth = [Image.open(street_scenes / "testLabels" / path.name) for path in outputs]
    classes = [(np.stack(maps)[..., None, :] == COLORS.numpy()).all(-1).argmax(-1) for maps in (truth, predictions)]
    assert [scores[name] for name in DRNScore.names] == pytest.approx(score_with_sklearn(*classes), abs=0.05)
    options = {"mAP.type": "DRNScore", "mAP.weights": "work_dirs/drn-d-22_cityscapes/best.pth"}
    options["mAP.labels"] = str(street_scenes / "testLabels")
    assert score_directory(outputs[0].parent, metrics=["mAP"], options=options)["mAP"] == scores["mAP"]


def test_the_learning_rate_drops_at_fractions_of_the_run():
    optimizer, learning_rates = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1.0), []
    schedule = StaircaseLR(optimizer, end=10, every=0.4)
    for _ in range(10):
        learning_rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        schedule.step()
    assert learning_rates == pytest.approx([1] * 4 + [0.1] * 4 + [0.01] * 2)
