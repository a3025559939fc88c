"""The cleanup of partial files after their writer is terminated."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from i2i_zoo.utils import files
from i2i_zoo.utils.files import open_atomic, remove_partial_files

# Runs only the module's file, since importing the package is slow.
WRITER = f"""
import runpy, select, sys, threading
from pathlib import Path
files = runpy.run_path({files.__file__!r})

def write_result():
    with files["open_atomic"](Path("result")) as file:
        file.write(b"new")
        print(flush=True)
        while not select.select([sys.stdin], [], [], 0.01)[0]:
            pass

if sys.argv[1] == "main":
    write_result()
else:
    with files["clean_up_on_sigterm"]():
        thread = threading.Thread(target=write_result)
        thread.start()
        while thread.is_alive():
            thread.join(0.01)
"""


def start_writer(thread="main"):
    Path("result").write_text("old")
    process = subprocess.Popen([sys.executable, "-c", WRITER, thread], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    process.stdout.readline()
    assert len(os.listdir()) == 2
    return process


def write_other_file():
    with open_atomic(Path("other")) as file:
        file.write(b"other")


@pytest.mark.parametrize("thread", ["main", "worker"])
def test_sigterm_leaves_only_the_old_file(thread):
    with start_writer(thread) as process:
        process.terminate()
        assert process.wait(30) == -signal.SIGTERM
    assert os.listdir() == ["result"] and Path("result").read_text() == "old"


def test_the_next_writer_deletes_what_sigkill_left():
    with start_writer() as process:
        process.kill()
        process.wait(30)
    write_other_file()
    assert sorted(os.listdir()) == ["other", "result"] and Path("result").read_text() == "old"
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_live_writers_partial_file_is_kept():
    with start_writer() as process:
        write_other_file()
        remove_partial_files(Path())
        process.communicate(b"\n", 30)
    assert process.returncode == 0 and Path("result").read_text() == "new"


def test_another_hosts_partial_file_is_deleted_only_when_old():
    recent, old, unrelated = f".00000000-{'a' * 16}.partial", f".00000000-{'b' * 16}.partial", ".notes.partial"
    for name in (recent, old, unrelated):
        Path(name).touch()
    for name in (old, unrelated):
        os.utime(name, (0, 0))
    write_other_file()
    assert set(os.listdir()) == {recent, unrelated, "other"}
