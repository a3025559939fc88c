import csv
import json
import re
import shutil
import statistics
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from i2i_zoo.analysis.comparison_figures import create_grid_rows
from i2i_zoo.analysis.runs import Run
from i2i_zoo.analysis.settings import abbreviate_keys, extract_settings, find_differing_keys
from i2i_zoo.checkpoint.format import open_checkpoint, read_checkpoint
from i2i_zoo.checkpoint.metadata import read_meta
from i2i_zoo.data.arrays import rescale_values
from i2i_zoo.data.images import write_image
from i2i_zoo.engine import runs
from i2i_zoo.engine.hooks import progress
from i2i_zoo.evaluation.reports import format_markdown_table
from tests.helpers import ROOT, make_test_image


def read_markdown(directory="work_dirs/comparison"):
    lines = Path(directory, "table.md").read_text().partition("\n\n")[0].splitlines()
    header, _, *rows = (re.split(r"\s*(?<!\\)\|\s*", line)[1:-1] for line in lines)
    return [dict(zip(header, row, strict=True)) for row in rows]


def read_csv(directory="work_dirs/comparison"):
    with Path(directory, "table.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def write_run(directory, seed, score, seconds=60, step=4, **config):
    """Write a work directory with no weights, and one validation at `step`."""
    (log := Path(directory, "20260101_000000/vis_data/scalars.json")).parent.mkdir(parents=True)
    entries = [{"time/training": seconds}, {"loss/gan": 1.0}, {"val/swd": score, "count/outputs": 6}]
    log.write_text("".join(json.dumps(entry | dict(step=step)) + "\n" for entry in entries))
    config = dict(image_size=16, work_dir=directory, randomness=dict(seed=seed)) | config
    meta = dict(format_version=2, config=config, config_name="mine", seed=seed, iter=step, max_iters=4)
    torch.save(dict(meta=meta, state_dict={}), Path(directory, f"iter_{step}.pth"))


def write_scores(path, swd, **protocol):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(dict(swd=swd, protocol=protocol)))


def test_the_table_has_the_scores_that_test_gives(run_cli, tiny_config, council_run):
    runs.train(
        tiny_config, {"work_dir": "a", "train_cfg.val_interval": 1, "optim_wrapper.generator.optimizer.lr": 0.05}
    )
    best, last = (runs.test(tiny_config, checkpoint)["swd"] for checkpoint in ("a/best.pth", "a"))
    run_cli("compare", "a", council_run)
    *rows, council = read_csv()
    expected = {"last validation": last, "best validation": best, "test of best.pth": best, "test": last}
    scores = {row["scored"]: float(row["swd"]) for row in rows if row["run"] == "a"}
    assert best != last and scores == pytest.approx(expected)
    (council,) = (row for row in [*rows, council] if row["run"] == council_run.name)
    assert (rows[0]["outputs"], rows[0]["real"], rows[0]["size"], council["step"]) == ("6", "4", "16", "3")
    assert (rows[0]["model"], council["model"]) == ("CUT", "CouncilGAN")
    grid = np.array(Image.open("work_dirs/comparison/grid.png"))
    assert len(np.unique(grid[4:, -130:].reshape(3, -1), axis=0)) == 3
    assert Path("work_dirs/comparison/curves.png").exists()


def test_seeds_are_grouped_as_the_mean_and_the_sample_standard_deviation(run_cli):
    scores = {width: np.random.default_rng(width).uniform(10, 20, 3).tolist() for width in (8, 16)}
    for width, values in scores.items():
        for seed, score in enumerate(values):
            model = dict(generator=dict(width=width, num_blocks=2))
            write_run(f"sweep/width={width},seed={seed}", seed, score, 3000 * (seed + 1), model=model)
    run_cli("compare", "sweep", "sweep/width=8,seed=0")
    for (width, values), text, numbers in zip(scores.items(), read_markdown(), read_csv(), strict=True):
        mean, std = statistics.mean(values), statistics.stdev(values)
        expected = dict(run="mine", width=str(width), seeds="0, 1, 2", scored="last validation", step="4")
        assert text == expected | {"swd": f"{mean:.2f} ± {std:.2f}", "training time": "1:40:00"}
        assert [float(numbers[key]) for key in ("swd", "swd std", "training time (s)")] == pytest.approx(
            [mean, std, 6000]
        )
        assert rf"{mean:.2f} $\pm$ {std:.2f}" in Path("work_dirs/comparison/table.tex").read_text()
    write_run("sweep/width=32,seed=0", 0, 1.0)
    assert "width=32" in run_cli("compare", "sweep", "sweep/width=8,seed=0")


def test_a_repeated_seed_is_not_averaged_and_an_unfinished_run_warns(run_cli):
    for name, seed, score, step in [("a", 0, 1.0, 4), ("b", 0, 2.0, 4), ("c", 1, 4.0, 2)]:
        write_run(name, seed, score, step=step)
    with pytest.warns(match="1 of 3 runs have not reached their last step: c"):
        run_cli("compare", "a", "b", "c")
    cells = [(row["seeds"], row["step"], row["swd"]) for row in read_csv()]
    assert cells == [("0, 1", "2 to 4", "2.5"), ("0", "4", "2.0")]


