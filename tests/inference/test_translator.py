import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from i2i_zoo import Translator
from i2i_zoo.data.arrays import rescale_values
from i2i_zoo.data.images import write_image
from i2i_zoo.errors import UserError
from i2i_zoo.inference.directories import translate_files
from i2i_zoo.inference.planning import plan_outputs
from i2i_zoo.models import ITTRGenerator, ResNetGenerator
from i2i_zoo.runtime import tiling
from i2i_zoo.utils.files import open_atomic
from tests.helpers import PICTURE_SUFFIXES, load_checkpoint_weights, make_test_image, read_image


def test_the_translator_uses_the_averaged_weights_and_has_no_side_effects(trained_run, capsys, tmp_path):
    state = torch.get_rng_state()
    translator = Translator.from_checkpoint(trained_run)
    translator(make_test_image(16, 16))
    assert translator.members[0].stem.conv.weight.equal(
        load_checkpoint_weights(trained_run)["generators_ema.0.stem.conv.weight"]
    )
    assert capsys.readouterr() == ("", "")
    assert not list(tmp_path.iterdir())
    assert state.equal(torch.get_rng_state())


def test_the_output_has_the_type_of_the_input(trained_run):
    translator, image = Translator.from_checkpoint(trained_run, "native"), make_test_image(31, 18)
    image.save("a.png")
    expected = np.array(translator(image))
    assert translator("a.png") == translator(image)
    for dtype, factor in [(np.uint8, 1), (np.uint16, 257), (np.float32, 1 / 255)]:
        output = translator((np.array(image, dtype=float) * factor).astype(dtype))
        assert output.dtype == dtype
        np.testing.assert_allclose(output / factor, expected, atol=0.51)


def test_batches_and_tensors_keep_their_layout_and_dtype(council_run):
    translator, images = (
        Translator.from_checkpoint(council_run, "native"),
        [make_test_image(12, 9, seed) for seed in range(2)],
    )
    expected = np.stack([translator(image, seed=4) for image in images])
    images[1].save("b.png")
    assert np.array_equal(np.stack(translator((images[0], "b.png"), seed=4)), expected)
    assert np.array_equal(translator(np.stack(images), seed=4), expected)
    batch, expected = (torch.from_numpy(each).permute(0, 3, 1, 2) for each in (np.stack(images), expected))
    torch.testing.assert_close(translator(batch, seed=4), expected)
    torch.testing.assert_close(
        translator(batch[1].double() / 255, seed=4), expected[1].double() / 255, atol=0.002, rtol=0
    )
    assert translator((batch / 255).bfloat16()).dtype == torch.bfloat16
    for invalid_batch, message in [(batch / 255 - 1, r"float in \[0, 1\]"), (batch.permute(0, 2, 3, 1), "CHW or NCHW")]:
        with pytest.raises(UserError, match=message):
            translator(invalid_batch)


@pytest.mark.parametrize("tile", [None, 32])
def test_the_mask_shows_where_the_output_is_not_the_input(tile):
    generator = ITTRGenerator(width=4, num_blocks=1, init="kaiming", focus=dict(type="FocusHead", num_masks=1))
    translator, image = Translator(generator, tile=tile), np.array(make_test_image(70, 45))
    mask, change = translator.mask(image)[..., 0], abs(translator(image) - image.astype(int)).max(2)
    assert (change <= mask + 1.0).all() and (mask == 0).mean() > 0.02 and change[mask > 250].mean() > 30


def test_the_enlargement_of_an_extreme_aspect_ratio_is_bounded():
    generator, sizes = ITTRGenerator(width=2, num_blocks=1), []
    generator.stem.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].shape[3]))
    assert Translator(generator, size=16, resize="short_side")(make_test_image(5000, 1)).size == (5000, 1)
    assert sizes == [5000]


@pytest.mark.parametrize("scale", ["auto", "native"])
@pytest.mark.parametrize("size", [(1, 1), (3, 50), (355, 121)])
def test_size_and_transparency_are_kept(trained_run, scale, size):
    image = make_test_image(*size)
    image.putalpha(make_test_image(*size, seed=1).convert("L"))
    assert Translator.from_checkpoint(trained_run, scale)(image).getchannel("A") == image.getchannel("A")


