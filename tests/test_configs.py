"""Every shipped config."""

from functools import cache
from pathlib import Path

import pytest
import torch

from i2i_zoo.checkpoint.format import read_checkpoint
from i2i_zoo.checkpoint.restoring import build_method
from i2i_zoo.data.public.catalogue import PUBLIC_DATASETS
from i2i_zoo.engine.config import load_config
from i2i_zoo.engine.config_files import list_shipped_configs
from tests.helpers import check_metric, train_small

ITTR_DATASETS = ["horse2zebra", "cityscapes", "cat2dog", "selfie2anime", "face2metface", "female2cartoon"]
load_cached_config = cache(load_config)


def get_recipe(name):
    """Return the config `name` without the keys that depend on its data set."""
    return {
        key: value
        for key, value in load_cached_config(name).to_dict().items()
        if key not in ("data_root", "val_evaluator")
    }


@pytest.mark.parametrize("name", list_shipped_configs())
def test_each_config_builds_and_each_distinct_recipe_trains(data_root, name):
    cfg, names = load_cached_config(name), list_shipped_configs()
    with torch.device("meta"):
        build_method(cfg.model, skip_pretrained_download=True).check_size(cfg.image_size, cfg.image_size)
    for metric in cfg.val_evaluator.values():
        check_metric(metric)
    if (dataset := name.rpartition("_")[2]) in PUBLIC_DATASETS:
        assert cfg.data_root == f"data/{dataset}"
        assert ("drn" in cfg.val_evaluator) == (dataset == "cityscapes" and cfg.model.type != "Segmentation")
    # The segmenter needs label maps, and is trained beside its score's tests.
    if cfg.model.type != "Segmentation" and get_recipe(name) not in map(get_recipe, names[: names.index(name)]):
        overrides = dict.fromkeys(["val_evaluator.drn"] * ("drn" in cfg.val_evaluator))
        if cfg.train_dataloader.dataset.type == "PairedImages":
            # Each image is paired with itself.
            for split, directory in dict(train="trainA", val="testA").items():
                overrides |= {f"{split}_dataloader.dataset.{key}": directory for key in ("source", "target")}
        train_small(name, data_root, **overrides)
        assert read_checkpoint(Path("run/best.pth"))["meta"]["iter"] == 3


@pytest.mark.parametrize("name", ["recipes/recommended", "recipes/council"])
@pytest.mark.parametrize(
    ("device_type", "overrides", "expected"),
    [
        ("cpu", {}, (128, 4, 2000, 8, 1.3, 1.5)),
        ("cuda", {}, (256, 8, 10_000, 16, 0.875, 1.0)),
        ("cuda", {"image_size": 64}, (64, 8, 10_000, 8, 1.3, 1.5)),
    ],
)
def test_the_guided_recipes_follow_the_device_and_the_size(name, device_type, overrides, expected):
    cfg = load_config(name, overrides, device_type)
    zooms = [part.backbone.zoom for part in cfg.model.discriminator.discriminator.discriminators]
    run = cfg.image_size, cfg.train_dataloader.batch_size, cfg.train_cfg.max_iters
    assert (*run, cfg.model.generator.guide.cell_size, *zooms) == expected


@pytest.mark.parametrize("stem", ["ittr/ittr-cut", "cut/cut", "lsesim/lsesim", "cyclegan/cyclegan", "ittr/ittr-lsesim"])
def test_a_method_has_one_recipe_for_all_ittr_datasets(stem):
    for dataset in ITTR_DATASETS[1 : 3 if stem == "ittr/ittr-lsesim" else None]:
        assert get_recipe(f"{stem}_{dataset}") == get_recipe(f"{stem}_horse2zebra")


def test_each_ablation_is_a_distinct_model_with_one_recipe_for_both_datasets():
    names = [
        name for name in list_shipped_configs() if name.startswith("ittr/ablations") and name.endswith("horse2zebra")
    ]
    assert len({str(load_cached_config(name).model) for name in [*names, "ittr/ittr-cut_horse2zebra"]}) == 10
    assert all(get_recipe(name) == get_recipe(name.replace("horse2zebra", "cityscapes")) for name in names)
