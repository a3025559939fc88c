"""Training, testing and translating on bands, units, volumes and opposite polarities."""

import json
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from i2i_zoo import Translator, create_model
from i2i_zoo.checkpoint.format import open_checkpoint
from i2i_zoo.engine.runs import train
from i2i_zoo.errors import UserError
from i2i_zoo.evaluation import score_directory
from tests.helpers import METHODS, has_same_weights, read_image, train_small
from tests.scientific import PATIENT_NAME, make_nuclei, make_values, write_ct_series, write_geotiff, write_nifti

SPLITS = ("trainA", "trainB", "testA", "testB")
FLUORESCENCE, STAIN = (15, 205), ([235, 190, 215], [80, 40, 130])
ALL_METHODS = [
    *METHODS.values(),
    *(f"{name}/{name}_horse2zebra" for name in ("dclgan", "unit", "i2isa", "gcgan", "distancegan")),
    "recipes/recommended",
]


@pytest.fixture
def scenes():
    """Four float bands with no-data in A, and five uint16 bands in B."""
    for seed, split in enumerate(SPLITS):
        values = (
            make_values((48, 64, 4), -2, 3, seed=seed)
            if split[-1] == "A"
            else make_values((48, 64, 5), 500, 9000, "u2", seed)
        )
        values[:8, :8] = np.nan if split[-1] == "A" else 0
        write_geotiff(f"data/{split}/scene.tif", values, None if split[-1] == "A" else 0)
    return "data"


def write_nuclei(source, target):
    for seed, split in enumerate(SPLITS):
        Path("data", split).mkdir(parents=True)
        for index in range(6):
            pixels, _ = make_nuclei(10 * seed + index, *(source if split[-1] == "A" else target))
            Image.fromarray(pixels).save(f"data/{split}/{index}.png")


def test_bands_and_units_pass_through_every_command(run_cli, tiny_config, scenes):
    flags = ["--data-root", scenes, "--channels", "4,5", "--image-size", "24x16", "--crop", "--rgb-bands", 3, 3, 3]
    log = run_cli("train", tiny_config, *flags, "--work-dir", "run")
    assert "source's values are float32, and are clipped to -1." in log and "target's values are uint16" in log
    images = open_checkpoint("run")[1]["meta"]["images"]
    assert (images["size"], images["crop_size"], len(images["value_range"][1]["low"])) == (None, [24, 16], 5)
    assert np.ptp(read_image(Path("run/samples/iter_4.png")), axis=2).max() == 0

    run_cli("test", tiny_config, "run", "--out", "scores.json")
    protocol = json.loads(Path("scores.json").read_text())["protocol"]
    assert (protocol["image_size"], protocol["num_outputs"], protocol["num_real_train"]) == ("24x16", 5, 5)
    assert np.ptp(picture := read_image(next(Path("run").glob("test/*/output/scene/*.png"))), axis=2).max() == 0
    assert picture.shape == (16, 24, 3)

    run_cli("translate", "run", "data/testA", "out")
    output, (low, high) = tifffile.imread("out/scene.tif"), (images["value_range"][1][key] for key in ("low", "high"))
    assert (output.shape, output.dtype) == ((48, 64, 5), np.uint16)
    assert not output[:8, :8].any() and (output[8:] >= low).all() and (output[8:] <= high).all()
    array = Translator.from_checkpoint("run")(tifffile.imread("data/testA/scene.tif"))
    assert np.array_equal(np.nan_to_num(array), output)
    scores = score_directory("out", truth="data/testB", channels=5, metrics=["mae"])
    difference = abs(output - tifffile.imread("data/testB/scene.tif").astype(float))[8:] / np.subtract(high, low)
    assert scores["mae"] == pytest.approx(255 * difference.mean(), rel=0.1)

    run_cli("export", "run", "model.safetensors")
    run_cli("translate", "model.safetensors", "data/testA", "exported")
    assert np.array_equal(tifffile.imread("exported/scene.tif"), output)
    assert "24x16" in run_cli("compare", "run", "--out", "comparison") + run_cli("analyze", "run")
    assert "24x16 with 4 x uint16" in run_cli("browse-dataset", tiny_config, *flags)


def test_a_run_on_crops_resumes_exactly_with_its_stored_range(tiny_config, scenes):
    options = {"data_root": scenes, "model.channels": [4, 5], "crop": True, "val_dataloader": None}
    options |= {"default_hooks.checkpoint.interval": 2}
    train(tiny_config, options | dict(work_dir="whole"))
    Path("resumed").mkdir()
    Path("resumed/iter_2.pth").write_bytes(Path("whole/iter_2.pth").read_bytes())
    train(tiny_config, options | {"work_dir": "resumed", "resume": True, "train_dataloader.num_workers": 1})
    assert has_same_weights("whole", "resumed")
    for change in (dict(crop=False), dict(value_range=[0, 1])):
        with pytest.raises(UserError, match=f"Cannot resume: {next(iter(change))}"):
            train(tiny_config, options | change | dict(work_dir="resumed", resume=True))


@pytest.mark.slow
@pytest.mark.parametrize("config", ALL_METHODS)
def test_every_method_trains_every_band(config, scenes):
    Path("data/trainB/scene.tif").write_bytes(Path("data/testA/scene.tif").read_bytes())
    options = {"model.channels": 4, "crop": True, "image_size": 32, "val_dataloader": None}
    generator = train_small(config, scenes, **options).model.generator
    output = generator(image := torch.rand(1, 4, 32, 32))
    assert ((output - image).abs().amax((0, 2, 3)) > 0).all() and (output.std((0, 2, 3)) > 0).all()


