"""Configuring glibc's allocator for a CPU's large, short-lived tensors."""

import ctypes
import mmap
import platform
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_LARGE_BLOCK, _HUGE_PAGE, _HUGE_HEAP = 2**20, 2**21, 2**32


def _load_glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def map_large_blocks() -> None:
    """Keep large blocks off the heap, until `keep_freed_memory`.

    The first step allocates many small, long-lived objects, such as compiled graphs. Among that step's tensors they
    would fragment the heap, and ITTR would need a quarter more memory.
    """
    if libc := _load_glibc():
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK)


@cache
def keep_freed_memory() -> None:
    """Reuse freed memory, in huge pages, instead of returning it to the system and faulting it in again."""
    if not (libc := _load_glibc()):
        return
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    # madvise applies only to mapped addresses. They take no memory until they are written.
    libc.malloc.restype = ctypes.c_void_p
    if block := libc.malloc(ctypes.c_size_t(_HUGE_HEAP)):
        start = block + -block % _HUGE_PAGE
        libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(_HUGE_HEAP - _HUGE_PAGE), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(block))
