"""Selecting the device on which networks run."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path

import torch

from i2i_zoo.errors import UserError, get_first_line

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_selected_device: ContextVar[torch.device | None] = ContextVar("selected_device", default=None)


def get_selected_device() -> torch.device | None:
    """Return the device of the enclosing `use_device`, or None. Unlike `get_default_device`, it never starts CUDA."""
    return _selected_device.get()


def get_default_device_type() -> str:
    """Return the type of `get_default_device`, without starting CUDA."""
    if (selected := get_selected_device()) is not None:
        return selected.type
    return "cuda" if torch.cuda.is_available() else "cpu"


def get_default_device() -> torch.device:
    """Return the device of the enclosing `use_device`, or else this process's CUDA device if any, or the CPU."""
    if (selected := get_selected_device()) is not None and selected != torch.device("cuda"):
        return selected
    return resolve_device(get_default_device_type())


def resolve_device(name: str | torch.device) -> torch.device:
    """Return the device `name`, with its index if it is a GPU. Raises `UserError` if torch cannot compute on it."""
    if not (match := re.fullmatch(r"cpu|mps(?::0)?|cuda(?::(\d+))?", str(name))):
        raise UserError(f"Unknown device '{name}'. Choose from: cpu, cuda, cuda:INDEX, mps.")
    if match[0] == "cpu":
        return torch.device("cpu")
    if match[0].startswith("mps"):
        if not torch.backends.mps.is_available():
            raise UserError(f"Device '{name}' is not available: it needs macOS on Apple silicon. Use --device cpu.")
        return torch.device("mps", 0)
    if not torch.cuda.is_available():
        cause = "torch finds no NVIDIA GPU and driver" if torch.version.cuda else "this build of torch has no CUDA"
        raise UserError(f"Device '{name}' is not available: {cause}. Use --device cpu.")
    index = torch.cuda.current_device() if match[1] is None else int(match[1])
    if index >= (device_count := torch.cuda.device_count()):
        raise UserError(f"Device '{name}' is not available: the GPU indices run from 0 to {device_count - 1}.")
    check_cuda_kernels(index)
    return torch.device("cuda", index)


@contextmanager
def use_device(name: str | torch.device | None) -> Iterator[None]:
    """Make `name` the default device inside this context. None keeps the current default."""
    with ExitStack() as stack:
        if name is not None:
            device = resolve_device(name)
            if str(name) == "cuda":
                # The index follows the process's current GPU, which a launcher sets later.
                device = torch.device("cuda")
            elif device.type == "cuda":
                stack.enter_context(torch.cuda.device(device))
            stack.callback(_selected_device.reset, _selected_device.set(device))
        yield


@cache
def check_cuda_kernels(index: int) -> None:
    """Raise `UserError` if this build of torch has no kernels for the architecture of GPU `index`."""
    try:
        torch.ones(1, device=f"cuda:{index}").item()
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise
        major, minor = torch.cuda.get_device_capability(index)
        raise UserError(
            f"torch {torch.__version__} supports {', '.join(torch.cuda.get_arch_list())}, but "
            f"{torch.cuda.get_device_name(index)} is sm_{major}{minor} ({get_first_line(error)}). Install a "
            "build of torch for this GPU from https://pytorch.org/get-started/locally, or use --device cpu."
        ) from None


def get_memory_limit() -> int | None:
    """Return the bytes of main memory that the machine or its container has, or None on Windows."""
    if not hasattr(os, "sysconf"):
        return None
    limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if _CONTAINER_LIMIT.exists() and (text := _CONTAINER_LIMIT.read_text().strip()).isdecimal():
        return min(limit, int(text))
    return limit
