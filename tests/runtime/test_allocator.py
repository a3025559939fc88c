import platform
import subprocess
import sys

import pytest

# In a subprocess, since the allocator's settings cannot be reverted.
SCRIPT = """
import torch
from i2i_zoo.runtime.fast_path import FastPath

def is_on_heap():
    address = torch.empty(2**26, dtype=torch.uint8).data_ptr()
    heaps = [line.split()[0].split("-") for line in open("/proc/self/maps") if "[heap]" in line]
    return any(int(start, 16) <= address < int(end, 16) for start, end in heaps)

for keep_memory in (False, True):
    fast = FastPath("float32", keep_memory=keep_memory)
    fast.prepare_model(torch.nn.Linear(1, 1), torch.device("cpu"))
    for _ in range(2):
        with fast.use_step_context():
            print(is_on_heap())
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Needs glibc.")
def test_large_tensors_move_to_the_heap_after_the_first_step():
    printed = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True).stdout
    assert printed.split() == ["False", "False", "False", "True"]
