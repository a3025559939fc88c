"""Batches and worker threads change the speed of a translation, and nothing else."""

import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from i2i_zoo import Translator
from i2i_zoo.data.images import write_image
from i2i_zoo.inference import directories
from i2i_zoo.inference.directories import translate_files
from i2i_zoo.inference.planning import plan_outputs
from i2i_zoo.inference.precision import disable_tf32
from i2i_zoo.models import ResNetGenerator
from i2i_zoo.utils import parallel
from i2i_zoo.utils.parallel import group_into_batches, map_in_threads
from tests.helpers import make_test_image, read_image


def record_batch_sizes(translator):
    batch_sizes = []
    for member in translator.members:
        next(member.children()).register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    return batch_sizes


@pytest.mark.parametrize("size", ["native", 16])
def test_a_directory_of_mixed_images_equals_single_translations(council_run, size):
    rng = np.random.default_rng(0)
    for index in range(14):
        pixels = np.array(make_test_image(*[(20, 12), (40, 24), (13, 17)][rng.integers(3)], index))
        pixels = np.dstack([pixels, pixels[..., :1]]) if index % 4 == 0 else pixels
        write_image(pixels.astype(np.uint16) * 257 if index % 5 == 0 else pixels, Path(f"in/{index}.png"))
    translator, plan = Translator.from_checkpoint(council_run, size), plan_outputs(Path("in"), Path("out"), samples=4)
    assert translate_files(translator, plan, seed=2) == []
    for path, outputs in plan.items():
        for seed, output in enumerate(outputs, 2):
            expected = translator(read_image(path), seed)
            np.testing.assert_allclose(read_image(output), expected, atol=1 if expected.dtype == np.uint8 else 8)


def test_a_list_is_batched_by_working_size_and_keeps_its_order():
    translator = Translator(ResNetGenerator(width=4, num_blocks=1, init=None))
    images = [np.array(make_test_image(16 + 4 * (seed % 2), 16, seed)) for seed in range(7)]
    expected, batch_sizes = list(map(translator, images)), record_batch_sizes(translator)
    for output, single in zip(translator(images), expected, strict=True):
        np.testing.assert_allclose(output, single, atol=1)
    assert batch_sizes == [4, 3]
    assert translator([]) == []


def test_a_norm_over_the_batch_never_mixes_images():
    norm_cfg = dict(type="BN", track_running_stats=False)
    translator = Translator(ResNetGenerator(width=4, num_blocks=1, init=None, norm_cfg=norm_cfg))
    images = np.stack([make_test_image(16, 16, seed) for seed in range(3)])
    assert np.array_equal(translator(images), list(map(translator, images)))


def test_a_failed_write_stops_the_job_and_its_threads(trained_run, monkeypatch):
    def fail_to_write(*args):
        raise OSError("disk full")

    Path("in").mkdir()
    for index in range(5):
        Image.new("RGB", (8, 8)).save(f"in/{index}.png")
    monkeypatch.setattr(directories, "write_translation", fail_to_write)
    with pytest.raises(OSError, match="disk full"):
        translate_files(Translator.from_checkpoint(trained_run), plan_outputs(Path("in"), Path("out")))
    assert not [thread for thread in threading.enumerate() if thread.name.startswith(parallel.THREAD_NAME)]


@pytest.mark.parametrize(
    ("byte_count", "max_pending"), [(1, parallel.MAX_PENDING_ITEMS), (parallel.MAX_PENDING_BYTES // 3, 4)]
)
def test_threads_prefetch_a_bounded_number_of_items(byte_count, max_pending):
    submitted = []
    items = (submitted.append(index) or index for index in range(1000))
    for index, result in enumerate(map_in_threads(lambda item: 2 * item, items, lambda _: byte_count)):
        assert result == 2 * index and len(submitted) - index <= max_pending
    assert index == 999


def test_threads_run_concurrently(monkeypatch):
    monkeypatch.setattr(parallel, "count_threads", lambda: 3)
    barrier = threading.Barrier(3, timeout=60)
    # The first item runs alone, since the size of a result is not yet known.
    assert sorted(map_in_threads(lambda index: barrier.wait() if index else -1, range(4), lambda _: 1)) == [-1, 0, 1, 2]


@pytest.mark.parametrize("key_count", [1, 7, 500])
def test_batches_contain_every_item_once_and_few_items_are_pending(key_count):
    keys, received, consumed = np.random.default_rng(key_count).integers(key_count, size=2000), [], []
    items = (consumed.append(index) or index for index in range(len(keys)))
    for batch in group_into_batches(items, keys.__getitem__, lambda _: 8, lambda _: 1):
        assert len(set(keys[batch])) == 1 and len(batch) <= 8
        assert len(consumed) - len(received) <= parallel.MAX_PENDING_ITEMS + 1
        received += batch
    assert sorted(received) == list(range(len(keys)))


def test_tf32_is_off_for_a_plain_translation_and_restored_after_an_error():
    backends = torch.backends.cudnn.conv, torch.backends.cuda.matmul
    initial_precisions = [backend.fp32_precision for backend in backends]
    with pytest.raises(ZeroDivisionError), disable_tf32(torch.device("cuda")):
        assert [backend.fp32_precision for backend in backends] == ["ieee", "ieee"]
        raise ZeroDivisionError
    assert [backend.fp32_precision for backend in backends] == initial_precisions and torch.backends.cudnn.allow_tf32
