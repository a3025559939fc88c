"""Config values that depend on the device or on the image size."""

import json
import random
from pathlib import Path

import pytest

from i2i_zoo.checkpoint.format import read_checkpoint
from i2i_zoo.cli import sweep
from i2i_zoo.engine.config import load_config
from i2i_zoo.engine.runs import training
from i2i_zoo.errors import UserError
from tests.helpers import train_small

CONFIG = """
_base_ = "i2i_zoo::cut/cut_horse2zebra"
image_size = dict(_by_device_=dict(default=128, cuda=256))
train_dataloader = dict(batch_size=dict(_by_device_=dict(default=2, cuda=3)))
model = dict(taps=["input", dict(_by_image_size_={"default": "down1", 192: "down2"})])
"""


@pytest.fixture(autouse=True)
def write_config(isolate_test_environment):
    Path("selected.py").write_text(CONFIG)


@pytest.mark.parametrize(
    ("device_type", "overrides", "expected"),
    [
        ("cpu", {}, (128, 2, "down1")),
        ("mps", {}, (128, 2, "down1")),
        ("cuda", {}, (256, 3, "down2")),
        ("cuda", {"image_size": 128, "train_dataloader.batch_size": 2}, (128, 2, "down1")),
        ("cpu", {"image_size": 192}, (192, 2, "down2")),
        ("cpu", {"image_size": (512, 191)}, ([512, 191], 2, "down1")),
    ],
)
def test_selectors_follow_the_device_and_the_overridden_size(device_type, overrides, expected):
    cfg = load_config("selected.py", overrides, device_type)
    assert (cfg.image_size, cfg.train_dataloader.batch_size, cfg.model.taps[1]) == expected


def test_a_derived_config_replaces_a_selector_and_sets_the_size_for_the_others():
    Path("derived.py").write_text('_base_ = "selected.py"\nimage_size = 128')
    cfg = load_config("derived.py", device_type="cuda")
    assert (cfg.image_size, cfg.train_dataloader.batch_size, cfg.model.taps[1]) == (128, 3, "down1")


@pytest.mark.parametrize("seed", range(10))
def test_the_largest_reached_minimum_applies_in_any_order_of_json_keys(seed):
    rng = random.Random(seed)
    minimums, size = rng.sample(range(1, 200), 5), rng.randrange(1, 200)
    cases = {minimum: minimum for minimum in minimums} | dict(default=0)
    Path("a.json").write_text(json.dumps(dict(image_size=size, model=dict(value=dict(_by_image_size_=cases)))))
    assert load_config("a.json").model.value == max(each for each in [0, *minimums] if each <= size)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"ema": dict(_by_device_=dict(cuda=True))}, "ema._by_device_ must be a dict with the key 'default'"),
        ({"ema": dict(_by_device_=dict(default=False, gpu=True))}, "key of ema._by_device_ 'gpu'"),
        ({"ema": dict(_by_image_size_=dict(default=False, large=True))}, "minimum image sizes .* not 'large'"),
        ({"image_size": dict(_by_image_size_=dict(default=64))}, "does not itself depend"),
        ({"train_dataloader.batch_size.cuda": 4}, "batch_size is selected by _by_device_"),
    ],
)
def test_an_invalid_selector_is_explained(overrides, expected):
    with pytest.raises(UserError, match=expected):
        load_config("selected.py", overrides)


@pytest.mark.parametrize(("first", "second", "batch_size"), [("cuda", "cpu", 3), ("cpu", "cuda", 2)])
def test_a_run_resumes_with_the_values_of_its_first_device(data_root, monkeypatch, first, second, batch_size):
    for step_count, device_type in enumerate([first, second, second], 1):
        monkeypatch.setattr(training, "get_default_device_type", lambda value=device_type: value)
        train_small("selected.py", data_root, resume=True, **{"train_cfg.max_iters": step_count})
    assert read_checkpoint(Path("run/iter_3.pth"))["meta"]["config"]["train_dataloader"]["batch_size"] == batch_size


def test_a_sweep_records_the_values_of_its_jobs_and_refuses_mixed_devices(run_cli, run_cli_expect_error, monkeypatch):
    runs, create_runs = [], sweep._create_runs
    monkeypatch.setattr(sweep, "_create_runs", lambda *args: runs.extend(create_runs(*args)) or runs)
    flags = ["sweep", "selected.py", "--seeds", 0, "--dry-run"]
    run_cli(*flags, "--slurm")
    run_cli(*flags, "--devices", "cpu")
    assert [run.settings["image_size"] for run in runs] == [256, 128]
    monkeypatch.setattr("i2i_zoo.utils.devices.resolve_device", str)
    assert "must be of one type" in run_cli_expect_error(*flags, "--devices", "cpu", "cuda:0")