def test_ct_trains_towards_mri_and_no_patient_tag_is_stored(run_cli, tiny_config):
    for seed, split in enumerate(SPLITS):
        if split[-1] == "A":
            write_ct_series(f"data/{split}", make_values((3, 20, 24, 1), -1000, 2000, np.int16, seed)[..., 0])
        else:
            write_nifti(f"data/{split}/head.nii.gz", make_values((1, 20, 24, 4), 0, 700, seed=seed)[0])
    flags = "--channels", 1, "--value-range", -160, 240, "--value-range", 0, 800
    log = run_cli("train", tiny_config, "--data-root", "data", "--work-dir", "run", *flags)
    assert "int16, and are clipped to -160 to 240" in log and "float32, and are clipped to 0 to 800" in log
    log += run_cli("test", tiny_config, "run") + run_cli("translate", "run", "data/testA", "out")
    assert len([*Path("out").glob("*.dcm")]) == 3 and PATIENT_NAME.encode() in Path("out/0.dcm").read_bytes()
    files = [path for path in Path("run").rglob("*") if path.is_file()]
    assert not any(PATIENT_NAME.encode() in data for data in [log.encode(), *map(Path.read_bytes, files)])


@pytest.mark.parametrize(
    ("source", "target", "is_inverted"),
    [
        (FLUORESCENCE, STAIN, True),
        (STAIN, FLUORESCENCE, True),
        (STAIN, (250, 30), False),
        (FLUORESCENCE, (0, 90), False),
    ],
)
def test_the_recipe_inverts_only_opposite_polarities(source, target, is_inverted, capsys):
    write_nuclei(source, target)
    overlap = dict(overlap=dict(type="ForegroundOverlap"))
    train_small("recipes/recommended", "data", image_size=32, val_evaluator=overlap, **{"train_cfg.max_iters": 1})
    assert ("are inverted" in capsys.readouterr().out) == is_inverted
    # After one step, the generator is close to the identity.
    assert open_checkpoint("run/best.pth")[1]["meta"]["scores"]["foreground_overlap"] > 0.95
    pixels = read_image(Path("data/testA/0.png"))
    expected = 255 - pixels if is_inverted else pixels
    np.testing.assert_allclose(Translator.from_checkpoint("run")(pixels).astype(int), expected, atol=25)
    signal = torch.tensor(pixels).permute(2, 0, 1)[None] / 127.5 - 1
    output = create_model("ittr", checkpoint_path="run")(signal)
    torch.testing.assert_close(output, -signal if is_inverted else signal, atol=0.2, rtol=0)


def test_the_overlap_shows_a_swap_that_edges_do_not():
    write_nuclei(FLUORESCENCE, STAIN)
    for name, colors in dict(right=STAIN, swapped=STAIN[::-1]).items():
        Path(name).mkdir()
        for index in range(6):
            Image.fromarray(make_nuclei(20 + index, *colors)[0]).save(f"{name}/{index}.png")
    right, swapped = (
        score_directory(name, "data/testB", "data/testA", metrics=["foreground_overlap", "edge_correlation"])
        for name in ("right", "swapped")
    )
    assert (right["foreground_overlap"], swapped["foreground_overlap"]) == (1, 0) and swapped["edge_correlation"] > 0.9


def test_an_inverted_source_equals_training_on_negatives_in_both_directions(run_cli):
    write_nuclei(FLUORESCENCE, STAIN)
    options = {"image_size": 32, "val_dataloader": None, "train_dataloader.dataset.pipeline": []}
    train_small(METHODS["cyclegan"], "data", work_dir="inverted", invert_source=True, **options)
    with pytest.raises(UserError, match="invert_source was True"):
        train_small(METHODS["cyclegan"], "data", work_dir="inverted", resume=True, invert_source=False, **options)
    for path in Path("data/trainA").iterdir():
        Image.fromarray(255 - read_image(path)).save(path)
    train_small(METHODS["cyclegan"], "data", work_dir="plain", **options)
    run_cli("export", "inverted", "back.safetensors", "--direction", "BtoA")
    pixels = read_image(Path("data/testA/0.png"))
    forward, backward = (Translator.from_checkpoint("plain", direction=each) for each in ("AtoB", "BtoA"))
    np.testing.assert_allclose(
        Translator.from_checkpoint("inverted")(pixels).astype(int), forward(255 - pixels), atol=3
    )
    np.testing.assert_allclose(
        Translator.from_checkpoint("back.safetensors")(pixels).astype(int), 255 - backward(pixels), atol=3
    )
    assert train_small(METHODS["cyclegan"], "data", load_from="inverted", **options).model.is_inverted == (True, False)


@pytest.mark.slow
def test_onnx_has_all_bands_and_the_inversion(run_cli, tiny_config, scenes):
    import onnxruntime

    train(
        tiny_config,
        {"data_root": scenes, "model.channels": [4, 5], "invert_source": True, "crop": True, "work_dir": "run"},
    )
    assert "value_range" in run_cli("export", "run", "model.onnx")
    session, image = onnxruntime.InferenceSession("model.onnx"), torch.rand(1, 4, 20, 28) * 2 - 1
    generator = create_model("ittr", checkpoint_path="run").bind_polarity(False, False)
    np.testing.assert_allclose(session.run(None, dict(image=image.numpy()))[0], generator(-image).detach(), atol=1e-4)
