"""Loss scaling for float16, and skipping non-finite updates."""

import pytest
import torch

from i2i_zoo.engine import optim
from i2i_zoo.engine.optim import SyncedOptimWrapper
from i2i_zoo.runtime import fast_path


def create_wrapper(loss_scaling, **kwargs):
    weight = torch.nn.Parameter(torch.ones(1))
    return weight, SyncedOptimWrapper(torch.optim.SGD([weight], lr=1.0), loss_scaling=loss_scaling, **kwargs)


def compute_loss(weight, slope):
    return slope * weight.half().float().sum()


@pytest.mark.parametrize(("loss_scaling", "expected_norm"), [(False, 0), (True, 2**-30)])
def test_a_gradient_below_the_range_of_float16_is_nonzero_only_with_scaling(loss_scaling, expected_norm):
    weight, wrapper = create_wrapper(loss_scaling)
    wrapper.update_params(compute_loss(weight, 2**-30))
    assert wrapper.pop_gradient_norm() == expected_norm


def test_an_overflow_skips_the_update_and_is_not_reported_as_divergence():
    (weight, wrapper), norms = create_wrapper(True), []
    for _ in range(3):
        wrapper.update_params(compute_loss(weight, 32))
        norms.append(wrapper.pop_gradient_norm().item())
    assert (norms, weight.item(), wrapper.scaler.get_scale()) == ([0, 0, 32], -31, 1024)


def test_a_gradient_that_no_scale_makes_finite_is_reported():
    weight, wrapper = create_wrapper(True)
    for _ in range(25):
        wrapper.update_params(compute_loss(weight, torch.nan))
    assert wrapper.pop_gradient_norm().isnan() and weight.item() == 1


@pytest.mark.parametrize("device_types", [("cpu",), ()])
def test_a_fused_optimizer_skips_a_non_finite_update_with_or_without_found_inf(monkeypatch, device_types):
    # With no device types, the CPU takes the path of mps.
    monkeypatch.setattr(optim, "_FOUND_INF_DEVICE_TYPES", device_types)
    weight = torch.nn.Parameter(torch.ones(1))
    wrapper = SyncedOptimWrapper(torch.optim.Adam([weight], lr=0.5, fused=True))
    for slope in (torch.nan, 1):
        wrapper.update_params(compute_loss(weight, slope))
    assert weight.item() == pytest.approx(0.5) and hasattr(wrapper.optimizer, "found_inf") == bool(device_types)


@pytest.mark.parametrize("resumes_with_scaling", [False, True])
def test_accumulated_gradients_and_the_scale_resume_in_either_precision(resumes_with_scaling):
    weight, wrapper = create_wrapper(True, accumulative_counts=2)
    for slope in (64, 64, 2):
        wrapper.update_params(compute_loss(weight, slope))
    weight, resumed = create_wrapper(resumes_with_scaling, accumulative_counts=2)
    resumed.restore_state(wrapper.optimizer.state_dict(), **wrapper.get_accumulation_state())
    resumed.update_params(compute_loss(weight, 4))
    assert weight.item() == 1 - (2 + 4) / 2
    assert not resumes_with_scaling or resumed.scaler.get_scale() == 2048


@pytest.mark.parametrize(("capability", "expected"), [((6, 1), "float32"), ((7, 5), "float16"), ((8, 0), "bfloat16")])
def test_precision_follows_the_architecture(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert fast_path.select_precision(torch.device("cuda")) == expected