def test_the_scale_follows_training(run_cli, trained_run):
    run_cli("train", "quickstart/ittr", "--max-iters", 1, "--no-validate")
    assert Translator.from_checkpoint("work_dirs/ittr").size is None
    assert Translator.from_checkpoint(trained_run).size == 16


@pytest.mark.parametrize("array", [np.zeros((3, 8, 8), np.uint8), np.full((8, 8, 3), 255.0), np.zeros((8, 8), int)])
def test_an_ambiguous_array_is_refused(trained_run, array):
    with pytest.raises(UserError, match="An array must be"):
        Translator.from_checkpoint(trained_run)(array)


@pytest.mark.parametrize("channels", [dict(in_channels=5), dict(out_channels=4)])
def test_arrays_and_tensors_have_any_channel_count(channels):
    generator = ITTRGenerator(width=2, num_blocks=1, **channels)
    translator, pixels = Translator(generator), np.zeros((9, 12, generator.in_channels), np.uint16)
    assert translator(pixels).shape == (9, 12, generator.out_channels)
    assert translator(torch.zeros(2, generator.in_channels, 9, 12)).shape == (2, generator.out_channels, 9, 12)
    with pytest.raises(UserError, match=r"channels, not \(9, 12, 6\)"):
        translator(np.zeros((9, 12, 6), np.uint8))


@pytest.mark.parametrize("seed", range(8))
def test_tiles_of_an_identity_generator_reproduce_every_pixel(seed):
    rng = np.random.default_rng(seed)
    image = rng.integers(1, 255, (*rng.integers(1, 150, 2), 3), dtype=np.uint8)
    identity = ITTRGenerator(width=2, num_blocks=1, input_skip=True)
    assert np.array_equal(Translator(identity, tile=int(rng.integers(32, 70)))(image), image)


def test_tiles_share_their_colors(monkeypatch):
    generator, image = ResNetGenerator(width=4, num_blocks=1, init=None), np.array(make_test_image(512, 384))
    untiled, sides = Translator(generator)(image).astype(float), []
    single_tile = Translator(generator)(image[:128, :128])
    monkeypatch.setattr(tiling, "WHOLE_IMAGE_PIXELS", 1000)
    monkeypatch.setattr(tiling, "DEFAULT_TILE", 128)
    hook = generator.stem.register_forward_pre_hook(lambda _, inputs: sides.append(max(inputs[0].shape[2:])))
    tiled = Translator(generator)(image)
    hook.remove()
    assert max(sides[1:]) == 128  # After the mosaic.
    assert abs(tiled - untiled).mean() < abs(single_tile - untiled[:128, :128]).mean() / 4
    monkeypatch.undo()
    assert np.array_equal(Translator(generator)(image), untiled)


def test_the_tile_size_does_not_change_ittrs_colors():
    generator, image = ITTRGenerator(width=4, num_blocks=2, init=None), np.array(make_test_image(400, 300))
    for block in generator.blocks:
        # As after training, attention carries much of the signal.
        block.branches.attention.value.weight.data *= 30
    small, large = (Translator(generator, tile=tile)(image).astype(float) for tile in (160, 256))
    assert abs(small - large).mean() < 1


def test_a_checkpoint_alone_translates_a_directory(run_cli, trained_run):
    shutil.copy(trained_run / "iter_4.pth", "model.pth")
    Path("in/sub").mkdir(parents=True)
    for seed, name in enumerate(["a.png", "a.bmp", "sub/é b.PNG"]):
        make_test_image(20 + seed, 9, seed).save(Path("in", name))
    run_cli("translate", "model.pth", "in", "out")
    translator = Translator.from_checkpoint("model.pth")
    for source, output in [("a.png", "a.png.png"), ("a.bmp", "a.bmp.png"), ("sub/é b.PNG", "sub/é b.png")]:
        assert np.array_equal(Image.open(Path("out", output)), translator(Path("in", source)))


