"""`train --domains` and `translate --to`, from the directories to every kind of output."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

from i2i_zoo import Translator
from i2i_zoo.checkpoint.format import open_checkpoint
from i2i_zoo.checkpoint.restoring import restore_generators
from i2i_zoo.cli import main
from i2i_zoo.data import HeldOutDomains, MultiDomainImages
from i2i_zoo.data.images import write_image
from i2i_zoo.engine.hooks import samples
from i2i_zoo.errors import UserError
from i2i_zoo.models import Condition
from i2i_zoo.runtime.cuda_graphs import CAPTURE_FUNCTIONS
from i2i_zoo.structures.domains import derive_domain_names
from i2i_zoo.structures.pixels import denormalize_pixels, normalize_pixels
from tests.helpers import (
    get_small_model_options,
    has_same_weights,
    make_image_directories,
    make_test_image,
    write_test_video,
)
from tests.runtime.tape import Tape

CONFIG = "stargan/stargan_male2female"
# Not in alphabetical order, and with names that a config or a flag could misread.
NAMES = ["cat", "it's", "2024"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    counts = {f"{split}/{name}": 2 + index for split in ("train", "test") for index, name in enumerate(NAMES)}
    return make_image_directories(tmp_path_factory.mktemp("domains"), **counts)


def list_train_arguments(root, work_dir, steps=4, config=CONFIG):
    options = get_small_model_options(config) | {"model.generator_interval": 2, "val_evaluator.fid": None}
    return [
        *f"train {config} --image-size 16 --batch-size 2 --seed 0 --max-iters {steps} --work-dir {work_dir}".split(),
        *["--cfg-options", "ema=True", *(f"{key}={value}" for key, value in options.items())],
        *["--domains", *(str(root / "train" / name) for name in NAMES)],
    ]


@pytest.fixture(scope="module")
def run(root):
    # The held-out directories are matched by name.
    held_out = ["--test-domains", *(str(root / "test" / name) for name in reversed(NAMES))]
    assert main([*list_train_arguments(root, root / "run"), *held_out]) == 0
    return root / "run"


@torch.no_grad()
def translate_by_index(run, pixels, index):
    """Return the HWC output of the checkpoint's generator for HWC `pixels` and the domain `index`."""
    generator = restore_generators(open_checkpoint(run)[1]).generator
    image = normalize_pixels(torch.tensor(np.asarray(pixels)).permute(2, 0, 1)[None])
    output = generator.translate(image, condition=Condition(domain=torch.tensor([index]))).image
    return denormalize_pixels(output)[0].permute(1, 2, 0).numpy()


def assert_same_image(actual, expected):
    np.testing.assert_allclose(np.asarray(actual).astype(int), np.asarray(expected), atol=1)


def test_every_way_to_name_a_domain_selects_its_index(run_cli, run):
    image = make_test_image(16, 16)
    image.save("a.png")
    run_cli("export", run, "model.safetensors")
    expected = [translate_by_index(run, image, index) for index in range(3)]
    assert all(np.abs(expected[index].astype(int) - expected[index - 1]).max() > 8 for index in range(3))
    translator = Translator.from_checkpoint(run)
    assert (translator.domain_names, translator.target_name) == (tuple(NAMES), NAMES[1])
    for name, pixels in zip(NAMES, expected, strict=True):
        assert f"to '{name}'" in run_cli("translate", "model.safetensors", "a.png", "b.png", "--to", name)
        assert_same_image(Image.open("b.png"), pixels)
        assert_same_image(translator([image, image], to=name)[1], pixels)
    assert_same_image(translator(image), expected[1])
    assert_same_image(Translator.from_checkpoint(run, direction="BtoA")(image), expected[0])


def test_tiles_replays_and_video_follow_the_domain(run_cli, run, monkeypatch):
    image = np.array(make_test_image(48, 40))
    tiled = Translator.from_checkpoint(run, "native", tile=32)(image, to="2024").astype(int)
    assert np.argmin([np.abs(tiled - translate_by_index(run, image, index)).mean() for index in range(3)]) == 2

    monkeypatch.setitem(CAPTURE_FUNCTIONS, "cpu", Tape.record)
    monkeypatch.setattr(Tape, "replays", 0)
    replayed, expected = (
        Translator.from_checkpoint(run, "native"),
        [translate_by_index(run, image, i) for i in range(3)],
    )
    replayed.prepare_for_images(48, 40, 100)
    for index in [0, 1, 2] * 2:
        assert_same_image(replayed(image, to=NAMES[index]), expected[index])
    assert Tape.replays == 3

    frames = []
    monkeypatch.setattr("i2i_zoo.inference.video.translate_video", lambda call, *args: frames.append(call(image)))
    run_cli("translate", run, write_test_video("a.mp4", [image]), "b.mp4", "--to", "2024", "--size", "native")
    assert_same_image(frames[0], expected[2])


