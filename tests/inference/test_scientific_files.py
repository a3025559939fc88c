"""Translating files with bands, units, slices and geometry."""

import random
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
import tifffile
import torch
from PIL import Image, ImageSequence

from i2i_zoo import create_model
from i2i_zoo.data.images import open_raster, read_provenance
from i2i_zoo.errors import UserError
from i2i_zoo.inference import Translator, slices
from i2i_zoo.inference.directories import translate_files
from i2i_zoo.inference.planning import plan_outputs
from i2i_zoo.runtime.tiling import create_mosaic
from tests.helpers import make_test_image, perturb_weights
from tests.scientific import (
    GEO_TAGS,
    PATIENT_NAME,
    IdentityGenerator,
    make_values,
    translate_unchanged,
    write_ct_series,
    write_geotiff,
    write_nifti,
)

HOUNSFIELD = dict(low=-1000, high=2000, dtype="int16")


@pytest.fixture
def stream_small_files(monkeypatch):
    monkeypatch.setattr(slices, "MAX_WHOLE_PIXELS", 100)


def create_generator(channels=1, **kwargs):
    return perturb_weights(
        create_model("ittr", in_channels=channels, out_channels=channels, width=4, num_blocks=1, **kwargs)
    )


@pytest.mark.parametrize("seed", range(24))
def test_a_geotiff_keeps_its_values_geometry_and_no_data(seed, monkeypatch):
    rng = random.Random(seed)
    dtype, band_count = (
        rng.choice(["uint8", "uint16", "int16", "int32", "float32", "float64"]),
        rng.choice([1, 3, 4, 6]),
    )
    no_data = rng.choice([0, 255] if dtype[0] == "u" else [-9999, *[np.nan] * (dtype[0] == "f")])
    values = make_values((rng.randint(40, 300), rng.randint(40, 300), band_count), 2, 250, dtype, seed)
    values[:35, : rng.randint(1, 99)] = no_data
    write_geotiff(
        "in.tif", values, no_data, resolution=(25, 50), resolutionunit=3, **rng.choice([{}, dict(tile=(32, 32))])
    )
    monkeypatch.setattr(slices, "MAX_WHOLE_PIXELS", rng.choice([100, 10**6]))
    value_range = dict(low=1, high=254, dtype=dtype)
    assert translate_unchanged("in.tif", "out", band_count, value_range=value_range, tile=rng.choice([32, 100])) == []
    with tifffile.TiffFile("out/in.tif") as file:
        page = file.pages.first
        np.testing.assert_allclose(np.atleast_3d(page.asarray()), values, atol=0.005)
        assert (page.dtype, page.resolution, page.resolutionunit) == (dtype, (25, 50), 3)
        assert all(page.tags[code].value == value for code, _, _, value in GEO_TAGS[:3])
        assert b" UTM 33N|\0" in Path("out/in.tif").read_bytes()
        np.testing.assert_equal(page.nodata, no_data)


def test_outputs_have_the_targets_units_and_no_data_stays_distinct():
    values = np.array([[np.nan, -1, -0.6, 0.2, 1, 5]] * 2, np.float32)
    np.save("in.npy", values)
    tifffile.imwrite("in.tif", values)
    value_range = [[-1, 1], dict(low=0, high=1000, dtype="uint16")]
    for source, output in (("in.npy", "out.npy"), ("in.tif", "out.tif"), ("in.npy", "out.png"), ("in.npy", "out.bmp")):
        assert translate_unchanged(source, output, value_range=value_range) == []
    np.testing.assert_equal(np.load("out.npy")[0], [np.nan, 0, 200, 600, 1000, 1000])
    assert tifffile.imread("out.tif")[0].tolist() == [0, 1, 200, 600, 1000, 1000]
    for name in ("out.tif", "out.png"):
        plane = open_raster(Path(name), 1).read_plane()
        assert (plane.no_data if name == "out.tif" else plane.alpha[..., 0] == 0)[0].tolist() == [True] + [False] * 5
    assert np.array(Image.open("out.bmp"))[0].tolist() == [255, 0, 51, 153, 255, 255]
    translator = Translator(IdentityGenerator(1, 1), value_range=value_range)
    np.testing.assert_equal(translator(values), np.load("out.npy"))
    np.testing.assert_equal(translator("in.npy")[..., 0], np.load("out.npy"))
    assert translator(torch.tensor([[[-0.6, 0.2]]])).tolist() == [[[200, 600]]]


def test_a_picture_model_returns_floats_as_floats_and_refuses_other_values():
    tifffile.imwrite("in.tif", values := make_values((20, 24, 1))[..., 0])
    assert translate_unchanged("in.tif", "out") == []
    np.testing.assert_allclose(tifffile.imread("out/in.tif"), values, atol=1e-5, strict=True)
    tifffile.imwrite("signed.tif", values - 1)
    assert "--value-range" in translate_unchanged("signed.tif", "out")[0]


