"""The metrics, against reference implementations."""

import hashlib
import json
import pickle
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.linalg
import scipy.stats
import timm
import torch
import torch.nn.functional as F
import torchvision
from PIL import Image, ImageFilter
from pytorch_fid import fid_score, inception

from i2i_zoo.engine import runs
from i2i_zoo.engine.config_files import SHIPPED_CONFIG_DIRECTORY
from i2i_zoo.errors import UserError
from i2i_zoo.evaluation import (
    BackboneDistance,
    DistributionMetric,
    EdgeCorrelation,
    InceptionDistance,
    PairedError,
    SlicedWasserstein,
    save_statistics,
    score_directory,
)
from i2i_zoo.evaluation.base import count_real_images
from i2i_zoo.evaluation.distances import compute_frechet_distance, compute_kernel_distance


def compute_scores(metric, outputs, real=(), **batch):
    metric.prepare(type("Set", (), dict(targets=lambda _: iter(real), __len__=lambda _: len(outputs)))())
    metric.process(batch, [dict(output=image) for image in outputs])
    return metric.evaluate(len(outputs))


def stack_images(images):
    return torch.stack([torch.from_numpy(np.array(image)).permute(2, 0, 1) for image in images])


@pytest.fixture(scope="module")
def inception_file(tmp_path_factory):
    """Random weights in the standard file's layout, scaled so that features neither vanish nor explode."""
    torch.manual_seed(0)
    network = torchvision.models.inception_v3(num_classes=1008, aux_logits=False, init_weights=False)
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    path = tmp_path_factory.mktemp("weights") / "inception.pth"
    torch.save(network.state_dict(), path)
    return path.rename(path.with_stem(f"inception-{hashlib.sha256(path.read_bytes()).hexdigest()[:8]}"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Matrix is singular")
def test_fid_agrees_with_pytorch_fid(run_cli, tiny_config, trained_run, data_root, inception_file, monkeypatch):
    metric = f"val_evaluator.fid=dict(type=InceptionDistance,weights='{inception_file}')"
    run_cli("test", tiny_config, trained_run, "--work-dir", "scored", "--out", "scores.json", "--cfg-options", metric)
    Path("real").mkdir()
    for path in (data_root / "testB").iterdir():
        Image.open(path).resize((16, 16), Image.Resampling.BICUBIC).save(Path("real", path.name))

    monkeypatch.setattr(inception, "load_state_dict_from_url", lambda *_, **__: torch.load(inception_file))
    # pytorch-fid passes an argument that scipy is dropping.
    monkeypatch.setattr(fid_score, "linalg", SimpleNamespace(sqrtm=lambda m, disp: (scipy.linalg.sqrtm(m), None)))
    directories = [str(next(Path("scored").glob("*/output"))), "real"]
    expected = fid_score.calculate_fid_given_paths(directories, 2, "cpu", 2048, num_workers=0)
    assert expected > 1
    image = torch.randint(256, (1, 3, 9, 11), dtype=torch.uint8)
    features = InceptionDistance(str(inception_file)).features(image)
    torch.testing.assert_close(
        features, inception.InceptionV3().eval()(image / 255)[0].flatten(1), rtol=1e-4, atol=1e-4
    )
    assert json.loads(Path("scores.json").read_text())["fid"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_statistics_files_are_exchanged_with_pytorch_fid(data_root, inception_file, monkeypatch):
    for name in ("testA", "testB"):
        Path(name).mkdir()
        for path in sorted((data_root / name).iterdir())[:3]:
            Image.open(path).resize((16, 16)).save(Path(name, path.name))
    monkeypatch.setattr(inception, "load_state_dict_from_url", lambda *_, **__: torch.load(inception_file))
    settings = dict(options={"fid.weights": str(inception_file)}, cache=False)
    fid_score.save_fid_stats(["testB", "theirs.npz"], 3, "cpu", 2048, num_workers=0)
    save_statistics("testB", "ours.npz", **settings)
    theirs, ours = (fid_score.compute_statistics_of_path(name, *[None] * 4) for name in ("theirs.npz", "ours.npz"))
    for actual, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())
    expected = score_directory("testA", "testB", metrics=["fid"], **settings)["fid"]
    assert score_directory("testA", "theirs.npz", **settings)["fid"] == pytest.approx(expected, rel=1e-4)


def test_downloaded_weights_equal_given_ones(inception_file, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(inception, "FID_WEIGHTS_URL", inception_file.as_uri())
    image = torch.randint(256, (1, 1, 9, 11), dtype=torch.uint8)
    assert InceptionDistance().features(image).equal(InceptionDistance(str(inception_file)).features(image))


def test_missing_weights_stop_a_run_before_it_trains(run_cli_expect_error, tiny_config, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(inception, "FID_WEIGHTS_URL", (tmp_path / "absent-0123abcd.pth").as_uri())
    message = run_cli_expect_error("train", tiny_config, "--cfg-options", "val_evaluator.fid.type=InceptionDistance")
    assert "val_evaluator.fid.weights=FILE" in message and "val_evaluator.fid=None" in message
    assert not Path("work_dirs").exists()


def test_a_timm_backbone_has_its_own_names_and_preprocessing():
    name = "test_resnet.r160_in1k"
    network = timm.create_model(name).eval()
    torch.save(network.state_dict(), "backbone.pth")
    network.reset_classifier(0)
    fake, real = (
        torch.randint(200, (5, 3, 20, 30), dtype=torch.uint8),
        torch.randint(256, (4, 3, 9, 7), dtype=torch.uint8),
    )
    with torch.no_grad():
        a, b = (network(F.interpolate(x / 127.5 - 1, 160, mode="bilinear")) for x in (fake, real))
        scores = compute_scores(BackboneDistance(name, "backbone.pth"), fake, real)
    expected = {f"frechet_{name}": compute_frechet_distance(a, b), f"kernel_{name}": compute_kernel_distance(a, b)}
    assert scores == pytest.approx(expected, rel=1e-3)


def test_a_subclass_that_sets_only_real_has_a_real_count():
    class MeanDifference(DistributionMetric):
        names = ("difference",)

        def prepare(self, dataset):
            self.real = self.features(torch.stack(list(dataset.targets())))

        def features(self, images):
            return images.float().mean((1, 2, 3))

        def reduce(self, measures):
            return [measures.mean() - self.real.mean()]

    metric, real = MeanDifference(), torch.full((3, 3, 4, 4), 10, dtype=torch.uint8)
    assert compute_scores(metric, real[:2] + 5, real) == dict(difference=5)
    assert count_real_images([metric]) == 3


def test_real_features_are_computed_once(tiny_config, monkeypatch):
    batch_sizes, features = [], SlicedWasserstein.features
    monkeypatch.setattr(SlicedWasserstein, "features", lambda self, x: batch_sizes.append(len(x)) or features(self, x))
    runs.train(tiny_config, {"train_cfg.val_interval": 1})
    assert sum(batch_sizes) == 4 + 4 * 6


def test_sliced_wasserstein_detects_color_and_blur():
    tiles = [Image.open(path) for path in sorted((SHIPPED_CONFIG_DIRECTORY / "quickstart/staining/testB").iterdir())]

    def compute_distance(transform):
        return compute_scores(SlicedWasserstein(), stack_images(map(transform, tiles)), stack_images(tiles))["swd"]

    mirrored = compute_distance(lambda tile: tile.transpose(Image.Transpose.FLIP_LEFT_RIGHT))
    assert compute_distance(lambda tile: tile) == pytest.approx(0, abs=1e-5)
    assert compute_distance(lambda tile: tile.convert("L").convert("RGB")) > mirrored
    assert (
        compute_distance(lambda tile: tile.filter(ImageFilter.GaussianBlur(3)))
        > compute_distance(lambda tile: tile.filter(ImageFilter.GaussianBlur(1)))
        > mirrored
    )


@pytest.mark.parametrize("contrast", [255, 20, 1])
def test_sliced_wasserstein_from_histograms_equals_scipys_from_all_samples(contrast):
    fake, real = (torch.randint(contrast + 1, (count, 3, 20, 31), dtype=torch.uint8) for count in (3, 5))
    fake[0] = 255 * (fake[0] > contrast / 2)
    a, b = (SlicedWasserstein().features(x).permute(1, 2, 0, 3).flatten(2).double() for x in (fake, real))
    deviations = b.var(2).mean(1).sqrt().clamp(min=1 / 127.5)
    distances = [np.mean(list(map(scipy.stats.wasserstein_distance, x, y))) for x, y in zip(a, b, strict=True)]
    expected = np.mean(distances / deviations.numpy())
    assert compute_scores(SlicedWasserstein(), fake, real)["swd"] == pytest.approx(expected, rel=1e-3)


def test_sliced_wasserstein_holds_the_same_memory_for_any_number_of_images():
    metric, byte_counts = SlicedWasserstein(), []
    for count in (2, 40):
        images = torch.randint(256, (count, 3, 8, 8), dtype=torch.uint8)
        metric.process({}, [dict(output=image) for image in images])
        byte_counts.append(len(pickle.dumps(metric.results)) // 1000)
    assert byte_counts[0] == byte_counts[1]


def test_edge_correlation_equals_pearsons():
    source = torch.randint(256, (2, 3, 7, 9), dtype=torch.uint8)
    output = source // 2 + torch.randint(60, source.shape, dtype=torch.uint8)

    def compute_edges(image):
        g = image.numpy().mean(0)
        return [abs(g[y, x + 1] - g[y, x]) + abs(g[y + 1, x] - g[y, x]) for y in range(6) for x in range(8)]

    expected = np.mean(
        [np.corrcoef(compute_edges(a), compute_edges(b))[0, 1] for a, b in zip(source, output, strict=True)]
    )
    assert compute_scores(EdgeCorrelation(), output, source=source) == pytest.approx(dict(edge_correlation=expected))
    assert compute_scores(EdgeCorrelation(), output * 0, source=source) == dict(edge_correlation=0)


def test_paired_error_is_in_8_bit_levels():
    truth = torch.full((2, 3, 4, 5), 100, dtype=torch.uint8)
    assert compute_scores(PairedError(), truth - 7, source=truth + 20, truth=truth) == dict(mae=7, mae_input=20)


def test_precision_can_rank_checkpoints_and_needs_more_images_than_neighbors():
    name = "test_resnet.r160_in1k"
    torch.save(timm.create_model(name).state_dict(), "backbone.pth")
    metric, images = BackboneDistance(name, "backbone.pth", ["precision", "frechet"]), torch.zeros(3, 3, 4, 4).byte()
    assert metric.greater_is_better and list(map(metric.is_greater_better, metric.names)) == [True, False]
    with pytest.raises(UserError, match="at least 4 test images"):
        compute_scores(metric, images, images)
