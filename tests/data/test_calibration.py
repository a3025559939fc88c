"""Choosing value ranges."""

from pathlib import Path

import numpy as np
import pytest
import tifffile

from i2i_zoo.data.calibration import build_domains
from i2i_zoo.errors import UserError
from i2i_zoo.structures.domains import create_domain_specs
from i2i_zoo.structures.pixels import ValueRange
from tests.scientific import make_values, write_geotiff, write_nifti


def calibrate(channels=1, white_level=None, value_range=None):
    return build_domains(".", ["a", "a"], channels, white_level, value_range)[0]


@pytest.mark.parametrize("seed", range(6))
def test_each_band_gets_percentiles_that_outliers_and_no_data_do_not_move(seed):
    rng = np.random.default_rng(seed)
    offsets, scales = rng.normal(0, 1, 4) * 10.0 ** rng.integers(0, 9), 10.0 ** rng.integers(-3, 4, 4)
    values = offsets + scales * rng.random((100, 100, 4))
    values[0, :3], values[50:60], values[70:80] = 1e30, np.nan, -9999
    write_geotiff("a/0.tif", values, -9999)
    domain = calibrate(4)
    bounds = np.array([domain.spec.value_range.low, domain.spec.value_range.high])
    np.testing.assert_allclose((bounds - offsets) / scales, [[0] * 4, [1] * 4], atol=0.005)
    np.testing.assert_allclose(domain.read_pixels(0)[1:50] / 65535, (values[1:50] - offsets) / scales, atol=0.005)
    (stored, _) = create_domain_specs(4, value_range=domain.spec.describe_values())
    assert stored == domain.spec and stored.dtype == "float64"


def test_a_volume_gives_an_image_for_each_slice():
    write_nifti("a/head.nii.gz", make_values((1, 20, 24, 5), -900, 900, np.int16)[0])
    domain = calibrate(value_range=[-1000, 1000])
    assert [path.as_posix() for path in domain.paths] == [f"a/head/slice_000{index}.png" for index in range(5)]
    assert domain.list_files() == [Path("a/head.nii.gz")]
    assert domain.spec.describe_values() == dict(dtype="int16", low=[-1000], high=[1000])


def test_white_level_applies_to_integers_and_pictures_keep_their_range():
    Path("a").mkdir()
    np.save("a/0.npy", values := make_values((20, 24, 5), 100, 900, np.uint16))
    assert calibrate(5).spec.has_units
    assert calibrate(5, white_level=1023).spec.value_range == ValueRange(0, 1023)
    Path("a/0.npy").unlink()
    tifffile.imwrite("a/0.tif", (values[..., 0] // 4).astype(np.uint8))
    tifffile.imwrite("a/1.tif", values[..., 0] // 4 / np.float32(255))
    domain = calibrate(white_level=65535)
    assert not domain.spec.has_units
    np.testing.assert_array_equal(domain.read_pixels(1) / 257, domain.read_pixels(0))
    Path("a/1.tif").unlink()
    window = calibrate(value_range=[50, 150]).read_pixels(0)[..., 0] / 65535
    np.testing.assert_allclose(window, ((values[..., 0] // 4 - 50.0) / 100).clip(0, 1), atol=1e-4)


def test_a_constant_band_has_a_valid_range():
    write_geotiff("a/0.tif", np.full((20, 24, 2), [0, -7], np.int16))
    assert calibrate(2).spec.value_range == ValueRange((0, -7), (1, 0))


@pytest.mark.parametrize(
    "value_range", [[1, 1], [0, 1, 2], "auto", [0, "1"], dict(low=[0, 0], high=[1, 1]), dict(low=0)]
)
def test_an_invalid_value_range_is_refused(value_range):
    with pytest.raises(UserError, match=r"value.range"):
        create_domain_specs(3, value_range=value_range)