def test_a_gray_target_gets_one_band_from_an_rgb_model():
    np.save("in.npy", values := make_values((20, 24, 1), 0, 9)[..., 0])
    assert translate_unchanged("in.npy", "out.npy", 3, value_range=dict(low=[0], high=[9])) == []
    np.testing.assert_allclose(np.load("out.npy"), values, atol=1e-3, strict=True)


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("kind", ["ome", "imagej", "shaped"])
def test_a_hyperstack_keeps_its_axes_and_calibration(kind, is_streamed, monkeypatch):
    monkeypatch.setattr(slices, "MAX_WHOLE_PIXELS", 100 if is_streamed else 10**6)
    values = make_values((2, 3, 70, 40, 2), 0, 4000, np.uint16)
    calibration = dict(ome=dict(PhysicalSizeZ=2.5, PhysicalSizeZUnit="nm"), imagej=dict(spacing=2.5, unit="um")).get(
        kind, {}
    )
    with tifffile.TiffWriter("in.tif", kind=kind) as file:
        file.write(np.moveaxis(values, 4, 2), metadata=dict(axes="TZCYX", **calibration))
    assert translate_unchanged("in.tif", "out.tif", 2, tile=32) == []
    raster = open_raster(Path("out.tif"), 2)
    assert (raster.slice_axes, raster.slice_shape, raster.has_band_pages) == ("TZ", (2, 3), not is_streamed)
    assert np.array_equal([raster.read_plane(index).values for index in range(6)], values.reshape(6, 70, 40, 2))
    with tifffile.TiffFile("out.tif") as file:
        assert all(str(value) in file.pages.first.description for value in calibration.values())
        assert file.series[0].kind == kind or is_streamed
    assert read_provenance(Path("out.tif"))


@pytest.mark.parametrize(
    ("shape", "channels"), [((9, 20, 24), 1), ((9, 20, 24, 3), 1), ((9, 20, 24, 2), 2), ((20, 24), 1)]
)
def test_a_nifti_volume_keeps_its_geometry(shape, channels):
    volume = np.random.default_rng(0).integers(-1000, 2000, shape, np.int16)
    affine = np.array([[0, -0.1, 0.9, 5], [-3, 0, 0, -7], [0, 0.9, 0.1, 11], [0, 0, 0, 1]])
    write_nifti("in/head.nii.gz", volume, affine)
    assert translate_unchanged("in", "out", channels, value_range=HOUNSFIELD) == []
    original, image = nibabel.load("in/head.nii.gz"), nibabel.load("out/head.nii.gz")
    np.testing.assert_array_equal(np.asarray(image.dataobj), volume, strict=True)
    assert np.array_equal(image.affine, original.affine) and image.header.get_zooms() == original.header.get_zooms()
    assert all(image.header[key] == original.header[key] for key in ("sform_code", "qform_code"))
    assert read_provenance(Path("out/head.nii.gz"))


@pytest.mark.parametrize("dtype", ["int16", "float32"])
def test_a_dicom_series_is_derived_and_keeps_its_geometry(dtype):
    volume = make_values((3, 20, 24, 1), -1000, 2000, np.int16)[..., 0]
    write_ct_series("in/a", volume, "IM{}")
    write_ct_series("in/b", volume[:1])
    assert translate_unchanged("in", "out", value_range=HOUNSFIELD | dict(dtype=dtype)) == []
    originals = [pydicom.dcmread(f"in/a/IM{index}") for index in range(3)]
    outputs = [pydicom.dcmread(f"out/a/IM{index}.dcm") for index in range(3)]
    for original, output, values in zip(originals, outputs, volume, strict=True):
        np.testing.assert_allclose(pydicom.pixels.apply_modality_lut(output.pixel_array, output), values, atol=0.05)
        assert output.ImageType == ["DERIVED", "SECONDARY", "AXIAL"] and output.PatientName == PATIENT_NAME
        assert output.SourceImageSequence[0].ReferencedSOPInstanceUID == original.SOPInstanceUID
        assert output.file_meta.MediaStorageSOPInstanceUID == output.SOPInstanceUID
        assert (output.WindowCenter, output.WindowWidth) == (500, 3000) and not any(each.is_private for each in output)
        kept = "StudyInstanceUID FrameOfReferenceUID ImagePositionPatient ImageOrientationPatient PixelSpacing"
        assert all(output[keyword] == original[keyword] for keyword in kept.split())
    datasets = [*originals, *outputs, pydicom.dcmread("out/b/0.dcm")]
    assert (
        len({each.SOPInstanceUID for each in datasets}) == 7 and len({each.SeriesInstanceUID for each in datasets}) == 3
    )
    assert len({each.SeriesInstanceUID for each in outputs}) == 1 and read_provenance(Path("out/b/0.dcm"))


