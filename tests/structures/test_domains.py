"""Value ranges, channel conversion and domain specs."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from i2i_zoo.errors import UserError
from i2i_zoo.structures.domains import DomainSpec, create_domain_specs
from i2i_zoo.structures.pixels import ValueRange, convert_channels, normalize_pixels


@pytest.mark.parametrize(
    ("low", "high", "dtype"), [(0, 4095, np.uint16), (0, 65535, np.uint16), (-1024, 3071, np.int16)]
)
def test_every_integer_in_a_value_range_round_trips(low, high, dtype):
    value_range, values = ValueRange(low, high), np.arange(low, high + 1).astype(dtype)
    pixels = value_range.convert_to_pixels(values)
    assert np.array_equal(value_range.convert_to_values(pixels, dtype), values)
    expected = torch.linspace(-1, 1, len(values), dtype=torch.float64)
    torch.testing.assert_close(value_range.normalize(torch.from_numpy(values).double()), expected)
    torch.testing.assert_close(value_range.denormalize(expected), torch.from_numpy(values).double())
    torch.testing.assert_close(normalize_pixels(torch.from_numpy(pixels), torch.float64), expected, rtol=0, atol=2e-5)


def test_values_outside_the_range_are_clamped_and_uint8_is_unchanged():
    value_range, uint8_values = ValueRange(-0.5, 0.5), np.array([0, 7, 255], np.uint8)
    pixels = value_range.convert_to_pixels(np.array([-9, -0.25, 9], np.float32))
    assert pixels.tolist() == [0, 16384, 65535]
    assert value_range.convert_to_values(pixels, np.float32) == pytest.approx([-0.5, -0.25, 0.5], abs=1e-5)
    assert value_range.convert_to_pixels(uint8_values) is value_range.convert_to_values(uint8_values) is uint8_values


@pytest.mark.parametrize("bounds", [(1, 1), (2, 1), (0, float("inf")), (float("nan"), 1)])
def test_an_empty_or_infinite_value_range_is_rejected(bounds):
    with pytest.raises(UserError, match="low < high"):
        ValueRange(*bounds)


@pytest.mark.parametrize(("count", "channels"), [(5, 3), (2, 3), (3, 5), (4, 1), (1, 5), (13, 4)])
def test_channel_conversion_equals_adaptive_average_pooling(count, channels):
    images = torch.rand(2, count, 3, 4)
    torch.testing.assert_close(convert_channels(images, channels), F.adaptive_avg_pool3d(images, (channels, 3, 4)))


def test_domain_specs_take_one_value_or_a_pair():
    expected = [DomainSpec("A", 5, ValueRange(0, 4095)), DomainSpec("B", 5, ValueRange(0, 1023))]
    assert create_domain_specs(5, [4095, 1023]) == expected
    for channels in (0, True, 2.0, [1, 2, 3], 10**6):
        with pytest.raises(UserError, match="channels must be"):
            create_domain_specs(channels)
