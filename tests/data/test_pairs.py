"""Side-by-side files, and a `truth` directory that covers only some source images."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from i2i_zoo.data import HeldOutImages, PairedImages, UnpairedImages
from i2i_zoo.data.loading import SampleIndex, SeededItems
from i2i_zoo.errors import UserError

PIPELINE = [dict(type="RandomCrop"), dict(type="RandomFlip")]


def write_image(path, pixels):
    Path(path).parent.mkdir(exist_ok=True, parents=True)
    Image.fromarray(pixels).save(path)


def make_pixels(seed, width=13):
    return np.random.default_rng(seed).integers(0, 256, (11, width, 3), dtype=np.uint8)


def load_items(dataset, count=32):
    return [SeededItems(dataset, 0)[SampleIndex(i % len(dataset), i, i / count)] for i in range(count)]


@pytest.mark.parametrize("order", ["AB", "BA"])
def test_side_by_side_files_give_the_items_of_two_directories(order):
    for split in ("train", "test"):
        for index in range(3):
            halves = dict(A=make_pixels(index), B=make_pixels(10 + index))
            write_image(f"joined/{split}/{index}.png", np.hstack(list(halves.values())))
            for domain, pixels in halves.items():
                write_image(f"separate/{split}{domain}/{index}_{domain}.png", pixels)
    train, test = ([split + domain for domain in order] for split in ("train", "test"))
    torch.testing.assert_close(
        *(load_items(PairedImages(8, PIPELINE, root, *train)) for root in ("joined", "separate"))
    )
    for root in ("joined", "separate"):
        dataset = HeldOutImages(8, [], root, *test, max_images=2, require_target=False, paired=True)
        assert len(dataset) == len(list(dataset.targets())) == 2
        for item in dataset:
            for key, domain in zip(("source", "truth"), order, strict=True):
                expected = make_pixels(int(item["name"][0]) + 10 * (domain == "B"))
                assert np.array_equal(item[key].permute(1, 2, 0), expected)


def test_a_file_of_odd_width_is_not_a_pair():
    write_image("train/0.png", make_pixels(0, width=15))
    with pytest.warns(match="left out"), pytest.raises(UserError, match=r"0\.png' has the odd width 15"):
        PairedImages(8, PIPELINE)


def test_unpaired_data_sets_never_split_files():
    write_image("train/0.png", make_pixels(0, width=16))
    with pytest.raises(UserError, match="trainA"):
        UnpairedImages(8, PIPELINE)


@pytest.fixture
def write_unpaired_images():
    for index in range(5):
        write_image(f"trainA/{index}.png", make_pixels(index))
        write_image(f"trainB/{index}.png", make_pixels(10 + index))
        write_image(f"masks/{index}.png", make_pixels(index)[..., 0])


@pytest.mark.usefixtures("write_unpaired_images")
def test_each_item_includes_an_aligned_pair_and_is_otherwise_unchanged():
    for index in (1, 3):
        write_image(f"few/{index}.bmp", 255 - make_pixels(index))
    arguments = dict(image_size=8, pipeline=PIPELINE, late_pipeline=[], source_mask="masks")
    items, late_sources = load_items(UnpairedImages(**arguments, truth="few")), set()
    for item, expected in zip(items, load_items(UnpairedImages(**arguments)), strict=True):
        source = item.pop("paired_source")
        assert item.pop("paired_truth").equal(255 - source) and item.pop("paired_source_mask").equal(source[:1])
        assert source.shape == item["source"].shape
        torch.testing.assert_close(item, expected)
        late_sources |= {index for index in range(5) if np.array_equal(source.permute(1, 2, 0), make_pixels(index))}
    assert late_sources == {1, 3}


@pytest.mark.usefixtures("write_unpaired_images")
def test_a_misnamed_truth_is_refused():
    for name in ("1", "01"):
        write_image(f"few/{name}.png", make_pixels(0))
    with pytest.raises(UserError, match=r"no image of the same name as 'few/01\.png'.* 1 of the 2"):
        UnpairedImages(8, PIPELINE, truth="few")
