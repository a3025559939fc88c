"""Reading, writing and listing image files."""

import random
import struct
import subprocess
import sys
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageCms, ImageOps

from i2i_zoo.data.arrays import composite_on_white, convert_color, convert_depth, resize_image
from i2i_zoo.data.file_discovery import find_images, get_output_names
from i2i_zoo.data.images import ImageError, checks, read_provenance, write_image
from tests.helpers import PICTURE_SUFFIXES, make_test_image, read_image

REFERENCE = make_test_image(23, 14)
GRAY = np.array(REFERENCE.convert("L"))
PALETTE_IMAGE = REFERENCE.quantize(40)
PIXELS_16_BIT = np.random.default_rng(0).integers(0, 65536, (5, 7, 4), dtype=np.uint16)


def save_and_read(image, name, channels=3, **kwargs):
    image.save(name, **kwargs)
    return convert_depth(convert_color(composite_on_white(read_image(Path(name))), channels), np.uint8)


def make_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def encode_png(width, height, depth, color_type, rows=b"", **chunks):
    """Encode a PNG chunk by chunk, for the formats that Pillow cannot save."""
    header = struct.pack(">IIBBBBB", width, height, depth, color_type, 0, 0, 0)
    parts = dict(IHDR=header, **chunks, IDAT=zlib.compress(rows), IEND=b"")
    bodies = [name.encode() + data for name, data in parts.items()]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body)) for body in bodies
    )


def encode_16_bit_png(pixels, **chunks):
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    return encode_png(*pixels.shape[1::-1], 16, {1: 0, 2: 4, 3: 2, 4: 6}[pixels.shape[2]], rows, **chunks)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp"])
@pytest.mark.parametrize(("orientation", "transpose"), [(3, "ROTATE_180"), (6, "ROTATE_90"), (7, "TRANSVERSE")])
def test_exif_rotation_is_applied(name, orientation, transpose):
    stored = REFERENCE.transpose(Image.Transpose[transpose])
    assert np.array_equal(save_and_read(stored, name, exif=make_exif(orientation), lossless=True), REFERENCE)


@pytest.mark.parametrize(
    ("image", "name", "kwargs", "expected"),
    [
        (REFERENCE.convert("CMYK"), "a.tif", {}, REFERENCE),
        (REFERENCE, "a.jpg", dict(format="PNG"), REFERENCE),
        (REFERENCE, "é A.WEBP", dict(lossless=True), REFERENCE),
        (REFERENCE, "a.bmp", {}, REFERENCE),
        (REFERENCE, "a.tiff", dict(compression="tiff_lzw"), REFERENCE),
        (REFERENCE, "a.tga", {}, REFERENCE),
        (REFERENCE, "a.qoi", {}, REFERENCE),
        (REFERENCE, "a.jp2", {}, REFERENCE),
        (PALETTE_IMAGE, "a.tif", {}, PALETTE_IMAGE),
        (REFERENCE.convert("1"), "a.pbm", {}, REFERENCE.convert("1")),
        (REFERENCE.convert("RGBA"), "a.png", {}, REFERENCE),
        (REFERENCE, "a.png", dict(icc_profile=b"corrupt"), REFERENCE),
        (PALETTE_IMAGE, "a.png", {}, PALETTE_IMAGE),
        (PALETTE_IMAGE, "a.gif", {}, PALETTE_IMAGE),
        (REFERENCE.convert("LA"), "a.png", {}, REFERENCE.convert("L")),
        (REFERENCE.convert("1"), "a.png", {}, REFERENCE.convert("1")),
        (REFERENCE.convert("1"), "a.tif", dict(compression="group4"), REFERENCE.convert("1")),
    ],
)
def test_lossless_formats_equal_the_reference(image, name, kwargs, expected):
    assert np.array_equal(save_and_read(image, name, **kwargs), expected.convert("RGB"))
    np.testing.assert_allclose(
        save_and_read(image, name, 1, **kwargs)[..., 0].astype(int), expected.convert("L"), atol=1
    )


