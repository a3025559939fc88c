"""`score`, on directories that no run of this package made."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torchmetrics.functional.image import peak_signal_noise_ratio

from i2i_zoo.evaluation import MeanMetric, score_directory
from i2i_zoo.evaluation.distances import compute_frechet_distance, compute_kernel_distance, compute_precision_recall
from i2i_zoo.evaluation.references import find_training_directory
from i2i_zoo.registry import METRICS
from tests.helpers import make_test_image

BACKBONE = "test_resnet.r160_in1k"
FRECHET = f"frechet_{BACKBONE}"
BACKBONE_FLAGS = ["--metrics", FRECHET, "--cfg-options", f"{FRECHET}.weights=backbone.pth"]
COUNTS = dict(outputs=5, testA=7, truth=7, testB=6, trainB=9)


@pytest.fixture(autouse=True)
def create_directories(isolate_test_environment, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    for seed, (name, count) in enumerate(COUNTS.items()):
        Path(name).mkdir()
        for index in range(count):
            make_test_image(24, 18, 100 * seed + index).save(f"{name}/{index}.{'bmp' if name == 'truth' else 'png'}")


@pytest.fixture
def compute_features():
    """Saves a tiny backbone, and returns a function from a directory to that network's features."""
    network = timm.create_model(BACKBONE).eval().requires_grad_(False)
    torch.save(network.state_dict(), "backbone.pth")
    network.reset_classifier(0)
    return lambda directory: network(F.interpolate(2 * read_images(directory) - 1, 160, mode="bilinear"))


def read_images(directory):
    arrays = [np.array(Image.open(path)) for path in sorted(Path(directory).iterdir())]
    return torch.tensor(np.stack(arrays)).permute(0, 3, 1, 2) / 255


def compute_psnr(images, references):
    return float(peak_signal_noise_ratio(images, references, data_range=1.0, dim=(1, 2, 3)))


def test_the_scores_and_reference_rows_equal_their_definitions(run_cli, compute_features, tmp_path):
    names = [f"{kind}_{BACKBONE}" for kind in ("kernel", "precision", "recall")]
    flags = ["--real", tmp_path / "testB", "--source", "testA", "--truth", "truth", "--out", "scores.json"]
    output = run_cli("score", "outputs", *flags, *BACKBONE_FLAGS, "--metrics", *names, "psnr", "psnr_source", "mae")
    assert "| untranslated inputs " in output and "5 outputs, 6 real images, 5 real training images" in output
    assert str(tmp_path) not in Path("scores.json").read_text()
    scores = json.loads(Path("scores.json").read_text())
    references, real = scores.pop("protocol")["references"], compute_features("testB")

    def compute_distribution_scores(features):
        distances = compute_frechet_distance(features, real), compute_kernel_distance(features, real)
        return dict(zip([FRECHET, *names], [*distances, *compute_precision_recall(features, real, 3)], strict=True))

    def compute_scores(directory):
        images, truth = read_images(directory)[:5], read_images("truth")[:5]
        paired_scores = dict(psnr=compute_psnr(images, truth), mae=float(255 * (images - truth).abs().mean()))
        return compute_distribution_scores(compute_features(directory)[:5]) | paired_scores

    psnr_source = compute_psnr(read_images("outputs"), read_images("testA")[:5])
    assert scores == pytest.approx(compute_scores("outputs") | dict(psnr_source=psnr_source), rel=1e-3)
    assert references["inputs"] == pytest.approx(compute_scores("testA"), rel=1e-3)
    sample = compute_features("trainB")[np.random.RandomState(0).permutation(9)[:5]]
    assert references["real_train"] == pytest.approx(compute_distribution_scores(sample), rel=1e-3)


def test_without_truth_the_plain_name_compares_with_the_source():
    scores = score_directory("outputs", source="testA", metrics=["psnr"])
    assert scores.pop("protocol")["references"] == {}
    assert scores == pytest.approx(dict(psnr=compute_psnr(read_images("outputs"), read_images("testA")[:5])))


