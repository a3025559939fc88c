"""The commands `print-config` and `browse-dataset`."""

import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

from i2i_zoo.analysis.dataset_preview import collect_preview_rows
from i2i_zoo.engine.config import load_config
from i2i_zoo.engine.hooks.progress import ProgressHook
from i2i_zoo.engine.runs import train


@pytest.mark.parametrize("path", ["my images", 'it\'s "a"', "C:\\new\\table", "größe\n#1"])
def test_the_printed_config_loads_as_the_resolved_config(run_cli, tiny_config, path):
    text = run_cli("print-config", tiny_config, "--data-root", path, "--max-iters", 7, "--cfg-options", "ema.decay=0.5")
    Path("printed.py").write_text(text, encoding="utf-8")
    expected = load_config(tiny_config, {"data_root": path, "train_cfg.max_iters": 7, "ema.decay": 0.5})
    assert load_config("printed.py").to_dict() == expected.to_dict()


def test_the_preview_has_the_items_that_training_and_validation_receive(tiny_config, monkeypatch):
    batches = []
    for stage in ("before_train_iter", "before_val_iter"):
        monkeypatch.setattr(ProgressHook, stage, lambda *_, data_batch, **__: batches.append(data_batch))
    overrides = {"randomness.seed": 5, "train_dataloader.batch_size": 2}
    train(tiny_config, overrides)
    rows = collect_preview_rows(load_config(tiny_config, overrides), 8, print)
    for key in ("source", "target"):
        actual = rows[f"train\n{key}"][:4] + rows[f"train from 50%\n{key}"][4:]
        assert torch.equal(torch.stack(actual), torch.cat([batch[key] for batch in batches[:4]]))
    assert torch.equal(torch.stack(rows["held out\nsource"]), torch.cat([batch["source"] for batch in batches[4:]]))


def test_the_preview_shows_a_mask_as_a_step_receives_it(tiny_config, data_root):
    Path("masks").mkdir()
    for path in (data_root / "trainA").iterdir():
        Image.new("L", Image.open(path).size, 1).save(Path("masks", path.name))
    cfg = load_config(tiny_config, {"train_dataloader.dataset.source_mask": str(Path("masks").resolve())})
    assert collect_preview_rows(cfg, 1, print)["train\nsource_mask"][0].unique().tolist() == [255]


def test_browse_dataset_replaces_only_its_own_grid(run_cli, run_cli_expect_error, tiny_config, data_root):
    assert "source: 16x16 with 3 x uint8" in run_cli("browse-dataset", tiny_config)
    assert "source: 24x24 with 1 x uint8" in run_cli("browse-dataset", tiny_config, "--image-size", 24, "--channels", 1)
    assert [path.name for path in Path("work_dirs/tiny").iterdir()] == ["dataset.png"]
    shutil.copytree(data_root, "other", ignore=shutil.ignore_patterns("test?"))
    assert "another input" in run_cli_expect_error("browse-dataset", tiny_config, "--data-root", "other")
    assert "held out:" not in run_cli("browse-dataset", tiny_config, "--data-root", "other", "--overwrite")
    assert "end in .png" in run_cli_expect_error("browse-dataset", tiny_config, "--out", "grid.txt")
