"""The fixtures that all tests share."""

import os

import pytest
import torch

if not torch.cuda.is_available():
    # Triton reads this when it is imported, and then runs its kernels on CPU tensors.
    os.environ["TRITON_INTERPRET"] = "1"

from i2i_zoo.cli import main
from i2i_zoo.engine.runs import train
from tests.helpers import METHODS, TINY_CONFIG, make_image_directories, train_small


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        # A pytest-xdist worker. Each worker gets one core.
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def isolate_test_environment(tmp_path, monkeypatch, request):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    if not request.node.get_closest_marker("gpu"):
        # Tests of exact equality hold on a CPU.
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture(scope="session")
def data_root(tmp_path_factory):
    return make_image_directories(tmp_path_factory.mktemp("data"), trainA=5, trainB=3, testA=6, testB=4)


@pytest.fixture(scope="session")
def tiny_config(tmp_path_factory, data_root):
    """The path of a config with tiny networks and four steps."""
    path = tmp_path_factory.mktemp("config") / "tiny.py"
    path.write_text(TINY_CONFIG.format(root=str(data_root)))
    return path


@pytest.fixture(scope="session")
def trained_run(tmp_path_factory, tiny_config):
    """A finished work directory. Tests must not change it."""
    work_directory = tmp_path_factory.mktemp("run")
    train(tiny_config, dict(work_dir=str(work_directory), ema=True))
    return work_directory


@pytest.fixture(scope="session")
def council_run(tmp_path_factory, data_root):
    """The finished work directory of a council of three. Tests must not change it."""
    work_directory = tmp_path_factory.mktemp("council")
    train_small(METHODS["council"], data_root, work_dir=str(work_directory))
    return work_directory


@pytest.fixture
def set_thread_count():
    """A function that sets torch's thread count for one test."""
    original_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(original_count)


@pytest.fixture
def run_cli(capsys):
    """Runs a command that must succeed, and returns its standard output."""

    def run_command(*args):
        status = main([str(arg) for arg in args])
        captured = capsys.readouterr()
        assert status == 0, captured.err
        return captured.out

    return run_command


@pytest.fixture
def run_cli_expect_error(capsys):
    """Runs a command that must fail with a short message and no traceback, and returns that message."""

    def run_command(*args):
        status = main([str(arg) for arg in args])
        message = capsys.readouterr().err
        assert status == 1
        assert "Traceback" not in message
        assert len(message.splitlines()) <= 6
        return message

    return run_command
