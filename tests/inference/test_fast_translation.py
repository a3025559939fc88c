import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters

from i2i_zoo import Translator
from i2i_zoo.models import ITTRGenerator
from i2i_zoo.runtime import compilation
from tests.helpers import make_test_image, needs_compiler


@pytest.mark.slow
@needs_compiler
def test_the_fast_path_gives_the_same_images_and_compiles_once_for_all_sizes(trained_run):
    torch.compiler.reset()
    counters.clear()
    plain, fast = (Translator.from_checkpoint(trained_run, "native", fast=fast) for fast in (False, True))
    graph_counts = []
    for size in [(80, 80), (97, 64), (72, 120)]:
        image = np.array(make_test_image(*size))
        assert abs(fast(image).astype(float) - plain(image)).mean() < 1.5
        graph_counts.append(counters["stats"]["unique_graphs"])
    assert 0 < graph_counts[0] == graph_counts[-1]


@pytest.mark.parametrize(("fast", "count", "is_compiled"), [(None, 1, False), (None, 1000, True), (False, 1000, False)])
def test_only_a_long_job_takes_the_fast_path_and_the_callers_generator_is_unchanged(
    monkeypatch, fast, count, is_compiled
):
    monkeypatch.setattr(compilation, "get_compiler_error", lambda device: None)
    generator = ITTRGenerator()
    translator = Translator(generator, size=256, fast=fast)
    translator.prepare_for_images(4000, 3000, count)
    assert (translator.members[0].stem._compiled_call_impl is not None) == is_compiled
    assert generator.stem._compiled_call_impl is None