@pytest.mark.parametrize(("mode", "name"), [("RGB", "a.avif"), ("CMYK", "a.jpg"), ("RGB", "a.JPEG")])
def test_lossy_formats_are_close_to_the_reference(mode, name):
    stored = REFERENCE.convert(mode).transpose(Image.Transpose.ROTATE_90)
    subsampling = "4:4:4" if name == "a.avif" else 0
    assert (
        abs(
            save_and_read(stored, name, quality=100, subsampling=subsampling, exif=make_exif(6))
            - np.array(REFERENCE, float)
        ).mean()
        < 1.5
    )


def make_swapped_profile():
    """Return sRGB with its red and green primaries swapped. Its description still says sRGB."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for old, new in [(b"rXYZ", b"swap"), (b"gXYZ", b"rXYZ"), (b"swap", b"gXYZ")]:
        profile = profile.replace(old, new)
    return profile


def save_heif(pixels, path, **kwargs):
    mode = {1: "L", 3: "RGB", 4: "RGBA"}[pixels.shape[2]] + ";16" * (pixels.dtype == np.uint16)
    file = pillow_heif.from_bytes(mode, pixels.shape[1::-1], pixels.tobytes())
    file.save(path, quality=-1, chroma=444, matrix_coefficients=0, **kwargs)


SAVERS_WITH_PROFILE = {
    "8.png": lambda x, path, icc: Image.fromarray(x).save(path, icc_profile=icc),
    "palette.png": lambda x, path, icc: Image.fromarray(x).quantize(256).save(path, icc_profile=icc),
    "palette.tif": lambda x, path, icc: Image.fromarray(x).quantize(256).save(path, icc_profile=icc),
    "16.png": lambda x, path, icc: path.write_bytes(
        encode_16_bit_png(x * np.uint16(257), iCCP=b"p\0\0" + zlib.compress(icc))
    ),
    "16.tif": lambda x, path, icc: tifffile.imwrite(path, x * np.uint16(257), iccprofile=icc),
    "float.tif": lambda x, path, icc: tifffile.imwrite(path, x / 255, photometric="rgb", iccprofile=icc),
    "8.heic": lambda x, path, icc: save_heif(x, path, icc_profile=icc),
}


@pytest.mark.parametrize("name", SAVERS_WITH_PROFILE)
def test_a_color_profile_is_applied(name):
    expected = np.array(PALETTE_IMAGE.convert("RGB"))
    SAVERS_WITH_PROFILE[name](np.ascontiguousarray(expected[..., [1, 0, 2]]), Path(name), make_swapped_profile())
    np.testing.assert_allclose(convert_depth(read_image(Path(name)), np.uint8).astype(int), expected, atol=1)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("channel_count", [1, 3])
def test_a_linear_profile_gives_srgb_levels_and_keeps_alpha(dtype, channel_count):
    stored = convert_depth(PIXELS_16_BIT[..., : channel_count + 1], dtype)
    profile = imagecodecs.cms_profile("linearrgb") if channel_count == 3 else imagecodecs.cms_profile("gray", gamma=1)
    photometric = "rgb" if channel_count == 3 else "minisblack"
    tifffile.imwrite("a.tif", stored, photometric=photometric, extrasamples=["unassalpha"], iccprofile=profile)
    pixels, white = read_image(Path("a.tif")), np.iinfo(dtype).max
    light = stored[..., :-1] / white
    expected = np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    np.testing.assert_allclose(pixels[..., :-1] / white, expected, atol=0.008 if dtype == np.uint8 else 0.001)
    assert np.array_equal(pixels[..., -1], stored[..., -1])


def test_an_srgb_profile_changes_no_16_bit_value():
    tifffile.imwrite("a.tif", PIXELS_16_BIT[..., :3], iccprofile=imagecodecs.cms_profile("srgb"))
    assert np.array_equal(read_image(Path("a.tif")), PIXELS_16_BIT[..., :3])


@pytest.mark.parametrize(
    ("values", "name"),
    [
        (GRAY, "a.png"),
        (GRAY * np.uint16(257), "a.png"),
        (GRAY * np.uint16(257), "a.tif"),
        ((GRAY * np.uint16(257)).astype(">u2"), "a.tif"),
        (GRAY / np.float32(255), "a.tif"),
    ],
)
def test_gray_of_any_depth_keeps_its_range(values, name):
    assert np.array_equal(save_and_read(Image.fromarray(values), name, channels=1)[..., 0], GRAY)
    assert np.array_equal(save_and_read(Image.fromarray(values), name), np.dstack([GRAY] * 3))


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_all_16_bits_are_read_and_written(channels):
    pixels = PIXELS_16_BIT[..., :channels]
    Path("a.png").write_bytes(encode_16_bit_png(pixels))
    assert np.array_equal(read_image(Path("a.png")), pixels)
    Path("a.png").write_bytes(encode_16_bit_png(np.rot90(pixels), eXIf=make_exif(6).tobytes()[6:]))
    assert np.array_equal(read_image(Path("a.png")), pixels)
    for name in ("b.png", "b.tif"):
        write_image(pixels, Path(name))
        assert np.array_equal(read_image(Path(name)), pixels)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_tiff_is_oriented_as_pillow_orients_a_png(orientation):
    tifffile.imwrite("a.tif", PIXELS_16_BIT[..., :3], extratags=[(274, "H", 1, orientation)])
    Image.fromarray((PIXELS_16_BIT[..., :3] >> 8).astype(np.uint8)).save("a.png", exif=make_exif(orientation))
    assert np.array_equal(read_image(Path("a.tif")) >> 8, ImageOps.exif_transpose(Image.open("a.png")))


@pytest.mark.parametrize("seed", range(60))
def test_a_tiffs_storage_does_not_change_its_pixels(seed):
    rng = random.Random(seed)
    band_count, dtype = rng.randint(1, 4), rng.choice(["u1", "u2", "i4", "f4", "f8"])
    expected = np.random.default_rng(seed).integers(0, 256, (19, 35, band_count), dtype=np.uint8)
    samples = (expected * {"u1": 1, "u2": 257.0, "i4": 257.0}.get(dtype, 1 / 255)).astype(dtype)
    is_planar = band_count > 1 and rng.random() < 0.5
    photometric = rng.choice(["rgb", "minisblack"] if band_count > 2 else ["minisblack", "miniswhite"])
    if photometric == "miniswhite":
        samples[..., 0] = {"u1": 255, "u2": 65535, "i4": 65535}.get(dtype, 1) - samples[..., 0]
    unspecified = ["unspecified"] * 2 * (band_count > 2 and photometric != "rgb")
    tifffile.imwrite(
        "a.tif",
        samples.transpose(2, 0, 1) if is_planar else samples.squeeze(),
        photometric=photometric,
        planarconfig="separate" if is_planar else "contig" if band_count > 1 else None,
        extrasamples=unspecified + ["unassalpha"] * (band_count % 2 == 0),
        compression=rng.choice([None, "lzw", "zlib", "zstd", "packbits"]),
        byteorder=rng.choice("<>"),
        bigtiff=rng.random() < 0.3,
        **rng.choice([dict(tile=(16, 16)), dict(rowsperstrip=4), {}]),
    )
    pixels = read_image(Path("a.tif"))
    assert pixels.dtype == (np.uint8 if dtype == "u1" else np.uint16)
    assert np.array_equal(convert_depth(pixels, np.uint8), expected)


@pytest.mark.parametrize("bit_depth", [2, 4, 10, 12, 14])
def test_a_declared_bit_depth_sets_white(bit_depth):
    samples = (PIXELS_16_BIT[..., :1] >> (16 - bit_depth)).astype(np.uint8 if bit_depth < 8 else np.uint16)
    tifffile.imwrite("a.tif", samples[..., 0], bitspersample=bit_depth)
    Path("a.jp2").write_bytes(imagecodecs.jpeg2k_encode(samples, bitspersample=bit_depth, reversible=True))
    Path("a.jxl").write_bytes(imagecodecs.jpegxl_encode(samples, bitspersample=bit_depth, lossless=True))
    for name in ("a.tif", "a.jp2", "a.jxl"):
        pixels = read_image(Path(name))
        np.testing.assert_allclose(pixels / np.iinfo(pixels.dtype).max, samples / (2**bit_depth - 1), atol=1e-5)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_premultiplied_alpha_is_divided_out(dtype):
    expected = convert_depth(PIXELS_16_BIT | np.uint16([0, 0, 0, 2**15]), dtype)
    color = np.rint(expected[..., :3] * (expected[..., 3:] / np.iinfo(dtype).max)).astype(dtype)
    tifffile.imwrite("a.tif", np.dstack([color, expected[..., 3]]), photometric="rgb", extrasamples=["assocalpha"])
    np.testing.assert_allclose(read_image(Path("a.tif")).astype(int), expected, atol=1)


def test_an_8_bit_alpha_band_in_a_16_bit_tiff_is_opaque():
    tifffile.imwrite(
        "a.tif", np.dstack([PIXELS_16_BIT[..., :3], np.full((5, 7), 255, np.uint16)]), extrasamples=["unassalpha"]
    )
    assert np.array_equal(composite_on_white(read_image(Path("a.tif"))), PIXELS_16_BIT[..., :3])


def test_opencvs_untagged_fourth_band_is_alpha():
    cv2.imwrite("a.tif", PIXELS_16_BIT[..., [2, 1, 0, 3]])
    assert np.array_equal(read_image(Path("a.tif")), PIXELS_16_BIT)


@pytest.mark.parametrize(("mode", "kwargs"), [("YCbCr", {}), ("YCbCr", dict(compression="jpeg")), ("LAB", {})])
def test_a_tiff_in_another_color_space_becomes_rgb(mode, kwargs):
    assert (
        abs(
            save_and_read(make_test_image(64, 48).convert(mode), "a.tif", **kwargs)
            - np.array(make_test_image(64, 48), int)
        ).mean()
        < 4
    )


def test_previews_are_not_counted_as_frames():
    with tifffile.TiffWriter("a.tif") as file:
        file.write(PIXELS_16_BIT[::2, ::2, :3], subfiletype=1)
        file.write(PIXELS_16_BIT[..., :3])
    assert np.array_equal(read_image(Path("a.tif")), PIXELS_16_BIT[..., :3])
    assert np.array_equal(
        save_and_read(REFERENCE, "a.mpo", save_all=True, append_images=[make_test_image(3, 3)]),
        save_and_read(REFERENCE, "a.jpg"),
    )


def test_frames_pages_and_bands_that_would_be_dropped_are_reported():
    for name in ("a.tif", "a.gif", "a.png", "a.webp", "a.avif"):
        REFERENCE.save(name, save_all=True, append_images=[make_test_image(23, 14, 1), make_test_image(23, 14, 2)])
    stack = np.stack([GRAY] * 5)
    tifffile.imwrite("imagej.tif", stack, imagej=True, truncate=True, metadata=dict(axes="ZYX"))
    tifffile.imwrite("volume.tif", stack, volumetric=True)
    tifffile.imwrite("infrared.tif", PIXELS_16_BIT, photometric="rgb", extrasamples=["unspecified"])
    tifffile.imwrite("planar.tif", stack, photometric="minisblack", planarconfig="separate")
    Path("a.jxl").write_bytes(imagecodecs.jpegxl_encode(np.stack([np.array(REFERENCE)] * 3)))
    heif_file = pillow_heif.from_pillow(REFERENCE)
    heif_file.add_from_pillow(REFERENCE)
    heif_file.save("a.heic")
    causes = {"a.png": "3 frames", "a.jxl": "3 frames", "imagej.tif": "5 slices", "volume.tif": "5 slices"}
    causes |= {"a.heic": "2 images"}
    causes |= {"infrared.tif": "4 bands", "planar.tif": "5 bands"}
    for path in Path().iterdir():
        with pytest.raises(ImageError, match=f"'{path}': it has {causes.get(path.name, '3 slices or frames')}"):
            read_image(path)


def test_heic_is_rotated_once_and_keeps_its_depth():
    expected = np.array(make_test_image(64, 48))
    save_heif(np.ascontiguousarray(np.rot90(expected)), "a.jpg", exif=make_exif(6).tobytes())
    assert np.array_equal(read_image(Path("a.jpg")), expected)
    save_heif(expected * np.uint16(257), "a.hif")
    np.testing.assert_allclose(read_image(Path("a.hif")), expected * 257.0, atol=64)


def test_heic_with_display_p3_primaries_becomes_srgb():
    expected, profiles = np.array(make_test_image(64, 48)), map(imagecodecs.cms_profile, ("srgb", "displayp3"))
    save_heif(imagecodecs.cms_transform(expected, *profiles), "a.heic", color_primaries=12, transfer_characteristics=13)
    assert abs(read_image(Path("a.heic")) - expected.astype(int)).mean() < 1


def test_concurrent_reads_and_writes_agree_and_leave_warning_filters_unchanged():
    def round_trip(index):
        pixels = np.roll(PIXELS_16_BIT[..., :3], index, axis=1)
        write_image(pixels, path := Path(f"{index}.{'png' if index % 2 else 'tif'}"))
        return np.array_equal(read_image(path), pixels)

    round_trip(0)
    filters = list(warnings.filters)
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(round_trip, range(200)))
    assert warnings.filters == filters


@pytest.mark.slow
def test_jpeg_to_png_imports_no_optional_decoder():
    REFERENCE.save("a.jpg", icc_profile=make_swapped_profile())
    script = """
