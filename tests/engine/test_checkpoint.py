import errno
import os
import sys
from pathlib import Path

import pytest
import torch

from i2i_zoo import Translator
from i2i_zoo.checkpoint.format import read_checkpoint, write_checkpoint
from i2i_zoo.engine import runs
from i2i_zoo.errors import UserError


@pytest.fixture
def checkpoint(trained_run):
    return read_checkpoint(trained_run / "iter_4.pth")


def save_and_open(checkpoint):
    torch.save(checkpoint, "changed.pth")
    return Translator.from_checkpoint("changed.pth")


def test_a_pickled_call_is_not_run(checkpoint):
    class Call:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    with pytest.raises(UserError, match="not an i2i_zoo checkpoint"):
        save_and_open({**checkpoint, "extra": Call()})
    assert not Path("ran").exists()


@pytest.mark.parametrize("parameter", ["block", "act_cfg", "norm_cfg"])
def test_a_stored_config_imports_and_calls_nothing(checkpoint, parameter, monkeypatch, tmp_path):
    Path("named_by_the_file.py").write_text("class Block: ...")
    monkeypatch.syspath_prepend(tmp_path)
    checkpoint["meta"]["config"]["custom_imports"] = dict(imports=["named_by_the_file"])
    checkpoint["meta"]["blueprint"]["generator"][parameter] = dict(type="named_by_the_file.Block")
    with pytest.raises(UserError, match="--imports"):
        save_and_open(checkpoint)
    assert "named_by_the_file" not in sys.modules


def test_a_stored_config_cannot_call_through_mmcv(checkpoint, tiny_config):
    layer = dict(
        type="ConvModule", in_channels=1, out_channels=1, kernel_size=1, padding="ran", padding_mode="os.mkdir"
    )
    call = dict(type="Compose", transforms=[dict(type="os.mkdir", path="ran")])
    checkpoint["meta"]["overrides"]["val_dataloader.dataset.pipeline"] = [call]
    torch.save(checkpoint, "pipeline.pth")
    runs.test(tiny_config, "pipeline.pth")
    checkpoint["meta"]["blueprint"]["generator"]["act_cfg"] = layer
    with pytest.raises(UserError, match="ConvModule"):
        save_and_open(checkpoint)
    assert not Path("ran").exists()


def test_missing_weights_are_an_error(checkpoint):
    del checkpoint["state_dict"]["generators_ema.0.stem.conv.bias"]
    with pytest.raises(UserError, match=r"stem\.conv\.bias, is absent in the checkpoint"):
        save_and_open(checkpoint)


def test_a_newer_format_is_rejected(checkpoint):
    checkpoint["meta"]["format_version"] += 1
    with pytest.raises(UserError, match="Upgrade"):
        save_and_open(checkpoint)


@pytest.mark.parametrize("content", [b"", b"hello", b"\x89PNG\r\n", None])
def test_a_corrupt_file_is_named(trained_run, content):
    Path("bad.pth").write_bytes((trained_run / "best.pth").read_bytes()[:9000] if content is None else content)
    with pytest.raises(UserError, match=r"'bad\.pth' is corrupt"):
        Translator.from_checkpoint("bad.pth")


def test_a_failed_write_leaves_the_old_file(monkeypatch, tmp_path):
    def fail_with_full_disk(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("best.pth").write_text("old")
    monkeypatch.setattr(os, "fsync", fail_with_full_disk)
    with pytest.raises(UserError, match="No space left"):
        write_checkpoint(Path("best.pth"), torch.nn.Linear(1, 1).state_dict(), {})
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_equal_weights_are_stored_once_and_all_are_restored(dtype):
    weight = torch.randn(256, 256, generator=torch.Generator().manual_seed(0)).to(dtype)
    changed = weight.clone()
    changed[-1, -1] += 1
    state = dict(first=weight, copy=weight.clone(), changed=changed, reshaped=weight.reshape(128, 512).clone())
    write_checkpoint(Path("best.pth"), state, {})
    assert 3 < Path("best.pth").stat().st_size / weight.nbytes < 3.1
    torch.testing.assert_close(read_checkpoint(Path("best.pth"))["state_dict"], state, rtol=0, atol=0)
