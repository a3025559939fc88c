"""Replayed translations, with a CPU fake of CUDA graphs."""

import random

import numpy as np
import pytest

from i2i_zoo import Translator
from i2i_zoo.inference.batching import BATCH_PIXELS
from i2i_zoo.models import ResNetGenerator
from i2i_zoo.runtime.cuda_graphs import CAPTURE_FUNCTIONS
from tests.helpers import make_test_image, perturb_weights
from tests.runtime.tape import Tape


@pytest.fixture(autouse=True)
def use_fake_cuda_graphs(monkeypatch):
    monkeypatch.setitem(CAPTURE_FUNCTIONS, "cpu", Tape.record)
    monkeypatch.setattr(Tape, "replays", 0)


def test_replays_follow_the_image_its_size_the_member_the_seed_and_the_mask(council_run):
    plain, replayed = (Translator.from_checkpoint(council_run, "native", fast=fast) for fast in (False, None))
    for translator in (plain, replayed):
        translator.prepare_for_images(16, 16, 100)
    for seed in range(30):
        image = np.array(make_test_image(16, 16 + 4 * (seed % 2), seed))
        assert np.array_equal(replayed(image, seed), plain(image, seed))
        assert np.array_equal(replayed.mask(image, seed), plain.mask(image, seed))
    # Of 12 kinds of call, 8 are captured, each after three of its five calls.
    assert Tape.replays == 16


def test_single_images_and_tiles_are_not_replayed(trained_run):
    single, tiled = (Translator.from_checkpoint(trained_run, "native", tile) for tile in (None, 32))
    tiled.prepare_for_images(48, 48, 100)
    for translator in (single, tiled):
        translator([make_test_image(48, 48)] * 5)
    assert Tape.replays == 0


@pytest.mark.parametrize(
    ("transform", "reason"),
    [(lambda x: x * float(x.max()), "capture failed"), (lambda x: x + 0 * random.random(), "on the CPU")],
)
def test_a_generator_that_cannot_be_captured_runs_eagerly_with_a_warning(transform, reason):
    generator = perturb_weights(ResNetGenerator(width=4, num_blocks=1))
    generator.stem.register_forward_pre_hook(lambda layer, inputs: transform(*inputs))
    translator, images = Translator(generator), [np.array(make_test_image(16, 16, seed)) for seed in range(6)]
    expected = list(map(translator, images))
    translator.prepare_for_images(16, 16, 100)
    with pytest.warns(UserWarning, match=reason) as warning_records:
        assert np.array_equal(list(map(translator, images)), expected)
    assert len(warning_records) == 1 and Tape.replays == 0


def test_full_batches_are_captured_once_and_partial_batches_never(council_run, monkeypatch):
    monkeypatch.setitem(BATCH_PIXELS, "cpu", 4 * 16 * 16)
    plain, replayed = (Translator.from_checkpoint(council_run, "native", fast=fast) for fast in (False, None))
    replayed.prepare_for_images(16, 16, 100)
    for seed in range(8):
        images = np.stack([make_test_image(16, 16, 10 * seed + index) for index in range(6 + seed % 2)])
        assert np.array_equal(replayed(images, seed, member=0), plain(images, seed, member=0))
    assert [slots[0].shape[0] for slots, _, _ in replayed._replays.cache.graphs.values()] == [4]
    assert Tape.replays == 5