def test_tests_are_grouped_by_protocol_and_score_files_and_references_get_rows(run_cli, run_cli_expect_error):
    protocol = dict(step=4, references=dict(inputs=dict(swd=9.0)))
    for seed in (0, 1):
        write_run(f"run{seed}", seed, 0.5)
        write_scores(f"run{seed}/test/1/metrics.json", 100.0, **protocol)
        write_scores(f"run{seed}/test/2/metrics.json", 1.0 + seed, **protocol)
    write_scores("run1/test/3/metrics.json", 7.0, step=4, direction="BtoA")
    write_scores("run1/test/4/metrics.json", 8.0, step=4, direction="AtoB", to="roses", data_root=".")
    write_scores("other.json", 3.0, command="score")
    with pytest.warns(match="differ in direction"):
        run_cli("compare", "run0", "run1", "other.json", "--rows", "test", "reference", "--metrics", "swd")
    assert [(row["run"], row["seeds"], row["direction"], row["swd"]) for row in read_csv()] == [
        ("mine", "0, 1", "AtoB", "1.5"),
        ("mine", "1", "BtoA", "7.0"),
        ("mine", "1", "to roses", "8.0"),
        ("other", "", "", "3.0"),
        ("untranslated inputs", "", "AtoB", "9.0"),
    ]
    assert "data" not in read_csv()[0]
    assert "Did you mean 'swd'" in run_cli_expect_error("compare", "run0", "--metrics", "sw")
    assert "Did you mean 'other.json'" in run_cli_expect_error("compare", "others.json")
    for text in ("", "[]", '{"swd": 1}', '{"swd": "x", "protocol": {}}'):
        Path("invalid.json").write_text(text)
        assert "does not hold the scores" in run_cli_expect_error("compare", "invalid.json")


def test_no_file_has_an_absolute_path(run_cli, tmp_path):
    for name in ("first", "second"):
        root = f"/private/user/{name}/images"
        write_run(f"{name}/run", 0, 1.0, data_root=root, load_from=f"{root}/a.pth", model=dict(files=[root]))
    write_scores("other.json", 3.0, data_root="/private/user/third/images")
    with pytest.warns(match="differ in data"):
        run_cli("compare", tmp_path / "first/run", tmp_path / "second/run", tmp_path / "other.json", "--out", "out")
    assert [(row["run"], row["data"]) for row in read_csv("out")] == [
        ("first/run", "first/images"),
        ("second/run", "second/images"),
        ("other", "third/images"),
    ]
    assert not any(re.search(rb"private|" + bytes(tmp_path), path.read_bytes()) for path in Path("out").iterdir())


def test_an_edited_csv_file_is_not_replaced(run_cli, run_cli_expect_error):
    write_run("run", 0, 1.0)
    run_cli("compare", "run")
    with Path("work_dirs/comparison/table.csv").open("a") as file:
        file.write("a note")
    assert "table.csv' exists and is not marked" in run_cli_expect_error("compare", "run")


def test_a_key_that_only_another_type_has_gets_no_column():
    configs = [
        dict(block=dict(type="A", heads=2, width=1), betas=(0, 1), work_dir="a"),
        dict(block=dict(type="B", window=3, width=2), betas=[0, 1], work_dir="b"),
        dict(block=dict(type="B", window=3, width=2, shift=True), betas=[0, 1]),
    ]
    assert find_differing_keys([*map(extract_settings, configs)]) == ["block.type", "block.width", "block.shift"]


def test_abbreviated_keys_are_short_and_distinct():
    keys = ["model.generator.width", "model.discriminator.width", "model.block.type", "a.pipeline.0.type", "x.size"]
    expected = ["generator.width", "discriminator.width", "block", "pipeline.0", "x.size"]
    assert list(abbreviate_keys(keys, ["size"]).values()) == expected
    random = np.random.default_rng(0)
    for _ in range(200):
        keys = {".".join(random.choice(["a", "b", "type", "0"], random.integers(1, 4))) for _ in range(6)}
        assert len(set(abbreviate_keys(keys, ["a"]).values()) - {"a"}) == len(keys)


def test_read_meta_equals_the_meta_of_the_complete_checkpoint(trained_run):
    for path in [trained_run, trained_run / "best.pth", ROOT / "tests/engine/format_1/cut.pth"]:
        assert read_meta(path) == open_checkpoint(path)[1]["meta"]
    shutil.copytree(trained_run, "run")
    Path("run/iter_9.pth").write_text("truncated")
    with pytest.warns(match="is corrupt"):
        assert read_meta(Path("run"))["iter"] == 4