import sys
from pathlib import Path
sys.modules.update(dict.fromkeys(["imagecodecs", "tifffile", "pillow_heif", "av", "nibabel", "pydicom"]))
from i2i_zoo.data.images import open_raster, read_provenance, write_image
write_image(open_raster(Path("a.jpg")).read_plane().values, Path("a.png"), "source")
print(open_raster(Path("a.png")).read_plane().values.shape, read_provenance(Path("a.png")))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "(14, 23, 3) source\n"


def test_resizing_in_16_bits_agrees_with_8():
    pixels = np.array(REFERENCE) // 2 + 64
    np.testing.assert_allclose(
        resize_image(convert_depth(pixels, np.uint16), 9, 20) / 257, resize_image(pixels, 9, 20), atol=1.1
    )


def test_colors_under_transparency_stay_hidden():
    assert save_and_read(Image.new("RGBA", (2, 1), (255, 0, 0, 0)), "a.png").min() == 255
    assert save_and_read(Image.new("RGBA", (1, 1), (255, 0, 100, 51)), "a.png").tolist() == [[[255, 204, 224]]]
    assert save_and_read(Image.new("P", (2, 1)), "a.png", transparency=0).min() == 255


def test_unusable_images_are_reported(monkeypatch):
    make_test_image(200, 200).save("intact.jpg")
    Path("short.jpg").write_bytes(Path("intact.jpg").read_bytes()[:1500])
    Path("short.png").write_bytes(encode_16_bit_png(PIXELS_16_BIT[..., :1])[:80])
    Path("empty.png").touch()
    Path("link.png").symlink_to("nowhere")
    REFERENCE.save("camera.DNG", "TIFF")
    tifffile.imwrite("short.tif", np.array(make_test_image(200, 200)), compression="lzw", rowsperstrip=16)
    Path("short.tif").write_bytes(Path("short.tif").read_bytes()[:-3000])
    Image.fromarray(GRAY.astype(np.float32)).save("range.tif")
    causes = {"short.jpg": "truncated", "short.png": "truncated", "empty.png": "empty", "link.png": "no such file"}
    for name, cause in (
        causes | {"camera.DNG": "not supported", "short.tif": "truncated", "range.tif": "scale them"}
    ).items():
        with pytest.raises(ImageError, match=f"'{name}': .*{cause}"):
            read_image(Path(name))
    monkeypatch.setattr(checks, "MAX_PIXELS", 1000)
    with pytest.raises(ImageError, match="200x200"):
        read_image(Path("intact.jpg"))


