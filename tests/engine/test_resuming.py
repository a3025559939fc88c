"""Which checkpoint a run resumes from, and which changes it refuses."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from mmengine.config import Config
from torch.utils.data import Dataset

from i2i_zoo.checkpoint.format import read_checkpoint
from i2i_zoo.engine import runs
from i2i_zoo.engine.fingerprint import compute_fingerprint, describe_mismatch
from i2i_zoo.errors import UserError
from i2i_zoo.registry import DATASETS
from tests.helpers import ROOT, has_same_weights, make_image_directories, make_test_image

RESUME_OVERRIDES = {"work_dir": "run", "resume": True, "ema": True, "train_cfg.max_iters": 5}


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def replace_images(directory):
    """Write other images under the same names, at the same sizes."""
    for path in Path(directory).iterdir():
        make_test_image(20 + int(path.stem), 27, 999 + int(path.stem)).save(path)


@pytest.fixture
def copied_run(trained_run, data_root):
    shutil.copytree(data_root, "data")
    shutil.copytree(trained_run, "run")


@pytest.mark.usefixtures("copied_run")
@pytest.mark.parametrize(
    ("replaced", "overrides", "expected"),
    [
        ("trainA", {}, r"training source images in 'data/trainA' differ \(5 files before, 5 now, about 0% in common"),
        ("trainB", {}, "training target images in 'data/trainB' differ"),
        ("testA", {}, "validation source images in 'data/testA' differ"),
        (None, {"train_dataloader.dataset.source": "trainB", "train_dataloader.dataset.target": "trainA"}, "source"),
        (None, {"randomness.seed": 5}, "randomness.seed was 0 and is now 5"),
        (None, {"train_dataloader.batch_size": 3}, "batch_size was 1 and is now 3"),
    ],
)
def test_resuming_refuses_other_data_seed_or_batch_size(tiny_config, replaced, overrides, expected):
    if replaced:
        replace_images(Path("data", replaced))
    files = read_files("run")
    with pytest.raises(UserError, match=expected):
        runs.train(tiny_config, {**RESUME_OVERRIDES, "data_root": "data", **overrides})
    assert read_files("run") == files


@pytest.mark.usefixtures("copied_run")
def test_moved_data_resumes_with_files_added_removed_and_renamed(tiny_config, data_root):
    Path("data/trainA/0.png").unlink()
    Path("data/trainA/1.png").rename("data/trainA/renamed.png")
    for directory in ("trainA", "trainB", "testA"):
        make_test_image(30, 30, 7).save(f"data/{directory}/new.png")
    assert runs.train(tiny_config, {**RESUME_OVERRIDES, "data_root": "data"}).iter == 5
    assert "data" not in str(read_checkpoint(Path("run/iter_5.pth"))["meta"]["data_fingerprints"])
    # Omitting the override of data_root is a move too.
    assert runs.train(tiny_config, {**RESUME_OVERRIDES, "train_cfg.max_iters": 6}).iter == 6


@pytest.mark.parametrize("equal_sizes", [False, True])
def test_a_fingerprint_estimates_the_overlap_of_large_sets(equal_sizes):
    rng, paths = np.random.default_rng(0), [Path(f"{index}.png") for index in range(1200)]
    for path in paths:
        path.write_bytes(rng.bytes(64 if equal_sizes else rng.integers(8, 4000)))
    previous = compute_fingerprint(paths[:600])
    assert len(previous["checksums"]) == 128
    for start, stop in [(0, 600), (0, 660), (60, 600), (30, 630)]:
        assert describe_mismatch(previous, compute_fingerprint(paths[start:stop])) is None
    for start, stop in [(600, 1200), (300, 900), (0, 1200), (0, 100)]:
        assert describe_mismatch(previous, compute_fingerprint(paths[start:stop]))


def test_format_1_is_checked_against_its_stored_config():
    Path("run").mkdir()
    shutil.copy(ROOT / "tests/engine/format_1/cut.pth", "run/iter_2.pth")
    config = read_checkpoint(Path("run/iter_2.pth"))["meta"]["config"]
    Config(config).dump("config.py")
    original = make_image_directories(Path("data"), trainA=2, trainB=2)
    shutil.copytree(original, "other")
    replace_images("other/trainB")
    overrides = {"work_dir": "run", "resume": True, "train_cfg.max_iters": 3}
    for key, value, expected in [
        ("data_root", "other", "'other/trainB' differ"),
        ("randomness.seed", 9, "is now 9"),
        ("train_dataloader.batch_size", 2, "is now 2"),
    ]:
        with pytest.raises(UserError, match=expected):
            runs.train("config.py", {**overrides, key: value})
    original.rename("moved")
    assert runs.train("config.py", {**overrides, "data_root": "moved"}).iter == 3


@DATASETS.register_module(force=True)
class WrappedImages(Dataset):
    """A custom data set, which does not expose its files."""

    def __init__(self, data_root):
        pipeline = [dict(type="Resize")]
        self.images = DATASETS.build(dict(type="UnpairedImages", image_size=16, pipeline=pipeline, data_root=data_root))

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.images[index]


@pytest.mark.slow
def test_a_custom_data_set_is_checked_by_its_data_root(tiny_config, data_root):
    overrides = {**RESUME_OVERRIDES, "train_dataloader.dataset": dict(type="WrappedImages"), "val_dataloader": None}
    runs.train(tiny_config, overrides | {"train_cfg.max_iters": 1})
    shutil.copytree(data_root, "copy")
    runs.train(tiny_config, overrides | {"train_cfg.max_iters": 2, "data_root": "copy"})
    make_image_directories(Path("other"), trainB=5, trainA=3)
    with pytest.raises(UserError, match="data_root was 'copy' and is now 'other'"):
        runs.train(tiny_config, overrides | {"data_root": "other"})


@pytest.fixture(scope="module")
def two_checkpoints(tmp_path_factory, tiny_config):
    """A work directory with iter_2.pth and iter_4.pth."""
    directory = tmp_path_factory.mktemp("two_checkpoints")
    runs.train(tiny_config, {"work_dir": str(directory), "ema": True, "default_hooks.checkpoint.interval": 2})
    return directory


def test_resuming_from_an_earlier_checkpoint_deletes_nothing(capsys, tiny_config, two_checkpoints):
    shutil.copytree(two_checkpoints, "run")
    files = {path: data for path, data in read_files("run").items() if path.suffix in (".pth", ".png")}
    overrides = {"work_dir": "run", "resume": True, "ema": True, "load_from": "run/iter_2.pth"}
    overrides["default_hooks.checkpoint"] = dict(interval=1, max_keep_ckpts=1)
    runs.train(tiny_config, overrides)
    assert "Resuming from run/iter_2.pth" in capsys.readouterr().out
    assert has_same_weights("run/iter_4.pth", "run/superseded_1/iter_4.pth")
    # Repeating the command continues the new branch.
    runs.train(tiny_config, {**overrides, "train_cfg.max_iters": 5})
    assert "Resuming from run/iter_4.pth" in capsys.readouterr().out
    for path, data in files.items():
        assert (
            path if path.name == "iter_2.pth" else "run/superseded_1" / path.relative_to("run")
        ).read_bytes() == data


def test_resuming_from_another_directory_leaves_it_untouched(tiny_config, two_checkpoints):
    files = read_files(two_checkpoints)
    overrides = {"work_dir": "run", "resume": True, "ema": True, "load_from": str(two_checkpoints / "iter_2.pth")}
    runs.train(tiny_config, overrides | {"train_cfg.val_interval": 2, "default_hooks.checkpoint.max_keep_ckpts": None})
    assert sorted(path.name for path in Path("run").glob("iter_*")) == ["iter_2.pth", "iter_4.pth"]
    assert has_same_weights("run", two_checkpoints) and read_files(two_checkpoints) == files


@pytest.mark.usefixtures("copied_run")
def test_load_from_is_never_ignored(tiny_config, two_checkpoints):
    for path, expected in [("run/best.pth", "no optimizer state"), (two_checkpoints / "iter_2.pth", "did not start")]:
        with pytest.raises(UserError, match=expected):
            runs.train(tiny_config, {**RESUME_OVERRIDES, "load_from": str(path)})


def test_a_fine_tuning_command_with_resume_starts_and_then_continues(capsys, tiny_config, trained_run):
    overrides = {**RESUME_OVERRIDES, "load_from": str(trained_run / "best.pth"), "randomness.seed": 3}
    runs.train(tiny_config, overrides | {"train_cfg.max_iters": 1})
    assert "Starting at step 0" in capsys.readouterr().out
    runs.train(tiny_config, overrides | {"train_cfg.max_iters": 2})
    assert "Resuming from run/iter_1.pth" in capsys.readouterr().out
