"""Check, time and profile on one GPU, in under ten minutes.

The GPU tests and each work's first step, with nothing cached, run together. The timings then run one at a time. Both
cover the default path and the Triton kernels.
OUT gets each stage's whole log, and results.json, even if a stage fails or reaches its timeout.
"""

import argparse
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path[0] = str(ROOT)

from benchmarks.workloads import ON_GPU, WORK

CHECK_TIMEOUT, TIMING_TIMEOUT = 270, 290
# The option that selects each path in a run of one step. A long run is compiled by default.
FIRST_STEP_OPTIONS = dict(compiled="fast_path.compile=True", kernels="fast_path.kernels=True")
# The files that hold GPU tests. Others import extras that a GPU image may lack.
TEST_PATHS = ["tests/ops/test_kernels.py", "tests/runtime/test_on_gpu.py", "tests/runtime/test_fast_path.py"]


def run_stage(log_path: Path, timeout: float, arguments: list[Any], cache_directory: Path) -> dict[str, Any]:
    """Run Python with `arguments`, and return its exit status, which is None after a timeout, and its duration."""
    environment = dict(os.environ, PYTHONUNBUFFERED="1", TRITON_CACHE_DIR=str(cache_directory))
    environment["TORCHINDUCTOR_CACHE_DIR"] = str(cache_directory.with_name("inductor"))
    start_time, status = time.monotonic(), None
    with log_path.open("w") as log:
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=ROOT, env=environment, start_new_session=True)
        try:
            with suppress(subprocess.TimeoutExpired):
                status = process.wait(timeout)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    result = dict(status=status, seconds=round(time.monotonic() - start_time, 1))
    print(f"== {log_path.stem}: {result}", flush=True)
    return result


def list_first_step_arguments(work: str, data_root: Path, work_directory: Path) -> list[Any]:
    config, overrides = WORK[work]
    options = [f"{key}={value}" for key, value in overrides.items()] + ["default_hooks.checkpoint=None"]
    flags = ["--data-root", data_root, "--work-dir", work_directory, "--max-iters", 1, "--no-validate"]
    return ["tools/train.py", config, *flags, "--cfg-options", *options]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("data_root", type=Path, nargs="?", default=ROOT / "configs/quickstart/staining")
    parser.add_argument("work", nargs="*", default=list(WORK), help=f"any of {', '.join(WORK)} (default: all)")
    args = parser.parse_args()
    if unknown := set(args.work) - set(WORK):
        parser.error(f"unknown work: {', '.join(unknown)}")
    if not ON_GPU:
        sys.exit("No GPU was found.")
    out, data_root = args.out.resolve(), args.data_root.resolve()
    out.mkdir(parents=True, exist_ok=True)
    timings_path, stages = out / "timings.json", {}
    timings_path.unlink(missing_ok=True)

    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(2 * len(WORK)) as executor:
        scratch = Path(name)
        worker_count = max((os.cpu_count() or 1) // 2, 2)
        commands = {
            "tests": ["-m", "pytest", "-v", "-m", "gpu", "-n", worker_count, "--dist", "worksteal", *TEST_PATHS]
        }
        for work, (path, option) in itertools.product(args.work, FIRST_STEP_OPTIONS.items()):
            if work != "translate":
                arguments = list_first_step_arguments(work, data_root, scratch / f"{work}_{path}")
                commands[f"first_step_{work}_{path}"] = [*arguments, option]
        try:
            futures = {
                stage: executor.submit(run_stage, out / f"{stage}.log", CHECK_TIMEOUT, command, scratch / stage)
                for stage, command in commands.items()
            }
            stages |= {stage: future.result() for stage, future in futures.items()}
            # Triton keeps each kernel in a directory named by its hash, so the caches merge by their entries.
            (merged := scratch / "cache").mkdir()
            for entry in (entry for stage in commands for entry in scratch.glob(f"{stage}/*")):
                with suppress(FileExistsError):
                    (merged / entry.name).symlink_to(entry)
            timing = ["benchmarks/speed.py", *args.work, "--data-root", data_root, "--turns", 5, "--json", timings_path]
            timing += ["--variants", "default", "kernels_streams"]
            stages["timings"] = run_stage(out / "timings.log", TIMING_TIMEOUT, timing, merged)
        finally:
            timings = json.loads(timings_path.read_text()) if timings_path.exists() else None
            timings_path.unlink(missing_ok=True)
            (out / "results.json").write_text(json.dumps(dict(stages=stages, timings=timings), indent=2))
    print((out / "tests.log").read_text().strip().rpartition("\n")[2])
    print((out / "timings.log").read_text().rpartition("\n\n")[2])
    sys.exit(any(stage["status"] != 0 for stage in stages.values()))


if __name__ == "__main__":
    main()