@pytest.mark.parametrize(("side", "depth"), [(10_000, 8), (10_000, 16), (1_000_000, 8)])
def test_a_huge_image_is_rejected_from_its_header(side, depth):
    Path("huge.png").write_bytes(encode_png(side, side, depth, 2))
    with pytest.raises(ImageError, match="80,000,000 pixels"):
        read_image(Path("huge.png"))


@pytest.mark.parametrize("suffix", [*PICTURE_SUFFIXES, ".16.png", ".heic", ".jxl", ".jp2"])
def test_a_corrupt_file_of_any_kind_is_read_or_reported(suffix):
    path = Path(f"a{suffix}")
    if path.suffix in PICTURE_SUFFIXES:
        write_image(PIXELS_16_BIT if suffix == ".16.png" else np.array(REFERENCE), path)
    else:
        (save_heif if suffix == ".heic" else lambda x, path: imagecodecs.imwrite(path, x))(np.array(REFERENCE), path)
    contents, rng, error_count = path.read_bytes(), random.Random(0), 0
    for _ in range(40):
        data = bytearray(contents[: rng.choice([len(contents), rng.randrange(1, len(contents))])])
        data[rng.randrange(min(len(data), 300))] = rng.randrange(256)
        path.write_bytes(data)
        try:
            read_image(path)
        except ImageError:
            error_count += 1
    assert error_count > 10


