"""The cache of real features gives the values that the network would compute."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import timm
import torch

from i2i_zoo.evaluation import BackboneDistance, feature_cache, score_directory
from i2i_zoo.evaluation.feature_cache import FeatureCache, get_cache_path
from tests.helpers import make_image_directories, make_test_image

BACKBONE = "test_resnet.r160_in1k"
FRECHET = f"frechet_{BACKBONE}"


@pytest.fixture
def score_and_count(monkeypatch, tmp_path):
    """A function that returns the score, and the number of real images for which the network ran."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    make_image_directories(tmp_path, outputs=2, real=3)
    torch.save(timm.create_model(BACKBONE).state_dict(), "backbone.pth")
    heights, features = [], BackboneDistance.features

    def record_features(self, images):
        heights.extend([images.shape[2]] * len(images))
        return features(self, images)

    def score(**kwargs):
        heights.clear()
        options = {f"{FRECHET}.weights": "backbone.pth"}
        value = score_directory("outputs", "real", metrics=[FRECHET], options=options, **kwargs)[FRECHET]
        # The probe is taller than the files.
        return value, sum(height < 100 for height in heights) - 2

    monkeypatch.setattr(BackboneDistance, "features", record_features)
    return score


def test_cached_features_give_the_same_score(score_and_count):
    expected, _ = score_and_count(cache=False)
    assert not get_cache_path().exists()
    assert [score_and_count(), score_and_count()] == [(expected, 3), (expected, 0)]


@pytest.mark.parametrize(("change", "expected_count"), [("image", 1), ("weights", 3), ("code", 3)])
def test_a_change_is_never_served_from_the_cache(score_and_count, monkeypatch, change, expected_count):
    original, _ = score_and_count()
    if change == "image":
        status = Path("real/0.png").stat()
        make_test_image(20, 27, 9).save("real/0.png")
        os.utime("real/0.png", ns=(status.st_atime_ns, status.st_mtime_ns))
    elif change == "weights":
        torch.save(timm.create_model(BACKBONE).state_dict(), "backbone.pth")
    else:
        resize = BackboneDistance.resize_to_rgb
        monkeypatch.setattr(BackboneDistance, "resize_to_rgb", lambda *args: resize(*args) ** 2)
    expected, _ = score_and_count(cache=False)
    assert expected != original and score_and_count() == (expected, expected_count)


def test_a_damaged_cache_changes_no_score(score_and_count):
    expected, _ = score_and_count()
    with closing(sqlite3.connect(get_cache_path())) as database, database:
        database.execute("UPDATE features SET data = zeroblob(length(data)) WHERE rowid = 1")
    assert score_and_count() == (expected, 1)
    get_cache_path().write_text("not a database" * 100)
    with pytest.warns(UserWarning, match="safe to delete") as caught:
        assert score_and_count() == (expected, 3)
    assert len(caught) == 1


def test_the_oldest_entries_are_evicted(monkeypatch):
    monkeypatch.setattr(feature_cache, "MAX_ENTRY_COUNT", 4)
    cache, images = FeatureCache(Path("cache.sqlite")), torch.arange(1, 7, dtype=torch.uint8).view(6, 1, 1, 1)
    cache.get_features(images, b"", lambda x: x.flatten(1).float())
    assert cache.get_features(images, b"", lambda x: -x.flatten(1).float())[:, 0].tolist() == [-1, -2, 3, 4, 5, 6]
