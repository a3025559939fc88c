"""Timing variants in interleaved repetitions, so that a machine's drift affects all equally.

Each has its own process, so that none inherits another's allocator.
"""

import multiprocessing
import resource
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch


class Timing(NamedTuple):
    """One variant's results. `seconds` is each repetition's time for one unit of work, such as a step or a file."""

    startup_seconds: float
    seconds: list[float]
    unit_count: int
    peak_bytes: int
    details: dict[str, Any]


def _get_peak_bytes() -> int:
    if torch.cuda.is_available():
        # What the process holds. The tensors alone would leave out a CUDA graph's pool.
        return torch.cuda.memory_reserved()
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux starts a child's ru_maxrss at its parent's.
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


class RepetitionClient:
    """A variant's end of the pipe."""

    def __init__(self, pipe: Connection) -> None:
        self.pipe = pipe
        self.start_time = time.perf_counter()

    def wait_for_repetition(self, unit_count: int, collect_details: Callable[[], dict[str, Any]] = dict) -> None:
        """Report the repetition that has just ended, and wait for the next. After the last, report details and exit."""
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.pipe.send((time.perf_counter() - self.start_time, unit_count, _get_peak_bytes()))
        if not self.pipe.recv():
            self.pipe.send(collect_details())
            sys.exit()
        self.start_time = time.perf_counter()


def _run_variant(variant: Callable[[RepetitionClient], None], pipe: Connection) -> None:
    multiprocessing.set_start_method("fork", force=True)  # For the loader, as in any run.
    variant(RepetitionClient(pipe))


class InterleavedBenchmark:
    """Variants, each of which starts at once in its own process, and calls `wait_for_repetition` before each one."""

    def __init__(self, variants: Mapping[str, Callable[[RepetitionClient], None]]) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipes, self.processes = {}, []
        for name, variant in variants.items():
            self.pipes[name], child_pipe = context.Pipe()
            self.processes.append(context.Process(target=_run_variant, args=(variant, child_pipe)))
            self.processes[-1].start()
            child_pipe.close()

    def wait_until_ready(self) -> None:
        for pipe in self.pipes.values():
            pipe.poll(None)

    def run_repetitions(self, repetition_count: int) -> dict[str, Timing]:
        """Raises EOFError if a variant fails, whose traceback is then on stderr."""
        try:
            reports = {name: [pipe.recv()] for name, pipe in self.pipes.items()}
            for _ in range(repetition_count):
                for name, pipe in self.pipes.items():
                    pipe.send(True)
                    reports[name].append(pipe.recv())
            timings = {}
            for name, pipe in self.pipes.items():
                pipe.send(False)
                (startup_seconds, unit_count, _), *repetitions = reports[name]
                seconds = [repetition[0] / unit_count for repetition in repetitions]
                timings[name] = Timing(startup_seconds, seconds, unit_count, repetitions[-1][2], pipe.recv())
            return timings
        finally:
            for pipe in self.pipes.values():
                with suppress(OSError):
                    pipe.send(False)
            for process in self.processes:
                process.join()
