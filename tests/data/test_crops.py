"""Rectangular sizes, turns, and crops at the images' own scale."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from i2i_zoo.data import HeldOutImages, Pipeline, UnpairedImages, crops
from i2i_zoo.data.images import reading
from i2i_zoo.data.loading import SampleIndex, SeededItems
from i2i_zoo.errors import UserError
from i2i_zoo.inference.working_images import compute_working_size
from tests.scientific import write_geotiff

PIPELINE = [dict(type="Resize", ratio=2.0), dict(type="RandomCrop")]


def make_noise(shape, seed=0):
    """Return blocks of 4x4 pixels, so that no crop is blank."""
    blocks = np.random.default_rng(seed).integers(0, 256, (shape[0] // 4, shape[1] // 4, *shape[2:]), np.uint8)
    return blocks.repeat(4, 0).repeat(4, 1)


def save_image(name, pixels, **kwargs):
    Path(name).parent.mkdir(exist_ok=True)
    tifffile.imwrite(name, pixels, **kwargs) if name.endswith(".tif") else Image.fromarray(pixels).save(name)


def draw_items(serials, size=16, pipeline=PIPELINE, **kwargs):
    dataset = UnpairedImages(size, pipeline, source="a", **dict(target="a", crop=True) | kwargs)
    return [SeededItems(dataset, 0)[SampleIndex(0, serial, 0)] for serial in serials]


@pytest.mark.parametrize("seed", range(20))
def test_translation_resizes_to_a_rectangle_as_training_does(seed):
    width, height, *size = np.random.default_rng(seed).integers(20, 60, 4).tolist()
    for name, resize in (("Resize", "square"), ("ResizeShortSide", "short_side")):
        image = Pipeline([dict(type=name)], size)(np.zeros((height, width, 3), np.uint8))
        margins = np.subtract(image.shape[:0:-1], size)
        assert margins.min() == 0 and image.shape[:0:-1] == compute_working_size(width, height, size, resize)
    assert Pipeline([dict(type="RandomCrop")], size)(np.zeros((height, width, 3), np.uint8)).shape[:0:-1] == tuple(size)


@pytest.mark.parametrize(("shape", "orientation_count"), [((4, 4), 8), ((3, 4), 4)])
def test_flips_and_turns_reach_every_orientation_and_move_masks_along(shape, orientation_count):
    np.random.seed(0)
    pipeline = Pipeline([dict(type="RandomFlip", direction="vertical"), dict(type="RandomQuarterTurn")], 4)
    labels = np.arange(np.prod(shape), dtype=np.uint8).reshape(shape)
    items = [pipeline.transform_entries(dict(source=labels, source_mask=labels)) for _ in range(100)]
    assert all(item["source"].equal(item["source_mask"]) and item["source"].shape[1:] == shape for item in items)
    assert len({item["source"].numpy().tobytes() for item in items}) == orientation_count
    flip = Pipeline([dict(type="RandomFlip", prob=1.0, direction="vertical")], 4)
    assert np.array_equal(flip.transform_entries(dict(source=labels))["source"][0], labels[::-1])


@pytest.mark.parametrize("is_by_regions", [False, True])
def test_crops_cover_the_image_at_its_scale_with_their_masks(is_by_regions, monkeypatch):
    monkeypatch.setattr(crops, "_MAX_DECODED_BYTES", 0 if is_by_regions else 10**6)
    y, x = np.mgrid[:40, :70].astype(np.uint8)
    save_image("a/0.tif", np.dstack([y, x, make_noise((40, 72))[:, :70]]), tile=(16, 16))
    save_image("masks/0.png", x)
    items = draw_items(range(600), [24, 16], source_mask="masks", target_mask="masks")
    for item, key in ((item, key) for item in items for key in ("source", "target")):
        assert item[key].shape == (3, 16, 24) and item[key][1].diff().eq(1).all()
        assert item[f"{key}_mask"][0].equal(item[key][1])
    tops, lefts = zip(*(item["source"][:2, 0, 0].tolist() for item in items), strict=True)
    assert (set(tops), set(lefts)) == (set(range(25)), set(range(47)))


def test_crops_avoid_blank_background_and_no_data():
    values = np.full((160, 320, 2), 0.9, np.float32)
    values[32:96, :128] = make_noise((64, 128, 2)) / 512
    values[:, 64:] = np.where(np.arange(160)[:, None, None] < 128, np.nan, values[:, 64:])
    write_geotiff("a/0.tif", values)
    images = torch.stack([item["source"] for item in draw_items(range(100), channels=2, value_range=[0, 1])]).float()
    # Tissue is 16% of the valid area.
    assert (images < 0.6 * 65535).float().mean() > 0.8
    values[np.isnan(values)] = -9999
    write_geotiff("a/0.tif", values, -9999)
    assert images.equal(
        torch.stack([each["source"] for each in draw_items(range(100), channels=2, value_range=[0, 1])]).float()
    )


def test_a_decode_serves_many_crops_and_a_crop_depends_only_on_its_serial(monkeypatch):
    for index in range(6):
        save_image(f"a/{index}.png", np.dstack([np.full((64, 64), index, np.uint8), make_noise((64, 64, 2), index)]))
    save_image("b/0.bmp", make_noise((64, 64, 3)))
    monkeypatch.setattr(crops, "POOL_BYTES", 2 * 64 * 64 * 3)
    monkeypatch.setattr(crops, "POOL_ITEM_COUNT", 20)
    decodes, decode = Counter(), reading.read_with_pillow
    monkeypatch.setattr(reading, "read_with_pillow", lambda path: decodes.update([path.suffix]) or decode(path))
    items = draw_items(range(200), target="b", white_level=65535)
    assert decodes[".png"] <= 1 + 2 * 10 and decodes[".bmp"] <= 2
    assert {int(item["source"][0, 0, 0]) for item in items} == set(range(6))
    for serial, item in zip((150, 7, 88), draw_items((150, 7, 88), target="b"), strict=True):
        assert all(item[key].equal(items[serial][key]) for key in item)
    assert len(UnpairedImages(16, [], source="a", target="b", crop=True)) == 6 * 16


def test_held_out_crops_form_a_grid_without_blank_cells():
    pixels = make_noise((32, 48, 3))
    pixels[:16, 16:32] = 250
    save_image("testA/slide.tif", pixels)
    save_image("truth/slide.png", 255 - pixels)
    dataset = HeldOutImages(16, target="testA", crop=True)
    assert [item["name"] for item in dataset] == [
        f"slide/y{top:06}_x{left:06}.png" for top, left in [(0, 0), (0, 32), (16, 0), (16, 16), (16, 32)]
    ]
    assert np.array_equal(dataset[3]["source"].permute(1, 2, 0), pixels[16:, 16:32])
    assert all(item["truth"].equal(255 - item["source"]) for item in dataset) and len([*dataset.targets()]) == 5
    assert len(HeldOutImages(16, target="testA", crop=True, max_images=2)) == 2
    save_image("truth/slide.png", pixels[:, :40])
    with pytest.raises(UserError, match="differs in size"):
        HeldOutImages(16, target="testA", crop=True)