def test_read_meta_calls_no_function_that_the_file_names():
    class Payload:
        def __reduce__(self):
            return shutil.copy, ("a.pth", "copy.pth")

    torch.save(dict(meta=dict(format_version=2, value=Payload())), "a.pth")
    assert read_meta(Path("a.pth"))["value"] is None and not Path("copy.pth").exists()


def test_a_resumed_run_has_one_curve_and_the_time_of_both_parts_without_validation(tiny_config, monkeypatch):
    # A step takes a second, and a validation batch 100 seconds.
    durations = []
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: sum(durations)))
    monkeypatch.setattr(progress.ProgressHook, "before_train_iter", lambda *_, **__: durations.append(1))
    monkeypatch.setattr(progress.ProgressHook, "before_val_iter", lambda *_, **__: durations.append(100))
    overrides, seconds = {"work_dir": "a", "resume": True, "train_cfg.val_interval": 2}, []
    for steps in (2, 4):
        runner = runs.train(tiny_config, overrides | {"train_cfg.max_iters": steps})
        log = (runner.work_directory / runner.timestamp).rename(f"a/{steps}") / "vis_data/scalars.json"
        log.write_text(log.read_text() + '{"val/sw')
        seconds.append(Run(Path("a"), "a").seconds)
    assert list(Run(Path("a"), "a").validations) == [2, 4] and seconds == [2, 4]


def test_a_run_that_scores_whole_images_has_the_native_size_and_not_its_crop_size(run_cli):
    runs.train("quickstart/ittr", {"work_dir": "run", "train_cfg.max_iters": 1, "train_dataloader.num_workers": 0})
    run_cli("test", "quickstart/ittr", "run", "--no-references")
    write_scores("native.json", 1.0, command="score", image_size=None)
    write_scores("resized.json", 1.0, command="score", image_size=32)
    with pytest.warns(match="differ in size"):
        run_cli("compare", "run", "native.json", "resized.json", "--rows", "last", "test", "--count", 0)
    assert [row["size"] for row in read_csv()] == ["native", "native", "native", "32"]


def test_differing_protocols_warn_and_special_characters_are_escaped(
    run_cli, run_cli_expect_error, tiny_config, trained_run
):
    special_name = r"_a|b $\frac$ <i>"
    shutil.copytree(trained_run, special_name)
    write_run("larger", 0, 1.0, image_size=20)
    runs.train(tiny_config, dict(work_dir="unscored", val_dataloader=None))
    with pytest.warns(match="differ in data and size"):
        run_cli("compare", special_name, "unscored", "larger", "--out", "out", "--count", 0)
    assert [row["run"] for row in read_markdown("out")] == [r"\_a\|b \$\\frac\$ \<i\>", "unscored", "larger"]
    assert read_markdown("out")[1]["swd"] == "-" and not Path("out/grid.png").exists()
    assert "takes work directories" in run_cli_expect_error("compare", trained_run / "best.pth")


def test_a_table_has_a_column_for_every_key():
    assert format_markdown_table([dict(a_b=0.123456), dict(c="x\ny")]).splitlines() == [
        "| a_b    | c   |",
        "| ------ | --- |",
        "| 0.1235 |     |",
        "|        | x y |",
    ]


def test_the_grid_of_a_12_bit_run_is_that_of_the_8_bit_run(trained_run):
    checkpoint = read_checkpoint(trained_run / "iter_4.pth")
    checkpoint["meta"]["images"]["white_level"] = [4095, 1023]
    Path("run").mkdir()
    torch.save(checkpoint, "run/iter_4.pth")
    pixels = np.array(make_test_image(16, 16))
    write_image(pixels, Path("8/a.png"))
    write_image(rescale_values(pixels, 4095 / 255), Path("12/a.png"))
    grids = [create_grid_rows([Run(Path("run"), "run")], Path(name), 1) for name in ("8", "12")]
    assert list(grids[0]) == ["(input)", "run"]
    torch.testing.assert_close(grids[0], grids[1], atol=2, rtol=0)


def test_compare_and_analyze_read_each_checkpoint_file_once(run_cli, trained_run, monkeypatch):
    make_test_image(20, 20).save("a.png")
    loaded_files, load = [], torch.load
    monkeypatch.setattr(torch, "load", lambda file, **kwargs: loaded_files.append(file) or load(file, **kwargs))
    run_cli("compare", trained_run)
    assert len(loaded_files) == 1  # For the grid. The table needs no tensor.
    run_cli("analyze", trained_run, "--image", "a.png")
    assert len(loaded_files) == 2


def test_values_above_their_limits_are_refused(run_cli_expect_error, trained_run):
    assert "limit of 128" in run_cli_expect_error("compare", trained_run, "--count", 10**6)
    assert "limit of 2,048" in run_cli_expect_error("analyze", trained_run, "--image-size", 10**5)
    assert "limit of 2,048" in run_cli_expect_error("analyze", "quickstart/ittr", "--cfg-options", "image_size=8000")
