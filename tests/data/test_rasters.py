"""Reading bands, stacks, volumes and regions."""

import random
from pathlib import Path

import imagecodecs
import nibabel
import numpy as np
import pydicom
import pytest
import tifffile
from pydicom.data import get_testdata_file

from i2i_zoo.data.file_discovery import find_images
from i2i_zoo.data.images import ImageError, checks, open_raster
from i2i_zoo.data.images.values import fill_no_data
from i2i_zoo.structures.sizes import Region
from tests.scientific import make_values, write_ct_series, write_geotiff, write_nifti


def read_stack(name, channels=1):
    raster = open_raster(Path(name), channels)
    return np.stack([raster.read_plane(index).values for index in range(raster.slice_count)])


@pytest.mark.parametrize("seed", range(60))
def test_any_region_of_any_tiff_layout_equals_that_of_the_array(seed):
    rng = random.Random(seed)
    slice_count, band_count = rng.choice([1, 3]), rng.choice([1, 2, 4, 5])
    values = make_values(
        (slice_count, 37, 50, band_count), 0, 100, rng.choice(["u1", "u2", "i2", "i4", "f4", "f8"]), seed
    )
    layout = rng.choice(["contig", "separate", "ZCYX", "CZYX"] if band_count > 1 else ["ZCYX"])
    options = dict(byteorder=rng.choice("<>"), photometric="minisblack", compression=rng.choice([None, "zlib", "lzw"]))
    options |= rng.choice([dict(tile=(16, 32)), dict(rowsperstrip=5), {}])
    options |= (
        dict(planarconfig=layout) if layout.islower() else dict(ome=rng.random() < 0.5, metadata=dict(axes=layout))
    )
    order = dict(contig=(0, 1, 2, 3), CZYX=(3, 0, 1, 2)).get(layout, (0, 3, 1, 2))
    tifffile.imwrite("a.tif", values.transpose(order), **options)
    assert np.array_equal(read_stack("a.tif", band_count), values)
    for _ in range(5):
        index, region = rng.randrange(slice_count), Region(*(rng.randrange(1, 36) for _ in range(4)))
        plane = open_raster(Path("a.tif"), band_count).read_plane(index, region)
        assert np.array_equal(plane.values, values[index][region.slices]) and plane.alpha is None


@pytest.mark.parametrize("band_count", [2, 4, 5, 20])
@pytest.mark.parametrize("is_band_first", [False, True])
def test_unlabeled_arrays_give_the_same_bands_in_either_order(band_count, is_band_first):
    values = make_values((24, 30, band_count), -5, 5)
    stored = np.moveaxis(values, 2, 0) if is_band_first else values
    np.save("a.npy", stored)
    tifffile.imwrite("a.tif", stored)
    assert all(np.array_equal(read_stack(name, band_count), values[None]) for name in ("a.npy", "a.tif"))


def test_other_stack_layouts_are_read():
    stack = make_values((5, 20, 24, 1), 0, 255, np.uint8)
    tifffile.imwrite("imagej.tif", stack[..., 0], imagej=True, truncate=True, metadata=dict(axes="ZYX"))
    tifffile.imwrite("volume.tif", stack[..., 0], volumetric=True, tile=(2, 16, 16), compression="zlib")
    np.save("array.npy", np.asfortranarray(stack[..., 0]))
    with tifffile.TiffWriter("appended.tif") as file:
        for page in stack:
            file.write(page[..., 0])
    assert all(np.array_equal(read_stack(path), stack) for path in Path().iterdir())


def test_an_ome_file_does_not_open_the_other_files_that_it_names():
    pages = make_values((2, 20, 24, 1), 0, 255, np.uint8)[..., 0]
    planes = "".join(
        f'<TiffData FirstZ="{z}" IFD="0" PlaneCount="1"><UUID FileName="{z}.ome.tif">urn:uuid:{z}</UUID></TiffData>'
        for z in range(2)
    )
    pixels = 'DimensionOrder="XYZCT" Type="uint8" SizeX="24" SizeY="20" SizeZ="2" SizeC="1" SizeT="1"'
    for z, page in enumerate(pages):
        xml = f'<?xml version="1.0"?><OME UUID="urn:uuid:{z}"><Image><Pixels {pixels}>{planes}</Pixels></Image></OME>'
        tifffile.imwrite(f"{z}.ome.tif", page, description=xml, metadata=None)
    assert np.array_equal(tifffile.imread("1.ome.tif"), pages)
    assert np.array_equal(read_stack("1.ome.tif")[..., 0], pages[1:])


def test_no_data_is_any_band_except_in_8_bits():
    values = make_values((20, 24, 4), 1, 100)
    values[1, 2, 0], values[3, 4, 1], values[5, 6], values[7, 8, 3] = np.nan, -9999, -9999, np.inf
    write_geotiff("floats.tif", values, -9999)
    assert np.argwhere(open_raster(Path("floats.tif"), 4).read_plane().no_data).tolist() == [
        [1, 2],
        [3, 4],
        [5, 6],
        [7, 8],
    ]
    pixels = make_values((20, 24, 3), 1, 100, np.uint8)
    pixels[1, 2, 0] = pixels[3, 4] = 0
    write_geotiff("bytes.tif", pixels, 0)
    assert np.argwhere(open_raster(Path("bytes.tif")).read_plane().no_data).tolist() == [[3, 4]]


def test_no_data_is_filled_by_reflection():
    values, no_data = np.arange(10.0).reshape(1, 10, 1).repeat(3, 0), np.arange(30).reshape(3, 10) % 10 > 6
    values[no_data] = np.nan
    assert fill_no_data(values, no_data)[1, :, 0].tolist() == [0, 1, 2, 3, 4, 5, 6, 5, 4, 3]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(("spacing", "slice_count"), [((1, 1, 1), 7), ((1, 4, 1), 6)])
