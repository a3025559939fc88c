"""The data sets of image directories, their pipelines and their sampler."""

import itertools
from types import SimpleNamespace

import mmcv
import numpy as np
import pytest
from mmengine.config import Config
from PIL import Image
from torchvision import transforms

from i2i_zoo.checkpoint.preprocessing import describe_images
from i2i_zoo.data import HeldOutImages, Pipeline, UnpairedImages
from i2i_zoo.data.loading import StepSampler, build_loader
from i2i_zoo.engine.config import load_config
from i2i_zoo.errors import UserError
from i2i_zoo.registry import DATASETS
from tests.helpers import make_image_directories, make_test_image


def test_the_papers_pipeline_gives_crops_of_286_and_then_uncropped_images(tmp_path):
    make_image_directories(tmp_path, trainA=1, trainB=1)
    dataset_cfg = load_config("ittr/ittr-cut_horse2zebra").train_dataloader.dataset
    loader = build_loader(
        UnpairedImages(256, dataset_cfg.pipeline, dataset_cfg.late_pipeline, data_root=tmp_path), seed=0
    )
    loader.batch_sampler.stop = 12
    original, crops = Image.open(tmp_path / "trainA/0.png"), []
    for step, batch in enumerate(loader):
        side = 286 if step < 6 else 256
        full = np.array(original.resize((side, side), Image.Resampling.BICUBIC))
        item = batch["source"][0].permute(1, 2, 0).numpy()
        candidates = [(y, x, flip) for y in range(side - 255) for x in range(side - 255) for flip in (1, -1)]
        crops.append(next(p for p in candidates if np.array_equal(full[p[0] :, p[1] :][:256, :256][:, :: p[2]], item)))
    assert len(set(crops[:6])) == 6
    assert set(crops[6:]) == {(0, 0, 1), (0, 0, -1)}


def test_a_small_image_is_reflected_up_to_the_crop():
    item = Pipeline([dict(type="RandomCrop")], 5)(np.array([[[1], [2]]], dtype=np.uint8))
    assert item[0].tolist() == [[1, 2, 2, 1, 1]] * 5


@pytest.mark.parametrize("keep_ratio", [False, True])
def test_an_mmcv_resize_is_recorded_if_square_and_reported_otherwise(keep_ratio):
    pipeline, notes = Pipeline([dict(type=mmcv.Resize, scale=(20, 20), keep_ratio=keep_ratio)], 16), []
    images = describe_images(Config(dict(image_size=16)), SimpleNamespace(pipeline=pipeline), notes)
    assert (images["resize"], images["size"]) == ((None, None) if keep_ratio else ("square", 20))
    assert any("--size" in note for note in notes) == keep_ratio


def test_mmcv_transforms_work_in_a_pipeline():
    image = np.array(make_test_image(9, 7))
    item = Pipeline([dict(type="Pad", size=(11, 8))], 0)(image)
    assert np.array_equal(item.permute(1, 2, 0), np.pad(image, [(0, 1), (0, 2), (0, 0)]))


@pytest.mark.parametrize("size", [(178, 218), (51, 20), (16, 16), (5, 9)])
def test_councils_test_pipeline_equals_torchvisions(size):
    pipeline = load_config("council_gan/council_glasses").val_dataloader.dataset.pipeline
    expected = transforms.CenterCrop(16)(transforms.Resize(16)(make_test_image(*size)))
    assert np.array_equal(Pipeline(pipeline, 16)(np.array(make_test_image(*size))).permute(1, 2, 0), expected)


@pytest.mark.parametrize("channels", [1, 3])
def test_the_anime_augmentation_stops_for_the_last_100_000_steps(tmp_path, channels):
    cfg = load_config("council_gan/council-paper_selfie2anime")
    for directory in ("trainA", "trainB"):
        (tmp_path / directory).mkdir()
        make_test_image(16, 16).save(tmp_path / directory / "a.png")
    dataset = DATASETS.build(
        cfg.train_dataloader.dataset, optional_kwargs=dict(data_root=str(tmp_path), image_size=16, channels=channels)
    )
    loader = build_loader(dataset, seed=0)
    loader.batch_sampler.start, loader.batch_sampler.stop = 899_995, cfg.train_cfg.max_iters
    items = [batch["source"][0].permute(1, 2, 0) for batch in itertools.islice(loader, 10)]
    assert [np.array_equal(item, dataset.source.read_pixels(0)) for item in items] == [False] * 5 + [True] * 5


@pytest.mark.parametrize("seed", range(10))
def test_ranks_partition_each_epoch_exactly(seed):
    size, batch, ranks = np.random.default_rng(seed).integers(1, [12, 5, 4]).tolist()
    indices = []
    for rank in range(ranks):
        sampler = StepSampler(size, batch, seed)
        sampler.rank, sampler.world_size, sampler.stop = rank, ranks, 2 * size
        full = list(sampler)
        sampler.start = size
        assert list(sampler) == full[size:]
        indices += [index for each in full for index in each]
    epochs = np.reshape([index.item for index in sorted(indices, key=lambda index: index.serial)], (-1, size))
    assert (np.sort(epochs) == np.arange(size)).all()


def test_a_corrupt_training_image_is_reported_and_skipped(tmp_path):
    make_image_directories(tmp_path, trainA=2, trainB=1)
    (tmp_path / "trainA/0.png").write_bytes(b"")
    with pytest.warns(UserWarning, match=r"0\.png"):
        dataset = UnpairedImages(8, [], data_root=tmp_path)
        assert dataset[0]["source"].equal(dataset[1]["source"])


def test_a_sample_of_held_out_images_is_fixed_and_the_rest_are_never_read(tmp_path):
    make_image_directories(tmp_path, testA=9, testB=2)
    first = [item["name"] for item in HeldOutImages(8, data_root=tmp_path, max_images=4)]
    assert len(set(first)) == 4
    for path in (tmp_path / "testA").iterdir():
        if path.name not in first:
            path.write_bytes(b"")
    dataset = HeldOutImages(8, data_root=tmp_path, max_images=4)
    assert [item["name"] for item in dataset] == first
    assert (dataset.omitted_count, dataset.source.unreadable, len(list(dataset.targets()))) == (5, set(), 2)


def test_truth_is_matched_by_name(tmp_path):
    make_image_directories(tmp_path, testA=2, testB=1, truth=2)
    (tmp_path / "truth/0.png").rename(tmp_path / "truth/0.jpg")
    make_test_image(5, 5).save(tmp_path / "truth/0-extra.png")
    assert np.array_equal(
        HeldOutImages(8, data_root=tmp_path)[0]["truth"].permute(1, 2, 0), Image.open(tmp_path / "truth/0.jpg")
    )
    (tmp_path / "truth/1.png").unlink()
    with pytest.raises(UserError, match=r"1\.png"):
        HeldOutImages(8, data_root=tmp_path)
