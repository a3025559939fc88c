"""A command replaces only its own earlier result of the same input, unless it is given --overwrite."""

import shutil
import time
from pathlib import Path

import numpy as np
import pytest

from i2i_zoo.engine import runs
from tests.helpers import make_test_image, write_test_video
from tests.inference.test_convert import build_official_resnet, save_legacy_file


def read_files(output):
    return {path: path.read_bytes() for path in ([output] if output.is_file() else output.iterdir())}


@pytest.fixture
def check_overwriting(run_cli, run_cli_expect_error):
    """Checks the overwriting rule on two commands that write `output` from different inputs."""

    def check(first, second, output):
        run_cli(*first)
        run_cli(*first)
        before = read_files(Path(output))
        assert "the result of another input" in run_cli_expect_error(*second)
        assert read_files(Path(output)) == before
        assert not any(bytes(Path.cwd()) in content for content in before.values())
        run_cli(*second, "--overwrite")
        assert read_files(Path(output)) != before
        for path in before:
            path.write_text("unrelated content")
        assert "not marked as an earlier result" in run_cli_expect_error(*second)
        assert {path.read_text() for path in before} == {"unrelated content"}

    return check


@pytest.mark.parametrize(("name", "output"), [("", "out"), ("a.jpg", "out.jpg"), ("a.mp4", "out.mkv")])
def test_translate_replaces_only_its_own_result(check_overwriting, trained_run, name, output):
    for seed, directory in enumerate(["day1", "day2"]):
        Path(directory).mkdir()
        make_test_image(20, 12, seed).save(f"{directory}/a.jpg")
        write_test_video(f"{directory}/a.mp4", [np.array(make_test_image(20, 12, seed))])
    check_overwriting(
        *(["translate", trained_run, Path(directory, name), output] for directory in ("day1", "day2")), output
    )


def test_translate_refuses_to_replace_an_unrelated_file_or_its_input(
    run_cli, run_cli_expect_error, trained_run, council_run
):
    for seed, name in enumerate(["a.jpg", "b.jpg"]):
        make_test_image(20, 12, seed).save(name)
    before = read_files(Path())
    assert "--overwrite" in run_cli_expect_error("translate", trained_run, "a.jpg", "b.jpg")
    assert "would overwrite an input" in run_cli_expect_error("translate", trained_run, "a.jpg", "a.jpg", "--overwrite")
    assert read_files(Path()) == before
    # The input is identified by its content, whatever its name and the model.
    run_cli("translate", trained_run, "a.jpg", "out.png")
    run_cli("translate", council_run, shutil.copy("a.jpg", "moved.jpg"), "out.png")


def test_export_replaces_only_its_own_result(check_overwriting, run_cli_expect_error, trained_run, council_run):
    check_overwriting(
        *(["export", run, "model.safetensors"] for run in (trained_run, council_run)), "model.safetensors"
    )
    Path("model.onnx").write_text("unrelated content")
    assert "--overwrite" in run_cli_expect_error("export", trained_run, "model.onnx")


def test_convert_replaces_only_its_own_result(check_overwriting):
    for name in ("a.pth", "b.pth"):
        save_legacy_file(build_official_resnet(), name)
    check_overwriting(*(["convert", name, "model.pth"] for name in ("a.pth", "b.pth")), "model.pth")


def test_compare_replaces_only_its_own_result(check_overwriting, trained_run, council_run):
    check_overwriting(*(["compare", run, "--out", "out", "--count", 1] for run in (trained_run, council_run)), "out")


def test_analyze_replaces_only_its_own_result(check_overwriting, trained_run):
    for seed, name in enumerate(["a.png", "b.png"]):
        make_test_image(20, 12, seed).save(name)
    check_overwriting(
        *(["analyze", trained_run, "--image", name, "--out", "out"] for name in ("a.png", "b.png")), "out"
    )


def test_test_replaces_only_its_own_scores(check_overwriting, tiny_config, trained_run, data_root):
    command = ["test", tiny_config, trained_run, "--work-dir", "scored", "--out", "scores.json"]
    command += ["--cfg-options", "val_evaluator.swd=None"]
    check_overwriting(command, [*command, "--test-source", data_root / "trainA"], "scores.json")


def test_two_tests_in_one_second_get_a_directory_each(tiny_config, trained_run, monkeypatch):
    now = time.localtime()
    monkeypatch.setattr(time, "localtime", lambda *_: now)
    for _ in range(2):
        runs.test(tiny_config, trained_run, {"work_dir": "scored", "val_evaluator.swd": None})
    directories = sorted(Path("scored").iterdir())
    assert [path.name.removeprefix(directories[0].name) for path in directories] == ["", "_2"]
    assert all((path / "metrics.json").exists() and (path / f"{path.name}.log").exists() for path in directories)
