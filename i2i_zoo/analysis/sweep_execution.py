"""Executing the runs of a sweep, each in its own process: on this machine's devices, or as Slurm jobs."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch

from i2i_zoo.analysis.sweep import LOG_NAME, SweepRun
from i2i_zoo.engine.stopping import StopSignals
from i2i_zoo.errors import UserError, check_count, import_extra
from i2i_zoo.utils.overwriting import compute_digest
from i2i_zoo.utils.parallel import count_threads

_SIGNAL_POLL_SECONDS = 0.5
# `time` is in minutes. submitit is signaled `signal_delay_s` before that limit, which leaves time to save.
_SLURM_DEFAULTS = dict(time=1440, gpus_per_node=1, cpus_per_task=8, signal_delay_s=120, stderr_to_stdout=True)
_MAX_TIMEOUT_COUNT = 30


def list_default_devices() -> list[str]:
    """Return the name of each visible GPU, or the CPU if there is none."""
    return [f"cuda:{index}" for index in range(torch.cuda.device_count())] if torch.cuda.is_available() else ["cpu"]


def train_locally(runs: Sequence[SweepRun], devices: Sequence[str]) -> int:
    """Train `runs` in order, each as soon as one of `devices` is free, and return the number that failed.

    SIGINT and SIGTERM make the active runs save and exit, and are then raised as in `StopSignals`.
    """
    pending, free_devices = deque(runs), deque(devices)
    active: dict[Any, tuple[SweepRun, str, float]] = {}
    thread_count = max(count_threads() // min(len(devices), len(runs)), 1)
    context, failure_count, is_stopping = _get_process_context(), 0, False
    with StopSignals() as signals:
        try:
            while active or (pending and not is_stopping):
                if signals.received_signal and not is_stopping:
                    is_stopping = True
                    for process in active:
                        process.terminate()
                while pending and free_devices and not signals.received_signal:
                    run, device = pending.popleft(), free_devices.popleft()
                    print(f"[{len(runs) - len(pending)}/{len(runs)}] {run.directory.name} on {device}", flush=True)
                    process = context.Process(target=_train_and_exit, args=(run, device, thread_count))
                    process.start()
                    active[process] = run, device, time.monotonic()
                wait([process.sentinel for process in active], _SIGNAL_POLL_SECONDS)
                for process in [process for process in active if process.exitcode is not None]:
                    run, device, start_time = active.pop(process)
                    free_devices.append(device)
                    failure_count += process.exitcode != 0
                    outcome = _describe_outcome(run, process.exitcode, bool(signals.received_signal))
                    duration = timedelta(seconds=round(time.monotonic() - start_time))
                    print(f"{run.directory.name} ran for {duration} and {outcome}", flush=True)
        finally:
            for process in active:
                process.kill()
    return failure_count


def _get_process_context() -> Any:
    """A fork server imports torch once for all runs. With a GPU it cannot be used: mmengine's import starts CUDA."""
    if sys.platform != "linux" or torch.cuda.is_available():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["i2i_zoo.engine.runs", "torch._dynamo"])
    return context


def _train_and_exit(run: SweepRun, device: str | None, thread_count: int) -> None:
    """Train `run` in a child process, with its console output appended to a file in its work directory."""
    run.directory.mkdir(parents=True, exist_ok=True)
    with (run.directory / LOG_NAME).open("ab") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    # Loader workers must start as they do under `train`, and not by this process's start method.
    multiprocessing.set_start_method(None, force=True)
    torch.set_num_threads(min(torch.get_num_threads(), thread_count))
    sys.exit(run.train(device))


def _describe_outcome(run: SweepRun, exit_code: int, is_stopping: bool) -> str:
    if exit_code == 0 or is_stopping:
        return "finished" if exit_code == 0 else "stopped. Repeat the command to resume it."
    log_path, cause = run.directory / LOG_NAME, f"exit status {exit_code}"
    if exit_code == 1:
        with suppress(OSError, IndexError):
            cause = log_path.read_text(errors="replace").strip().splitlines()[-1].removeprefix("error: ")
    return f"failed: {cause}\n  Its log is {log_path}"


class _SlurmTask:
    """The callable of one job. At a time limit or a preemption, submitit calls `checkpoint` and requeues the job."""

    def __init__(self, run: SweepRun, device: str | None) -> None:
        self.run, self.device = run, device

    def __call__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.process = context.Process(target=_train_and_exit, args=(self.run, self.device, count_threads()))
        # Slurm may send submitit's signal to every process of the job. The child inherits that it is ignored.
        handler = signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        self.process.start()
        signal.signal(signal.SIGUSR2, handler)
        self.process.join()
        if exit_code := self.process.exitcode:
            raise UserError(f"{self.run.directory.name} {_describe_outcome(self.run, exit_code, False)}")

    def checkpoint(self) -> Any:
        self.process.terminate()
        self.process.join()
        return import_extra("submitit.helpers", "slurm").DelayedSubmission(_SlurmTask(self.run, self.device))


def submit_to_slurm(
    runs: Sequence[SweepRun], device: str | None, directory: Path, parameters: Mapping[str, Any]
) -> list[str]:
    """Submit `runs` as a job array, and return the job IDs without waiting.

    Args:
        runs: The runs to train.
        device: The device of each job. None is its GPU.
        directory: Receives the batch script and Slurm's logs.
        parameters: Arguments of submitit's `SlurmExecutor.update_parameters`, such as `partition` and `time`.
    """
    submitit = import_extra("submitit", "slurm")
    defaults = _SLURM_DEFAULTS | dict(job_name=f"i2i-zoo-{compute_digest(names=[directory.resolve()])[:8]}")
    if device == "cpu" or parameters.keys() & {"gres", "gpus_per_task"}:
        del defaults["gpus_per_node"]
    parameters = {**defaults, **parameters}
    check_count("--slurm time, in minutes,", parameters["time"])
    if any(parameters.get(key) not in (None, 1) for key in ("nodes", "ntasks_per_node")):
        raise UserError("Each run of a sweep is one process, so --slurm nodes and ntasks_per_node must be 1.")
    try:
        executor = submitit.SlurmExecutor(directory, max_num_timeout=_MAX_TIMEOUT_COUNT)
        executor.update_parameters(**parameters)
        command = ["squeue", "--me", "--noheader", "--format=%i", f"--name={parameters['job_name']}"]
        if not (queued_ids := subprocess.check_output(command, text=True).split()):
            return [job.job_id for job in executor.submit_array([_SlurmTask(run, device) for run in runs])]
    except (RuntimeError, ValueError, subprocess.CalledProcessError) as error:
        raise UserError(f"Cannot submit to Slurm: {' '.join(str(error).split())}") from None
    raise UserError(f"This sweep still has jobs in Slurm's queue ({', '.join(queued_ids[:5])}). Wait, or cancel them.")