def test_a_corrupt_image_is_listed_and_the_rest_are_translated(run_cli_expect_error, trained_run):
    Path("in").mkdir()
    Path("in/a.png").touch()
    make_test_image(8, 8).save("in/b.png")
    assert "a.png" in run_cli_expect_error("translate", trained_run, "in", "out")
    assert [path.name for path in Path("out").iterdir()] == ["b.png"]


@pytest.mark.parametrize(
    ("source", "output"), [("in", "in"), ("in", "link"), ("in/a.png", "in"), ("in/a.png", "link/a.png")]
)
def test_an_input_is_never_overwritten(run_cli_expect_error, trained_run, source, output):
    Path("in").mkdir()
    Path("link").symlink_to("in")
    make_test_image(8, 8).save("in/a.png")
    run_cli_expect_error("translate", trained_run, source, output)
    assert np.array_equal(Image.open("in/a.png"), make_test_image(8, 8))


def test_translations_are_replaced_but_other_images_are_not(run_cli, run_cli_expect_error, trained_run, data_root):
    shutil.copytree(data_root / "testB", "zebras")
    assert "not marked as an earlier result" in run_cli_expect_error(
        "translate", trained_run, data_root / "testA", "zebras"
    )
    assert Path("zebras/0.png").read_bytes() == (data_root / "testB/0.png").read_bytes()
    for _ in range(2):
        run_cli("translate", trained_run, data_root / "testA", "out")


@pytest.mark.parametrize("suffix", PICTURE_SUFFIXES)
def test_an_output_file_has_the_format_of_its_name(run_cli, trained_run, suffix):
    make_test_image(20, 9).convert("RGBA").save("in.png")
    run_cli("translate", trained_run, "in.png", f"out{suffix}")
    with Image.open(f"out{suffix}") as output:
        assert (output.format, output.size) == (Image.registered_extensions()[suffix], (20, 9))


def test_concurrent_atomic_writes_do_not_interfere():
    barrier = threading.Barrier(2, timeout=60)

    def write_file(name):
        with open_atomic(Path(name)) as file:
            barrier.wait()
            file.write(name.encode())

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write_file, "ab"))
    assert [Path(name).read_text() for name in "ab"] == ["a", "b"]


def test_12_bits_keep_their_range_in_16_bit_outputs_and_their_brightness_in_8_bit_ones():
    identity, expected = ITTRGenerator(width=2, num_blocks=1, input_skip=True), np.array(make_test_image(24, 16))
    translator, pixels = Translator(identity, white_level=4095), rescale_values(expected, 4095 / 255)
    write_image(pixels, Path("in.png"))
    assert np.array_equal(translator("in.png"), expected)
    for name, expected_pixels in {"out.tif": pixels, "out.bmp": expected}.items():
        translate_files(translator, plan_outputs(Path("in.png"), Path(name)))
        # The input skip stops 0.1% short of white.
        np.testing.assert_allclose(read_image(Path(name)), expected_pixels, atol=4)


@pytest.mark.parametrize("flag", ["--size", "--tile", "--samples"])
def test_a_value_above_its_limit_is_refused(run_cli_expect_error, trained_run, data_root, flag):
    assert "above the limit of" in run_cli_expect_error(
        "translate", trained_run, data_root / "testA", "out", flag, 10**8
    )


@pytest.mark.parametrize(("suffix", "max_side"), [(".webp", 16383), (".avif", 32768), (".jpg", 65500), (".gif", 65535)])
def test_an_image_too_wide_for_the_output_format_is_refused(
    run_cli, run_cli_expect_error, trained_run, suffix, max_side
):
    for extra in (0, 1):
        Image.new("RGB", (max_side + extra, 1)).save(f"{extra}.png")
    run_cli("translate", trained_run, "0.png", f"fits{suffix}")
    assert read_image(Path(f"fits{suffix}")).shape[1] == max_side
    assert f"at most {max_side:,} pixels" in run_cli_expect_error("translate", trained_run, "1.png", f"wide{suffix}")