def test_listing_skips_hidden_files_and_handles_a_symlink_cycle(tmp_path):
    for name in ["b.JPG", "sub/é a.png", ".hidden.png", "__MACOSX/b.JPG", ".git/c.png", "@eaDir/b.JPG", "Thumbs.db"]:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()
    Path("sub/loop").symlink_to(tmp_path)
    assert find_images(tmp_path) == [tmp_path / "b.JPG", tmp_path / "sub/é a.png"]


@pytest.mark.parametrize("seed", range(20))
def test_output_names_never_collide(seed):
    rng = random.Random(seed)
    paths = {
        Path(rng.choice("aAb") + "".join(rng.choices([".png", ".jpg", ".PNG"], k=rng.randint(1, 3)))) for _ in range(20)
    }
    assert len({str(name).lower() for name in get_output_names(sorted(paths), Path())}) == len(paths)


@pytest.mark.parametrize("suffix", sorted(set(PICTURE_SUFFIXES) - {".bmp"}))
@pytest.mark.parametrize(
    "pixels", [GRAY[..., None], np.array(REFERENCE), PIXELS_16_BIT, PIXELS_16_BIT[..., :1], PIXELS_16_BIT[..., :2]]
)
def test_provenance_round_trips(suffix, pixels):
    write_image(pixels, path := Path(f"a{suffix}"), "source=0f3a; seed 1")
    assert read_provenance(path) == "source=0f3a; seed 1"
    write_image(pixels, path)
    assert read_provenance(path) is None


def test_other_programs_files_have_no_provenance():
    REFERENCE.save("photo.jpg", comment="holiday")
    Path("text.tif").write_text("II am no image")
    Path("empty.png").touch()
    for name in ("photo.jpg", "text.tif", "empty.png", "missing.png", "."):
        assert read_provenance(Path(name)) is None


@pytest.mark.slow
def test_a_pq_heic_becomes_standard_dynamic_range():
    # 49.9% of PQ's range is 91.3 cd/m², which is 45% of diffuse white and so level 183 at gamma 2.4.
    save_heif(np.full((64, 64, 3), 32704, np.uint16), "a.hif", color_primaries=9, transfer_characteristics=16)
    np.testing.assert_allclose(read_image(Path("a.hif")).astype(int), 183, atol=2)