def test_reference_rows_are_optional_and_need_no_matching_names():
    Path("outputs/0.png").rename("outputs/0_fake.png")
    arguments = dict(outputs="outputs", real="testB", source="testA", metrics=["swd"])
    assert list(score_directory(**arguments)["protocol"]["references"]) == ["inputs", "real_train"]
    assert score_directory(**arguments, references=False)["protocol"]["references"] == {}
    assert score_directory(**arguments, real_train="truth")["protocol"]["real_train"] == "truth"
    for path in sorted(Path("trainB").iterdir())[1:]:
        path.unlink()
    with pytest.warns(UserWarning, match="training images are not scored.* at least 2"):
        assert list(score_directory(**arguments)["protocol"]["references"]) == ["inputs"]


@pytest.mark.parametrize(
    ("held_out", "training", "is_found"),
    [("a/testB", "a/trainB", True), ("a/val/dog", "a/train/dog", True), ("a/tests", "a/trains", False)],
)
def test_the_training_directory_is_found_beside_the_held_out_one(held_out, training, is_found):
    Path(training).mkdir(parents=True)
    assert find_training_directory(Path(held_out)) == (Path(training).absolute() if is_found else None)


def test_counterparts_are_resized_to_the_outputs_and_corrupt_files_are_counted_out():
    Path("large").mkdir()
    for path in Path("outputs").iterdir():
        make_test_image(50, 40, int(path.stem)).save(f"large/{path.name}")
        Image.open(f"large/{path.name}").resize((24, 18), Image.Resampling.BICUBIC).save(path)
    Path("outputs/3.png").write_text("corrupt")
    with pytest.warns(UserWarning) as caught:
        scores = score_directory("outputs", real="large", truth="large", metrics=["psnr", "swd"])
    assert (scores["psnr"], scores["protocol"]["num_outputs"]) == (100, 4)
    messages = " ".join(str(each.message) for each in caught)
    assert all(text in messages for text in ("from 50x40 to 24x18", "3.png", "--image-size"))


def test_patterns_select_and_pair_the_files_of_one_directory():
    Path("mixed").mkdir()
    for index in range(5):
        shutil.copy(f"outputs/{index}.png", f"mixed/{index}_fake_B.png")
        shutil.copy(f"testA/{index}.png", f"mixed/{index}_real_A.png")
    arguments = dict(real="testB", truth="truth", metrics=["swd", "psnr", "psnr_source"])
    actual = score_directory("mixed/*_fake_B.png", source="mixed/*_real_A", **arguments)
    expected = score_directory("outputs", source="testA", **arguments)
    assert actual.pop("protocol")["references"] == expected.pop("protocol")["references"] and actual == expected
    with pytest.warns(UserWarning, match="5 of the outputs, such as '0_real_A.png', are named like inputs"):
        score_directory("mixed", "testB", metrics=["swd"], references=False)


def test_12_bit_images_score_like_their_8_bit_originals():
    for directory in ("gray8", "gray12"):
        Path(directory).mkdir()
    for path in Path("outputs").iterdir():
        Image.open(path).convert("L").save(f"gray8/{path.name}")
        levels = np.array(Image.open(f"gray8/{path.name}")) * (4095 / 255)
        Image.fromarray(levels.round().astype(np.uint16)).save(f"gray12/{path.name}")
    with pytest.warns(UserWarning, match="White is 4095"):
        assert score_directory("gray12", truth="gray8", metrics=["mae"])["mae"] == 0
    assert score_directory("gray12", truth="gray8", metrics=["mae"], white_level=65535)["mae"] > 100