@pytest.mark.parametrize("suffix", [".gif", ".webp", ".apng"])
def test_an_animation_keeps_its_frames_and_timing(suffix):
    first, *others = frames = [make_test_image(24, 20, seed).quantize(16).convert("RGB") for seed in range(3)]
    first.save(f"in{suffix}", save_all=True, append_images=others, duration=[80, 40, 120], loop=2, lossless=True)
    assert translate_unchanged(f"in{suffix}", "out", 3) == [] and read_provenance(Path(f"out/in{suffix}"))
    with Image.open(f"out/in{suffix}") as image:
        outputs = [(frame.convert("RGB"), frame.info["duration"]) for frame in ImageSequence.Iterator(image)]
        assert image.info["loop"] == 2 and [duration for _, duration in outputs] == [80, 40, 120]
    assert abs(np.array([frame for frame, _ in outputs], int) - frames).mean() < (20 if suffix == ".webp" else 0.01)


def test_slices_share_their_noise_and_statistics():
    """With its own statistics, a slice would change far from the spot by which it differs from its neighbor."""
    volume = make_values((1, 64, 64, 1), 0.2, 0.5)[..., 0].repeat(4, 0)
    volume[2, :8, :8] = 1
    np.save("in.npy", volume)
    write_ct_series("in", 1000 * volume)
    translator = Translator(create_generator(noise_dim=4), value_range=[0, 1])
    translate_files(translator, plan_outputs(Path("in.npy"), Path("out.npy")))
    output, separate = np.load("out.npy"), translator(volume[..., None])[..., 0]
    assert abs(output[2] - output[1])[44:].max() < 1e-4 < 0.02 < abs(separate[2] - separate[1])[44:].max()
    translator = Translator(translator.members[0], value_range=dict(low=0, high=1000, dtype="int16"))
    translate_files(translator, plan_outputs(Path("in"), Path("out")))
    first, second = (pydicom.dcmread(f"out/{index}.dcm").pixel_array for index in (1, 2))
    assert np.array_equal(first[44:], second[44:]) and not np.array_equal(first, second)


@pytest.mark.usefixtures("stream_small_files")
@pytest.mark.parametrize("options", [dict(tile=(32, 32)), dict(rowsperstrip=7), {}])
def test_streaming_equals_translating_in_memory(options):
    pixels = np.dstack([make_values((300, 150, 3), 0, 255, np.uint8), make_values((300, 150, 1), 0, 255, np.uint8, 1)])
    tifffile.imwrite("in.tif", pixels, compression="zlib" if options else None, **options)
    translator = Translator(create_generator(3), tile=64)
    assert translate_files(translator, plan_outputs(Path("in.tif"), Path("out.tif"))) == []
    with tifffile.TiffFile("out.tif") as file:
        assert file.pages.first.is_tiled
        np.testing.assert_allclose(file.asarray().astype(int), translator(pixels), atol=1)


def test_a_mosaic_avoids_blank_patches_only_on_request():
    slide = np.full((2048, 2048, 3), 240, np.uint8)
    slide[300:900, 300:900] = make_values((600, 600, 3), 0, 200, np.uint8)
    mosaics = [create_mosaic(lambda region: slide[region.slices], 2048, 2048, skips) for skips in (False, True)]
    assert (mosaics[0] == 240).mean() > 0.8 and (mosaics[1] == 240).mean() < 0.4


def test_formats_follow_the_inputs_unless_one_is_chosen():
    Path("in").mkdir()
    make_test_image(24, 20).save("in/photo.jpg")
    make_test_image(24, 20).save("in/scan.tif", dpi=(300, 300))
    tifffile.imwrite("in/stack.ome.tif", np.zeros((2, 20, 24), np.uint8), metadata=dict(axes="ZYX"))
    assert translate_unchanged("in", "default") == []
    assert {path.name for path in Path("default").iterdir()} == {"photo.png", "scan.png", "stack.ome.tif"}
    (error,) = translate_unchanged("in", "chosen", output_format="JPG")
    assert "cannot hold the 2 slices" in error and {each.name for each in Path("chosen").iterdir()} == {
        "photo.jpg",
        "scan.jpg",
    }
    for channels, name, cause in (
        (1, "a.nii", "NIfTI input"),
        (1, "a.dcm", "DICOM input"),
        ([1, 5], "a.png", "5 bands"),
    ):
        assert cause in translate_unchanged("in/photo.jpg", name, channels)[0] and not Path(name).exists()
    for output, output_format in (("a.png", "tif"), ("directory", "psd")):
        with pytest.raises(UserError, match="--format"):
            translate_unchanged("in/photo.jpg", output, output_format=output_format)
    assert (
        plan_outputs(Path("in/stack.ome.tif"), Path("b.ome.tif"), 2)[Path("in/stack.ome.tif")][1].name == "b_1.ome.tif"
    )
