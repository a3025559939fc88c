"""Selecting a device."""

import pytest
import torch

from i2i_zoo.errors import UserError
from i2i_zoo.utils import devices


@pytest.mark.parametrize(
    ("name", "cause"), [("gpu", "Choose from: cpu, cuda"), ("cuda:0", "--device cpu"), ("mps", "Apple silicon")]
)
def test_an_unavailable_device_is_rejected(run_cli_expect_error, monkeypatch, tiny_config, name, cause):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    assert cause in run_cli_expect_error("train", tiny_config, "--device", name)


@pytest.fixture
def unsupported_gpu(monkeypatch):
    """Two GPUs, on which every kernel fails as it does where torch was not built for their architecture."""

    def create_ones(*args, device=None, ones=torch.ones, **kwargs):
        if str(device).startswith("cuda"):
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
        return ones(*args, device=device, **kwargs)

    return_values = dict(is_available=True, device_count=2, current_device=0, get_arch_list=["sm_75", "sm_90"])
    for name, value in (return_values | dict(get_device_capability=(6, 1), get_device_name="GTX 1080")).items():
        monkeypatch.setattr(torch.cuda, name, lambda *args, value=value: value)
    monkeypatch.setattr(torch, "ones", create_ones)
    devices.check_cuda_kernels.cache_clear()


def test_an_unsupported_gpu_is_named_with_the_remedy(unsupported_gpu):
    with pytest.raises(UserError, match=r"sm_75, sm_90, but GTX 1080 is sm_61.*Install a build.*--device cpu"):
        devices.get_default_device()
    with pytest.raises(UserError, match="from 0 to 1"):
        devices.resolve_device("cuda:2")


def test_the_selected_device_replaces_the_default_only_inside_its_context(unsupported_gpu):
    with devices.use_device("cpu"):
        assert devices.get_default_device() == torch.device("cpu")
    with pytest.raises(UserError, match="GTX 1080"):
        devices.get_default_device()
