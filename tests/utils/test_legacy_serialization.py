"""Weights in the format of torch before 1.6."""

import hashlib
import io
import os
import pickle
import random
import struct
import tarfile
from pathlib import Path

import pytest
import timm
import torch

from i2i_zoo.errors import UserError
from i2i_zoo.utils.pretrained import fetch_weights, load_timm_model, read_weights


def save_legacy_file(contents):
    torch.save(contents, "old.pth", _use_new_zipfile_serialization=False)
    return Path("old.pth")


def test_tensors_of_every_dtype_and_layout_round_trip():
    block = torch.randn(4, 5, 6)
    state = torch.nn.BatchNorm2d(3).state_dict(keep_vars=True)
    state |= dict(block=block, view=block[1:, ::2].mT, half=block.half(), wide=block.double(), none=torch.zeros(0))
    contents = dict(epoch=3, state_dict=state, duplicate=state)
    torch.testing.assert_close(read_weights(save_legacy_file(contents)), contents, rtol=0, atol=0)


def test_a_pickled_call_is_not_run():
    class Call:
        def __reduce__(self):
            return os.mkdir, ("made",)

    with pytest.raises(UserError, match="not a file of PyTorch weights"):
        read_weights(save_legacy_file(dict(weight=Call())))
    assert not Path("made").exists()


def test_a_truncated_file_is_rejected_and_a_modified_one_is_read_or_rejected():
    path, rng = save_legacy_file(torch.nn.Linear(2, 3).state_dict()), random.Random(0)
    contents = path.read_bytes()
    for length in range(len(contents)):
        path.write_bytes(contents[:length])
        with pytest.raises(UserError, match="corrupt"):
            read_weights(path)
    error_count = 0
    for _ in range(300):
        index = rng.randrange(15, len(contents))
        path.write_bytes(contents[:index] + rng.randbytes(1) + contents[index + 1 :])
        try:
            read_weights(path)
        except UserError:
            error_count += 1
    assert 0 < error_count < 300


@pytest.mark.parametrize("is_zip", [False, True])
def test_running_out_of_memory_on_an_intact_file_is_not_reported_as_corruption(monkeypatch, is_zip):
    def raise_memory_error(*args, **kwargs):
        raise MemoryError

    torch.save(dict(weight=torch.ones(2)), "weights.pth", _use_new_zipfile_serialization=is_zip)
    monkeypatch.setattr(torch, "load" if is_zip else "frombuffer", raise_memory_error)
    with pytest.raises(MemoryError):
        read_weights(Path("weights.pth"))
    Path("weights.pth").write_bytes(Path("weights.pth").read_bytes()[:-5])
    with pytest.raises(UserError, match="corrupt"):
        read_weights(Path("weights.pth"))


@pytest.mark.parametrize("opcode", [pickle.BINBYTES8, pickle.BINUNICODE8, pickle.BYTEARRAY8, pickle.FRAME, pickle.PUT])
def test_a_huge_length_in_a_pickle_is_reported_as_corruption(opcode):
    path = save_legacy_file({})
    argument = b"%d\n" % 2**50 if opcode == pickle.PUT else struct.pack("<Q", 2**50)
    # The first pickle, the magic number, has 15 bytes.
    path.write_bytes(path.read_bytes()[:15] + pickle.NONE + opcode + argument + pickle.STOP)
    with pytest.raises(UserError, match="corrupt"):
        read_weights(path)


def save_as_tar(state):
    """Save float32 tensors as parameters in torch 0.1's format, each at offset 1 in a slice of its storage."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return str(id(value)) if type(value) is torch.Tensor else None

        def reducer_override(self, value):
            if type(value) is torch.nn.Parameter:
                return torch.nn.Parameter, (), (tensors[id(value)], None, None, True, False)
            return NotImplemented

    parameters = {name: torch.nn.Parameter(tensor) for name, tensor in state.items()}
    tensors = {id(parameters[name]): tensor for name, tensor in state.items()}
    members = dict.fromkeys(["storages", "tensors"], pickle.dumps(len(state), 2))
    for key, tensor in enumerate(state.values()):
        members["storages"] += pickle.dumps((key, "cpu", torch.FloatStorage), 2) + struct.pack("<q", tensor.numel() + 3)
        members["storages"] += bytes(12) + tensor.numpy().tobytes()
        members["tensors"] += pickle.dumps((id(tensor), -1 - key, torch.FloatTensor), 2)
        members["tensors"] += struct.pack(f"<{2 * tensor.ndim + 2}q", tensor.ndim, *tensor.shape, *tensor.stride(), 1)
    members["storages"] += pickle.dumps([(-1 - key, key, 2, x.numel() + 1) for key, x in enumerate(state.values())], 2)
    Pickler(contents := io.BytesIO(), 2).dump(parameters)
    with tarfile.open("tar.pth", "w") as archive:
        for name, data in (members | dict(pickle=contents.getvalue())).items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return Path("tar.pth")


def test_the_tar_format_is_read_as_torch_reads_it():
    state = dict(weight=torch.randn(2, 3, 4), bias=torch.randn(5))
    path = save_as_tar(state)
    torch.testing.assert_close(read_weights(path), state, rtol=0, atol=0)
    torch.testing.assert_close(torch.load(path, weights_only=False), state, rtol=0, atol=0)
    path.write_bytes(path.read_bytes()[:1200])
    with pytest.raises(UserError, match="corrupt"):
        read_weights(path)


@pytest.mark.parametrize("layout", ["plain", "training checkpoint", "tar"])
def test_a_backbone_loads_from_a_legacy_file(layout):
    state = {key: value for key, value in timm.create_model("test_resnet").state_dict().items() if value.ndim}
    wrapped = dict(epoch=1, state_dict={f"module.{key}": value for key, value in state.items()})
    path = save_as_tar(state) if layout == "tar" else save_legacy_file(state if layout == "plain" else wrapped)
    loaded = load_timm_model("test_resnet", str(path), "").state_dict()
    torch.testing.assert_close({key: loaded[key] for key in state}, state, rtol=0, atol=0)


def test_a_download_is_verified_and_cached(monkeypatch):
    monkeypatch.setenv("TORCH_HOME", "cache")
    path = save_legacy_file(dict(weight=torch.ones(2)))
    path = path.rename("net-00000000.pth").resolve()
    with pytest.raises(UserError, match="invalid hash"):
        fetch_weights(path.as_uri(), "")
    path = path.rename(f"net-{hashlib.sha256(path.read_bytes()).hexdigest()[:8]}.pth").resolve()
    for _ in range(2):
        assert fetch_weights(path.as_uri(), "")["weight"].tolist() == [1, 1]
        path.unlink(missing_ok=True)
