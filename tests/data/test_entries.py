"""Aligned entries: true translations and label masks that share the source image's random transforms."""

import random
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from mmcv.transforms import BaseTransform
from PIL import Image, ImageCms

from i2i_zoo.data import HeldOutImages, PairedImages, Pipeline, RandomFlip, UnpairedImages
from i2i_zoo.data.domains import MaskDomain
from i2i_zoo.data.images import ImageError
from i2i_zoo.data.loading import build_loader, collate_items
from i2i_zoo.errors import UserError

LABELS = np.array([0, 3, 200, 255], np.uint8)


class QuarterTurns(BaseTransform):
    """The manual's example."""

    def transform(self, results):
        return {**results, "img": np.rot90(results["img"], np.random.randint(4))}


class RandomRoll(RandomFlip):
    """Overrides `transform`, and draws from the other two global generators."""

    def transform(self, results):
        return {**results, "img": np.roll(results["img"], (random.randrange(9), int(torch.randint(9, ()))), (0, 1))}


class Invert(BaseTransform):
    def transform(self, results):
        return {**results, "img": ~results["img"]}


class DeclaredInvert(Invert):
    is_geometric = False


class BilinearZoom(BaseTransform):
    def transform(self, results):
        return {**results, "img": cv2.resize(results["img"], None, fx=1.5, fy=1.5)}


CROP, FLIP = dict(type="RandomCrop"), dict(type="RandomFlip")
EXACT_TRANSFORMS = [CROP, FLIP, dict(type=QuarterTurns), dict(type=RandomRoll), dict(type="Pad", size=(50, 50))]
INTERPOLATING_TRANSFORMS = [
    dict(type="Resize", ratio=2.3),
    dict(type="ResizeShortSide", ratio=1.4),
    dict(type="RandomAffine", degrees=40, shift=0.2),
    dict(type="RandomPerspective", prob=1),
]


def make_labels(seed):
    """(36, 48) labels in blocks of 12 pixels."""
    return np.random.default_rng(seed).choice(LABELS, (3, 4)).repeat(12, 0).repeat(12, 1)


@pytest.fixture(scope="module")
def labelled_root(tmp_path_factory):
    """Directories in which each source image, its truth and its mask hold the same values."""
    root = tmp_path_factory.mktemp("labelled")
    for directory, suffix in dict(trainA="png", trainB="png", trainTruth="bmp", masks="tif").items():
        (root / directory).mkdir()
        for index in range(3):
            Image.fromarray(make_labels(index)).save(root / directory / f"{index}.{suffix}")
    return root


def load_batches(dataset, **kwargs):
    loader = build_loader(dataset, 2, seed=0, **{"num_workers": 0, **kwargs})
    loader.batch_sampler.stop = 4
    return list(loader)


@pytest.mark.parametrize("seed", range(6))
def test_truth_and_mask_follow_the_source_without_changing_the_batch(labelled_root, seed):
    pipeline = [*np.random.default_rng(seed).permutation(EXACT_TRANSFORMS), CROP]
    kwargs = dict(image_size=30, pipeline=pipeline, data_root=labelled_root, channels=[3, 1])
    batches = load_batches(UnpairedImages(**kwargs, truth="trainTruth", source_mask="masks"), cache_gb=seed % 2)
    for batch, expected in zip(batches, load_batches(UnpairedImages(**kwargs)), strict=True):
        assert expected.keys() == {"source", "target"}
        expected["truth"] = expected["source_mask"] = expected["source"][:, :1]
        torch.testing.assert_close(batch, expected, rtol=0, atol=0)


@pytest.mark.parametrize("transform", INTERPOLATING_TRANSFORMS)
@pytest.mark.parametrize("channels", [1, 5])
def test_masks_stay_aligned_and_gain_no_labels_under_interpolation(transform, channels):
    labels = make_labels(0)
    item = Pipeline([transform], 30).transform_entries(dict(source=np.dstack([labels] * channels), source_mask=labels))
    assert item["source_mask"].dtype == torch.uint8 and len(item["source"]) == channels
    assert {*item["source_mask"].unique().tolist()} == {*labels.flat}
    assert ((item["source"].int() - item["source_mask"]).abs() > 128).float().mean() < 0.02