def test_a_users_metric_is_selected_by_its_score_name(run_cli, monkeypatch):
    class MeanLevel(MeanMetric):
        names, needs_source = ("mean_level",), False

        def measure(self, output, batch):
            return output.float().mean((1, 2, 3))

    monkeypatch.setitem(METRICS.module_dict, "MeanLevel", MeanLevel)
    expected = float(255 * read_images("outputs").mean())
    assert score_directory("outputs", metrics=["mean_level"])["mean_level"] == pytest.approx(expected)


def test_saved_statistics_have_pytorch_fids_arrays_and_replace_the_images(run_cli, compute_features):
    run_cli("score", "testB", "--save-stats", "real.npz", *BACKBONE_FLAGS)
    real, arrays = compute_features("testB").double(), np.load("real.npz")
    np.testing.assert_allclose(arrays["mu"], real.mean(0), atol=1e-6)
    np.testing.assert_allclose(arrays["sigma"], np.cov(real.numpy(), rowvar=False), atol=1e-7)
    scores = score_directory("outputs", "real.npz", options={f"{FRECHET}.weights": "backbone.pth"})
    assert scores.pop("protocol")["num_real"] == 6
    assert scores == pytest.approx({FRECHET: compute_frechet_distance(compute_features("outputs"), real)}, rel=1e-4)


@pytest.mark.parametrize(
    ("arrays", "expected"),
    [
        (dict(mu=np.zeros(96), sigma=np.eye(96)), f"for --metrics fid, not {FRECHET}"),
        (dict(mu=np.zeros(3), sigma=np.eye(3), score_name=FRECHET), "has 96 features"),
        (dict(mu=np.full(96, np.nan), sigma=np.eye(96), score_name=FRECHET), "finite"),
        (dict(mu=np.array([{}]), sigma=np.eye(96)), "not an .npz archive of numeric arrays"),
        (dict(features=np.eye(96)), "lacks the array `mu`"),
    ],
)
def test_invalid_statistics_are_rejected(run_cli_expect_error, compute_features, arrays, expected):
    np.savez("real.npz", **arrays)
    assert expected in run_cli_expect_error("score", "outputs", "--real", "real.npz", *BACKBONE_FLAGS)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("outputs", "Give --real, --source or --truth"),
        ("output --real testB", "Did you mean 'outputs'?"),
        ("outputs/*_fake.png --real testB", "No image matches"),
        ("outputs --real testB --metrics fdi", "Did you mean 'fid'?"),
        ("outputs --real testB --metrics lpips", "needs --truth or --source"),
        ("outputs --source testA --metrics fid", "needs --real"),
        ("outputs --truth truth --metrics structure", "needs --source"),
        ("outputs --real testB --cfg-options fid.weights=absent.pth", "--cfg-options fid.weights=FILE"),
        ("outputs --real testB --metrics swd --cfg-options fid.weights=a", "with a NAME among: swd"),
        ("outputs --real absent.npz --metrics swd", "'swd' needs the images"),
        ("outputs --real absent.npz", "'absent.npz' does not exist"),
        ("trainB --truth truth --metrics psnr", "no image of the same name as '7.png'"),
        ("outputs --truth truth --metrics ssim --image-size 8", "at least 11x11"),
        ("outputs --truth truth --metrics psnr --image-size 0", "image_size must be"),
        ("outputs --real testB --out scores.txt", "must end in .json"),
        ("outputs --source testA --real-train trainB", "needs --real"),
        ("outputs --save-stats a.npz --real testB", "excludes --real"),
        ("outputs --save-stats a.npy", "ends in .npz"),
    ],
)
def test_invalid_arguments_are_explained(run_cli_expect_error, arguments, expected):
    assert expected in run_cli_expect_error("score", *arguments.split())


def test_only_a_result_of_the_same_directories_is_replaced(run_cli, run_cli_expect_error, compute_features):
    shutil.copytree("outputs", "others")
    scoring, saving = ["--truth", "truth", "--metrics", "psnr", "--out", "a.json"], ["--save-stats", "a.npz"]
    for flags, path in [(scoring, Path("a.json")), (saving + BACKBONE_FLAGS, Path("a.npz"))]:
        for _ in range(2):
            run_cli("score", "outputs", *flags)
        contents = path.read_bytes()
        assert "--overwrite" in run_cli_expect_error("score", "others", *flags) and path.read_bytes() == contents
        run_cli("score", "others", *flags, "--overwrite")
        assert path.read_bytes() != contents


