"""Channel counts other than 1 and 3."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Dataset

from i2i_zoo.checkpoint.format import open_checkpoint
from i2i_zoo.checkpoint.restoring import restore_generators
from i2i_zoo.data import Pipeline
from i2i_zoo.engine import runs
from i2i_zoo.errors import UserError
from i2i_zoo.evaluation.reports import convert_to_array
from i2i_zoo.registry import DATASETS
from i2i_zoo.structures.domains import create_domain_specs
from tests.helpers import METHODS, train_small


@DATASETS.register_module(force=True)
class RandomBands(Dataset):
    """Serves as both the training and the held-out data set."""

    def __init__(self, image_size, channels):
        self.domain_specs = create_domain_specs(channels, white_level=4095)
        self.pipeline = Pipeline([dict(type="Resize"), dict(type="RandomFlip")], image_size)

    def __len__(self):
        return 3

    def __getitem__(self, index):
        generator = np.random.default_rng(index)
        images = (generator.integers(256, size=(9, 7, spec.channels), dtype=np.uint8) for spec in self.domain_specs)
        source, target = map(self.pipeline, images)
        return dict(source=source, target=target, truth=target, name=f"{index}.png")

    def targets(self):
        return (self[index]["target"] for index in range(len(self)))


@pytest.mark.parametrize(
    ("method", "channels"),
    [("cut", [5, 5]), ("cyclegan", [4, 4]), ("council", [2, 5]), ("lsesim", [5, 3]), ("recipe", [5, 5])],
)
def test_any_channel_count_trains_validates_and_writes_samples(data_root, method, channels):
    overrides = {f"{split}_dataloader.dataset": dict(_delete_=True, type="RandomBands") for split in ("train", "val")}
    overrides |= {"model.channels": channels, "val_evaluator.mae": dict(type="PairedError")}
    train_small({**METHODS, "recipe": "recipes/recommended"}[method], data_root, **overrides)
    checkpoint = open_checkpoint("run/best.pth")[1]
    assert checkpoint["meta"]["images"]["white_level"] == [4095, 4095]
    assert np.isfinite([checkpoint["meta"]["scores"][name] for name in ("swd", "edge_correlation", "mae")]).all()
    assert restore_generators(checkpoint)(torch.zeros(1, channels[0], 16, 16)).shape == (1, channels[1], 16, 16)
    assert Image.open(Path("run/samples/iter_3.png")).mode == "RGB"


def test_a_fourth_channel_is_not_treated_as_alpha():
    image = np.full((6, 6, 4), (10, 90, 170, 0), np.uint8)
    resized = Pipeline([dict(type="Resize")], 4)(image)
    assert resized[:, 0, 0].tolist() == [10, 90, 170, 0]
    assert convert_to_array(resized)[0, 0].tolist() == [50, 130, 85]


def test_pictures_are_refused_and_color_transforms_are_skipped_for_other_counts(tiny_config):
    with pytest.raises(UserError, match=r"trainA/.*it has 3 bands, but --channels is 5"):
        runs.train(tiny_config, {"model.channels": 5})
    pixels = np.arange(80, dtype=np.uint8).reshape(4, 4, 5)
    assert np.array_equal(Pipeline([dict(type="RandomGrayscale", prob=1)], 4)(pixels).permute(1, 2, 0), pixels)