@pytest.mark.parametrize(
    "transform",
    [
        dict(type="ColorJitter", brightness=0.9, hue=0.4),
        dict(type="RandomGrayscale", prob=1),
        dict(type=DeclaredInvert),
    ],
)
def test_color_transforms_change_both_images_alike_and_skip_the_mask(transform):
    image = np.dstack([make_labels(seed) for seed in range(3)])
    entries = dict(source=image, truth=image, gray=image[..., 0], source_mask=image[..., 0])
    item = Pipeline([transform], 30).transform_entries(entries)
    assert item["source"].equal(item["truth"]) and not np.array_equal(item["source"].permute(1, 2, 0), image)
    assert np.array_equal(item["source_mask"][0], image[..., 0]) and len(item["gray"]) == 1


@pytest.mark.parametrize("transform", [Invert, BilinearZoom])
def test_an_undeclared_transform_that_would_corrupt_labels_is_rejected(transform):
    binary_mask = 255 * (make_labels(0) > 100).astype(np.uint8)
    with pytest.raises(UserError, match=f"{transform.__name__} changes pixel values.*is_geometric"):
        Pipeline([dict(type=transform)], 30).transform_entries(dict(source=binary_mask, source_mask=binary_mask))


def test_pairs_share_transforms_without_seeding_the_global_generators(labelled_root, monkeypatch):
    for module, name in ((np.random, "seed"), (random, "seed"), (torch, "manual_seed")):
        monkeypatch.delattr(module, name)
    pairs = PairedImages(30, EXACT_TRANSFORMS, labelled_root, "trainA", "trainTruth", source_mask="masks")
    items = [pairs[0] for _ in range(8)]
    assert all(item["source"].equal(item["target"]) and item["source"][:1].equal(item["source_mask"]) for item in items)
    assert len({item["source"].numpy().tobytes() for item in items}) > 4


def test_held_out_truth_shares_random_transforms(labelled_root):
    dataset = HeldOutImages(30, EXACT_TRANSFORMS, labelled_root, "trainA", "trainB", "trainTruth")
    assert all(item["source"].equal(item["truth"]) for item in dataset)


def test_a_missing_mismatched_or_lossy_mask_fails_at_construction(labelled_root):
    def build_dataset():
        return UnpairedImages(30, [], data_root=labelled_root, source_mask=str(Path("masks").resolve()))

    Path("masks").mkdir()
    Image.new("L", (5, 4)).save("masks/0.png")
    with pytest.raises(UserError, match=r"no image of the same name as '1\.png'"):
        build_dataset()
    for index in (1, 2):
        Image.new("L", (48, 36)).save(f"masks/{index}.jpg")
    with pytest.raises(UserError, match=r"\(48x36\) differs in size from its source_mask .* \(5x4\)"):
        build_dataset()
    Path("masks/0.png").write_bytes(b"")
    with pytest.warns(match="left out"), pytest.raises(UserError, match=r"2\.jpg.*lossless"):
        build_dataset()


def test_mask_files_give_their_stored_labels():
    labels = make_labels(0)
    gray = Image.fromarray(labels)
    color_palette, gray_palette = gray.copy(), Image.fromarray(255 - labels)
    color_palette.putpalette(np.random.default_rng(0).bytes(768))
    gray_palette.putpalette(np.arange(255, -1, -1).repeat(3).tolist())
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for image in (gray, gray.convert("RGB"), Image.fromarray(labels.astype(np.uint16)), color_palette, gray_palette):
        image.save("mask.png", icc_profile=profile)
        mask = MaskDomain(Path()).read_pixels(0)
        assert mask.dtype == np.uint8 and np.array_equal(mask, labels[..., None])
    for image in (color_palette.convert("RGB"), Image.fromarray(labels.astype(np.uint16) + 1), gray.convert("LA")):
        if image.mode == "LA":
            image.putalpha(gray)
        image.save("mask.png")
        with pytest.raises(ImageError, match="a mask must"):
            MaskDomain(Path()).read_pixels(0)


def test_collate_keeps_every_entry_and_validates_masks():
    image = torch.zeros(3, 4, 6, dtype=torch.uint8)
    item = dict(source=image, target=image, source_mask=image[:1], label=2)
    batch = collate_items([item, item])
    assert batch["source_mask"].shape == (2, 1, 4, 6) and batch["label"].tolist() == [2, 2]
    for mask in (image[0], image[:1].float(), image[:1, :2], image[:1].to(torch.uint16)):
        with pytest.raises(UserError, match=r"source_mask must be a uint8 tensor of shape \(1, 4, 6\)"):
            collate_items([{**item, "source_mask": mask}])
    with pytest.raises(UserError, match="same keys"):
        collate_items([item, dict(source=image, target=image)])