def test_nifti_slices_do_not_depend_on_the_stored_axes(seed, spacing, slice_count):
    rng = np.random.default_rng(seed)
    image = nibabel.Nifti1Image(rng.integers(-99, 99, (5, 6, 7), np.int16), np.diag([*spacing, 1.0]))
    nibabel.save(image, "a.nii")
    nibabel.save(image.as_reoriented(np.stack([rng.permutation(3), rng.choice([-1, 1], 3)], 1)), "b.nii.gz")
    assert len(read_stack("a.nii")) == slice_count and np.array_equal(read_stack("a.nii"), read_stack("b.nii.gz"))


def test_dicom_and_nifti_give_the_same_view_in_hounsfield_units():
    volume = make_values((1, 20, 24, 1), -1000, 2000, np.int16)
    write_ct_series("ct", volume[..., 0])
    # DICOM's columns run to the patient's left and its rows backwards, which are NIfTI's -x and -y.
    image = nibabel.Nifti1Image(volume[..., 0].T + np.int16(1024), np.diag([-1.0, -1, 1, 1]))
    image.header.set_slope_inter(1, -1024)
    nibabel.save(image, "a.nii")
    for stack in (read_stack("ct/0.dcm"), read_stack("a.nii")):
        assert np.array_equal(stack, volume) and stack.dtype == np.int16


def test_dicom_padding_is_background_and_monochrome1_is_inverted():
    volume = make_values((1, 20, 24, 1), -1000, 2000, np.int16)[..., 0]
    volume[0, :3] = -3024
    write_ct_series("ct", volume, PixelPaddingValue=-2000)
    assert (read_stack("ct/0.dcm")[0, :3] == volume[0, 3:].min()).all()
    dataset = pydicom.dcmread("ct/0.dcm")
    del dataset.PixelPaddingValue, dataset.RescaleIntercept
    dataset.set_pixel_data(4095 - (expected := make_values((20, 24, 1), 0, 4095, np.uint16))[..., 0], "MONOCHROME1", 12)
    dataset.save_as("inverted.dcm")
    assert np.array_equal(read_stack("inverted.dcm")[0], expected)


@pytest.mark.parametrize(
    "names",
    [
        *(
            ("MR_small", f"MR_small_{each}")
            for each in ("implicit", "bigendian", "RLE", "jp2klossless", "jpeg_ls_lossless")
        ),
        ("SC_rgb_rle", "SC_rgb_jpeg_gdcm"),
    ],
)
def test_a_dicom_transfer_syntax_does_not_change_the_values(names):
    paths = (get_testdata_file(f"{each}.dcm", download=False) for each in names)
    assert np.array_equal(*map(read_stack, paths))


@pytest.mark.parametrize("bit_count", [12, 16])
def test_negative_values_survive_lossless_jpeg(bit_count):
    write_ct_series(".", volume := make_values((1, 20, 24, 1), -2000, 1000, np.int16)[..., 0])
    dataset = pydicom.dcmread("0.dcm")
    stored = dataset.pixel_array.view(np.uint16) & (2**bit_count - 1)
    dataset.PixelData = pydicom.encaps.encapsulate([imagecodecs.ljpeg_encode(stored, bitspersample=bit_count)])
    dataset.BitsStored, dataset.HighBit = bit_count, bit_count - 1
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.JPEGLosslessSV1
    dataset.save_as("compressed.dcm")
    assert np.array_equal(read_stack("compressed.dcm")[..., 0], volume)


def test_dicom_files_are_listed_without_a_suffix():
    for name_format in ("IM000{}", "1.2.840.{}"):
        write_ct_series(".", np.zeros((1, 4, 4)), name_format)
    Path("DICOMDIR").write_bytes(Path("IM0000").read_bytes())
    Path("README").write_text("text")
    assert find_images(Path()) == [Path("1.2.840.0"), Path("IM0000")]


def test_unusable_files_are_reported(monkeypatch):
    np.save("pickle.npy", np.array([{}]))
    np.save("complex.npy", np.zeros((4, 4), complex))
    np.save("vector.npy", np.zeros(9))
    np.save("bands.npy", np.zeros((20, 20, 5)))
    np.save("large.npy", np.zeros((20, 20, 21)))
    write_nifti("short.nii", np.zeros((8, 8, 8), np.int16))
    tifffile.imwrite("short.tif", np.zeros((5, 20, 20), np.int16), metadata=None, imagej=True, truncate=True)
    for path in Path().glob("short.*"):
        path.write_bytes(path.read_bytes()[:700])
    tifffile.imwrite("wide.tif", shape=(200, 2**19), dtype="u1")
    tifffile.imwrite("huge.tif", shape=(9000, 9000), dtype="u1")
    Path("plan.dcm").write_bytes(Path(get_testdata_file("rtplan.dcm", download=False)).read_bytes())
    monkeypatch.setattr(checks, "MAX_VOLUME_SAMPLES", 8000)
    causes = {"pickle.npy": "object", "complex.npy": "real numbers", "vector.npy": "two axes", "large.npy": "Split it"}
    causes |= {"bands.npy": "5 bands, but --channels is 1", "wide.tif": "262144x262144", "huge.tif": "--crop"}
    causes |= {"short.tif": "truncated", "short.nii": "damaged", "plan.dcm": "without an image"}
    for name, cause in causes.items():
        with pytest.raises(ImageError, match=f"'{name}': .*{cause}"):
            read_stack(name)
    assert not open_raster(Path("huge.tif"), 1).read_plane(0, Region(8990, 8990, 64, 64)).values.any()
