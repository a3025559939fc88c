"""Reading the formats that torch wrote before 1.6, which torch itself now opens only by running the file's code.

FID's Inception, DRN and the released CUT and CycleGAN models are such files. Each is five pickles (a magic number, a
version, system information, the contents, the storages' keys), and then each storage's length and values. The first
torchvision ResNets are older still: a tar archive of the storages, the tensors' shapes and the pickled contents.
"""

import io
import pickle
import pickletools
import struct
import tarfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

_MAGIC = pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2)
_STORAGE_DTYPES = dict(
    FloatStorage=torch.float32,
    DoubleStorage=torch.float64,
    HalfStorage=torch.float16,
    BFloat16Storage=torch.bfloat16,
    LongStorage=torch.int64,
    IntStorage=torch.int32,
    ByteStorage=torch.uint8,
    BoolStorage=torch.bool,
)


class _TensorView(NamedTuple):
    """A placeholder for a tensor, so that no pickle can call methods on a real one."""

    key: str
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int


class _Parameter:
    """A placeholder for a parameter of torch 0.3 or earlier, whose first argument or state is its tensor."""

    def __init__(self, view: _TensorView | None = None, *_: Any) -> None:
        self.view = view

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.view = state[0]


class _RestrictedUnpickler(pickle.Unpickler):
    """An unpickler that imports nothing. The few globals that weight files use resolve to placeholders."""

    def __init__(self, file: io.BytesIO, dtypes: dict[str, torch.dtype]) -> None:
        super().__init__(file, encoding="utf-8")
        self.file, self.dtypes = file, dtypes

    def load(self) -> Any:
        """Validate the next pickle's lengths and memo indices, for which the unpickler allocates, and load it."""
        start, file_size = self.file.tell(), self.file.seek(0, io.SEEK_END)
        self.file.seek(start)
        # `genops` raises ValueError for a length that exceeds the rest of the file.
        for opcode, argument, _ in pickletools.genops(self.file):
            if (opcode.name.endswith("PUT") or opcode.name == "FRAME") and int(argument or 0) > file_size:
                raise pickle.UnpicklingError(f"{opcode.name} {argument} exceeds the file's size")
        self.file.seek(start)
        return super().load()

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda storage, offset, size, stride, *_: _TensorView(
                    storage[0], size, stride, storage[1] + offset
                )
            case "torch._utils", "_rebuild_parameter":
                return lambda view, *_: view
            case "torch.nn.parameter", "Parameter":
                return _Parameter
            case "torch" | "torch.cuda", _ if name.replace("Tensor", "Storage") in _STORAGE_DTYPES:
                return name
        raise pickle.UnpicklingError(f"{module}.{name} is not part of a tensor")

    def persistent_load(self, saved: Any) -> tuple[str, int]:
        """Return the storage's key, and the offset of this view in it."""
        _, storage_type, key, _, _, view = saved
        self.dtypes[key] = _STORAGE_DTYPES[storage_type]
        return key, 0 if view is None else view[1]


class _TarUnpickler(_RestrictedUnpickler):
    def __init__(self, file: io.BytesIO, views: dict[int, _TensorView]) -> None:
        super().__init__(file, {})
        self.views = views

    def persistent_load(self, saved: Any) -> Any:
        return self.views[int(saved)]


def is_legacy_format(path: Path) -> bool:
    """Return whether the file `path` starts like one of the two legacy formats."""
    with path.open("rb") as file:
        header = file.read(tarfile.BLOCKSIZE)
    return header.startswith(_MAGIC) or header[257:262] == b"ustar"


def read_legacy_format(path: Path) -> Any:
    """Return the contents of the legacy file `path`: nested dicts, with their tensors on the CPU."""
    if not (data := path.read_bytes()).startswith(_MAGIC):
        return _read_tar_format(data)
    file = io.BytesIO(data)
    dtypes: dict[str, torch.dtype] = {}
    *_, contents, keys = (_RestrictedUnpickler(file, dtypes).load() for _ in range(5))
    return _materialize_tensors(contents, {key: _read_storage(file, dtypes[key]) for key in keys}, set())


def _read_tar_format(data: bytes) -> Any:
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
        members = map(archive.getmember, ("storages", "tensors", "pickle"))
        storage_file, tensor_file, contents_file = (
            io.BytesIO(data[member.offset_data : member.offset_data + member.size]) for member in members
        )
    storages, views = {}, {}
    for _ in range(_RestrictedUnpickler(storage_file, {}).load()):
        key, _, storage_type = _RestrictedUnpickler(storage_file, {}).load()
        storages[key] = _read_storage(storage_file, _STORAGE_DTYPES[storage_type])
    slices = {key: (root_key, offset) for key, root_key, offset, _ in _RestrictedUnpickler(storage_file, {}).load()}
    for _ in range(_RestrictedUnpickler(tensor_file, {}).load()):
        key, storage_key, _ = _RestrictedUnpickler(tensor_file, {}).load()
        root_key, start = slices.get(storage_key, (storage_key, 0))
        (rank,) = struct.unpack("<i4x", tensor_file.read(8))
        *sizes, offset = struct.unpack(f"<{2 * rank + 1}q", tensor_file.read(16 * rank + 8))
        views[key] = _TensorView(root_key, tuple(sizes[:rank]), tuple(sizes[rank:]), start + offset)
    return _materialize_tensors(_TarUnpickler(contents_file, views).load(), storages, set())


def _read_storage(file: io.BytesIO, dtype: torch.dtype) -> Tensor:
    length = int.from_bytes(file.read(8), "little") * dtype.itemsize
    if len(values := bytearray(file.read(length))) != length:
        raise EOFError
    return torch.frombuffer(values, dtype=dtype) if length else torch.empty(0, dtype=dtype)


def _materialize_tensors(value: Any, storages: dict[str, Tensor], visited_ids: set[int]) -> Any:
    value = value.view if isinstance(value, _Parameter) else value
    if isinstance(value, _TensorView):
        return storages[value.key].as_strided(value.size, value.stride, value.offset)
    if isinstance(value, dict) and id(value) not in visited_ids:
        visited_ids.add(id(value))
        for key in value:
            value[key] = _materialize_tensors(value[key], storages, visited_ids)
    return value