def write_equal_directories(scale=1.0):
    """Writes gray images of a narrow range as TIFFs to `floats`, and the same values to `png8` and `png16`."""
    for name in ("floats", "png8", "png16"):
        Path(name).mkdir()
    for index in range(4):
        pixels = np.array(make_test_image(24, 18, index).convert("L")) // 2 + 64
        tifffile.imwrite(f"floats/{index}.tif", (pixels / 255 * scale).astype(np.float32))
        Image.fromarray(pixels).save(f"png8/{index}.png")
        Image.fromarray(pixels.astype(np.uint16) * 257).save(f"png16/{index}.png")


@pytest.mark.parametrize("pictures", ["png8", "png16"])
@pytest.mark.parametrize("float_keys", [["outputs"], ["truth"], ["real"], ["outputs", "real"], ["real", "truth"]])
def test_floats_and_pictures_of_equal_values_are_equal(pictures, float_keys):
    write_equal_directories()
    paths = {key: "floats" if key in float_keys else pictures for key in ("outputs", "real", "truth")}
    assert score_directory(**paths, metrics=["mae"], references=False)["mae"] == 0


@pytest.mark.parametrize(("saved", "scored"), [("floats", "png8"), ("png8", "floats")])
def test_statistics_of_floats_equal_those_of_pictures(run_cli, compute_features, saved, scored):
    write_equal_directories()
    run_cli("score", saved, "--save-stats", "real.npz", *BACKBONE_FLAGS)
    scores = score_directory(scored, "real.npz", options={f"{FRECHET}.weights": "backbone.pth"})
    assert scores[FRECHET] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(("truth", "scale"), [("png8", 1), ("floats", 1), ("floats", 1000)])
def test_untranslated_floats_score_as_they_would_as_outputs(truth, scale):
    write_equal_directories(scale)
    Path("dim").mkdir()
    for path in Path("floats").iterdir():
        tifffile.imwrite(f"dim/{path.name}", tifffile.imread(path) * 0.8)
    scores = score_directory("dim", source="dim", truth=truth, metrics=["mae"])
    assert scores["protocol"]["references"]["inputs"]["mae"] == scores["mae"] > 10


def test_an_untranslated_float_above_1_is_clipped():
    write_equal_directories(scale=1)
    path = min(Path("floats").iterdir())
    values, scores = tifffile.imread(path), []
    for outlier in (1, 1.5):
        values.flat[0] = outlier
        tifffile.imwrite(path, values)
        scores.append(score_directory("png8", source="floats", truth="png8", metrics=["mae"]))
    expected, actual = (each["protocol"]["references"]["inputs"]["mae"] for each in scores)
    assert actual == expected > 0


def test_inputs_in_other_units_than_pictures_keep_their_own_range():
    write_equal_directories(scale=1000)
    scores = score_directory("png8", source="floats", truth="png8", metrics=["mae"])
    assert 10 < scores["protocol"]["references"]["inputs"]["mae"] < 64


def test_floats_in_other_units_are_not_compared_with_pictures(run_cli_expect_error):
    write_equal_directories(scale=1000)
    assert "--value-range" in run_cli_expect_error("score", "floats", "--truth", "png8", "--metrics", "mae")


def test_saved_statistics_follow_the_channels(run_cli, compute_features):
    run_cli("score", "testB", "--save-stats", "real.npz", "--channels", "1", *BACKBONE_FLAGS)
    scores = score_directory("testB", "real.npz", channels=1, options={f"{FRECHET}.weights": "backbone.pth"})
    assert scores[FRECHET] == pytest.approx(0, abs=1e-6)
