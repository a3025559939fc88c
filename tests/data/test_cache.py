"""The cache of decoded training images, and the dtypes that a pipeline may return."""

import numpy as np
import pytest
import torch
from mmcv.transforms import BaseTransform

from i2i_zoo.data import Pipeline, UnpairedImages, domains
from i2i_zoo.data.loading import build_loader, collate_items, preload_images
from i2i_zoo.engine.config import load_config
from i2i_zoo.errors import UserError
from tests.helpers import make_test_image


class InvertInPlace(BaseTransform):
    def transform(self, results):
        np.invert(results["img"], out=results["img"])
        return results


CROP, FLIP = dict(type="RandomCrop"), dict(type="RandomFlip")
TRANSFORMS = [
    dict(type="Resize", ratio=1.2),
    dict(type="ResizeShortSide"),
    dict(type="RandomGrayscale", prob=0.5),
    dict(type=InvertInPlace),
    FLIP,
]


def create_loader(data_root, pipeline, step_count=12, **kwargs):
    loader = build_loader(UnpairedImages(10, pipeline, "no_jitter", data_root=data_root), 2, seed=0, **kwargs)
    loader.batch_sampler.stop = step_count
    return loader


@pytest.mark.parametrize("seed", range(8))
def test_batches_are_the_same_with_and_without_the_cache_and_after_resuming(data_root, seed):
    generator = np.random.default_rng(seed)
    pipeline = [*generator.permutation(TRANSFORMS)[: generator.integers(1, 4)], CROP, FLIP]
    expected = list(create_loader(data_root, pipeline, cache_gb=0, num_workers=0))
    torch.testing.assert_close(list(create_loader(data_root, pipeline, num_workers=0)), expected, rtol=0, atol=0)
    resumed = create_loader(data_root, pipeline, num_workers=seed % 2)
    resumed.batch_sampler.start = 5
    preload_images(resumed, is_cancelled=bool)
    torch.testing.assert_close(list(resumed), expected[5:], rtol=0, atol=0)


def test_cached_images_are_not_read_again_and_need_no_workers(data_root, monkeypatch):
    loader = create_loader(data_root, [TRANSFORMS[0], CROP, FLIP])
    preload_images(loader, is_cancelled=bool)
    monkeypatch.delattr(domains, "open_raster")
    assert loader.num_workers == 0 and len(list(loader)) == 12


def test_images_that_do_not_fit_get_workers_and_no_memory(data_root):
    # Eight images, at 12x12 and at 10x10 pixels.
    required_gb = 8 * 3 * (144 + 100) / 1e9
    for cache_gb, image_count in ((required_gb * 1.01, 16), (required_gb * 0.99, 0)):
        loader = create_loader(data_root, [TRANSFORMS[0], CROP], cache_gb=cache_gb)
        preload_images(loader, is_cancelled=bool)
        assert sum(len(cache.entries) for cache in loader.dataset.dataset.caches) == image_count
        assert (loader.num_workers == 0) == bool(image_count)


@pytest.mark.parametrize(
    "pipeline", [[CROP], [dict(type="Resize", ratio=2), CROP], [dict(type="ResizeShortSide"), CROP]]
)
def test_a_pipeline_that_overrides_the_cut_default_keeps_its_scale_throughout(data_root, pipeline):
    loader_cfg = load_config("cut/cut_horse2zebra", {"train_dataloader.dataset.pipeline": pipeline}).train_dataloader
    dataset, items = UnpairedImages(10, pipeline, loader_cfg.dataset.late_pipeline, data_root=data_root), []
    for dataset.progress in (0.0, 0.9):
        np.random.seed(0)
        items.append(dataset[0])
    torch.testing.assert_close(*items, rtol=0, atol=0)


def test_float_images_are_rejected_with_the_name_of_the_transform():
    normalize = dict(type="Normalize", mean=[127.5] * 3, std=[127.5] * 3)
    with pytest.raises(UserError, match="Normalize makes float32"):
        Pipeline([normalize, FLIP], 8)(np.array(make_test_image(8, 8)))
    with pytest.raises(UserError, match="uint8 or uint16 images, not float32"):
        collate_items([dict(source=torch.rand(3, 4, 4), target=torch.rand(3, 4, 4))])