@pytest.mark.slow
def test_an_exported_graph_takes_the_domain_or_has_it_fixed(run_cli, run):
    pixels = np.array(make_test_image(12, 20))
    image = normalize_pixels(torch.tensor(pixels).permute(2, 0, 1)[None])
    run_cli("export", run, "any.onnx")
    session = onnxruntime.InferenceSession("any.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["i2i_zoo"])["domains"] == NAMES
    (output,) = session.run(None, dict(image=image.numpy(), domain=torch.eye(3)[2:].numpy()))
    run_cli("export", run, "fixed.pt2", "--to", "2024")
    for each in (torch.from_numpy(output), torch.export.load("fixed.pt2").module()(image)):
        assert_same_image(denormalize_pixels(each.detach())[0].permute(1, 2, 0), translate_by_index(run, pixels, 2))


def test_the_samples_have_a_row_for_each_domain(run_cli, root, monkeypatch):
    rows = {}
    monkeypatch.setattr(
        samples, "render_sample_grid", lambda each, _: rows.update(each) or np.zeros((1, 1, 3), np.uint8)
    )
    run_cli(*list_train_arguments(root, "run", steps=1))
    assert list(rows) == ["input", *(f"output\nto {name}" for name in NAMES)]
    for index, outputs in enumerate(list(rows.values())[1:]):
        assert_same_image(
            outputs[0].permute(1, 2, 0), translate_by_index("run", rows["input"][0].permute(1, 2, 0), index)
        )


def test_resuming_is_exact_with_moved_directories_and_refuses_other_images(run_cli, run_cli_expect_error, root, run):
    # The run stops between two updates of the generator.
    run_cli(*list_train_arguments(root, "resumed", steps=1))
    shutil.copytree(root / "train", "moved/train")
    run_cli(*list_train_arguments(Path("moved"), "resumed"), "--resume")
    assert has_same_weights("resumed", run)
    for index, path in enumerate(Path("moved/train/2024").iterdir()):
        make_test_image(20, 20, 1000 + index).save(path)
    assert "domain 2024 images differ" in run_cli_expect_error(
        *list_train_arguments(Path("moved"), "resumed"), "--resume"
    )


def test_two_directories_name_the_directions_of_any_method(run_cli, run_cli_expect_error, root):
    config, image = "cyclegan/cyclegan_horse2zebra", make_test_image(16, 16)
    options = [f"{key}={value}" for key, value in get_small_model_options(config).items()]
    command = ["train", config, "--image-size", 16, "--max-iters", 1, "--work-dir", "run", "--cfg-options", *options]
    directories = [root / "train" / name for name in NAMES]
    assert "StarGAN and FixedPointGAN take any" in run_cli_expect_error(*command, "--domains", *directories)
    run_cli(*command, "--domains", *directories[:2])
    for name, direction in zip(NAMES, ["BtoA", "AtoB"], strict=False):
        expected = Translator.from_checkpoint("run", direction=direction)(image)
        assert Translator.from_checkpoint("run", to=name)(image) == expected
    with pytest.raises(UserError, match="one target domain"):
        Translator.from_checkpoint("run")(image, to="cat")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("translate RUN ROOT/test/cat out", "--to must name one: cat, it's, 2024"),
        ("translate RUN ROOT/test/cat out --to cats", "Did you mean 'cat'"),
        ("translate RUN ROOT/test/cat out --to cat --direction AtoB", "Give only one"),
        ("translate RUN ROOT/test/cat out --to cat --style ROOT/test/cat/0.png", "no style encoder"),
        ("export RUN out.safetensors --to cat", "keeps all"),
        (f"train {CONFIG} --domains ROOT/train", "at least two"),
        (f"train {CONFIG} --domains ROOT/train/cat ROOT/test/cat ROOT/train/2024", "several are named 'cat'"),
        (f"train {CONFIG} --domains a b c --source a --target b", "Give only one"),
        (f"train {CONFIG} --domains a b c --test-source a --test-target b", "3 training directories, but 2"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(run_cli_expect_error, root, run, command, message):
    assert message in run_cli_expect_error(*command.replace("RUN", str(run)).replace("ROOT", str(root)).split())
    assert not list(Path().iterdir())


def test_items_carry_the_domain_of_their_pixels_and_share_one_white_level():
    rng, names = np.random.default_rng(0), list("abcd")
    counts = rng.integers(1, 6, len(names))
    for index, (name, count) in enumerate(zip(names, counts, strict=True)):
        for number in range(count):
            write_image(np.full((4, 4, 1), 1000 * (index + 1), np.uint16), Path(name, f"{number}.png"))
    dataset = MultiDomainImages(4, [], names[::-1], names, channels=1)
    np.random.seed(0)
    items = [dataset[index] for _ in range(20) for index in range(len(dataset))]
    for item in items:
        for key in ("source", "target"):
            assert round(item[key][0, 0, 0].item() / 65535 * 4095) == 1000 * (item[f"{key}_domain"] + 1)
    assert Counter(item["source_domain"] for item in items) == dict(enumerate(20 * counts))
    assert {item["target_domain"] for item in items} == {0, 1, 2, 3}


def test_held_out_items_are_those_of_the_other_domains(root):
    directories = [f"test/{name}" for name in NAMES]
    dataset = HeldOutDomains(16, directories, NAMES, to="2024", data_root=str(root))
    assert [item["name"] for item in dataset] == ["cat/0.png", "cat/1.png", "it's/0.png", "it's/1.png", "it's/2.png"]
    assert len(list(dataset.targets())) == 4
    with pytest.raises(UserError, match="at the index of the domain 'cat'"):
        HeldOutDomains(16, ["test/2024", "test/cat", "train"], NAMES, data_root=str(root))


def test_domains_are_named_by_the_last_part_in_which_their_paths_differ():
    assert derive_domain_names(["x/cat/train/", "y/dog/train"]) == ["cat", "dog"]
    assert derive_domain_names(["x/cat", "x/dog/."]) == ["cat", "dog"]
