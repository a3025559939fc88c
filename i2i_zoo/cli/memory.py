"""Reporting out-of-memory errors."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from i2i_zoo.errors import UserError, is_out_of_memory


@contextmanager
def handle_out_of_memory(advice: str) -> Iterator[None]:
    """Turn a failed allocation, on a CPU or a GPU, into an error that gives `advice`."""
    import torch

    with ExitStack() as stack:
        # The CUDA driver maps far more memory than it uses, so a limit would fail too early.
        if sys.platform == "linux" and not torch.cuda.is_available():
            stack.enter_context(_limit_allocations())
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            raise UserError(f"Out of memory. {advice}") from None


@contextmanager
def _limit_allocations() -> Iterator[None]:
    """Set RLIMIT_DATA, so that an allocation fails. Otherwise Linux overcommits, and later kills the process."""
    import resource

    from i2i_zoo.utils.devices import get_memory_limit

    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if soft == resource.RLIM_INFINITY and (limit := get_memory_limit()):
        # The limit counts pages that libraries and threads have mapped but never use, so those are added to it.
        _, resident, _, _, _, mapped, _ = map(int, Path("/proc/self/statm").read_text().split())
        unused_bytes = max(mapped - resident, 0) * os.sysconf("SC_PAGE_SIZE")
        resource.setrlimit(resource.RLIMIT_DATA, (int(0.95 * limit) + unused_bytes, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
