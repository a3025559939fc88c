"""The table of docs/model-zoo.md."""

import re
from functools import cache

import pytest
import torch

from i2i_zoo.analysis.catalogue import list_components
from i2i_zoo.analysis.cost import count_parameters
from i2i_zoo.checkpoint.restoring import build_method
from i2i_zoo.engine.config import load_config
from tests.helpers import ROOT

PAGE = (ROOT / "docs/model-zoo.md").read_text(encoding="utf-8")
ROWS = re.findall(r"^\| \[.*?\]\(\.\./configs/(\w+)/README\.md.*?\| `(.+?)` \| ([\d.]+) M \|", PAGE, re.M)
load_cached_config = cache(load_config)


@pytest.mark.parametrize(("directory", "config", "millions"), ROWS)
def test_a_row_has_the_page_and_the_parameter_count_of_its_config(directory, config, millions):
    with torch.device("meta"):
        method = build_method(load_cached_config(config).model, skip_pretrained_download=True)
    assert config.startswith(f"{directory}/")
    assert f"{count_parameters(method.generator) / 1e6:.2f}" == millions


def test_every_row_is_parsed_and_every_translation_method_has_one():
    assert len(ROWS) == PAGE.count("\n| [")
    methods = {name for name, cls in list_components()["methods"].items() if cls.__module__.startswith("i2i_zoo.")}
    assert methods - {load_cached_config(config).model.type for _, config, _ in ROWS} == {"Segmentation"}


def test_our_scores_are_those_of_the_pages_that_the_column_cites():
    scores = re.findall(r"^\| \[.* ([\d.]+) \|$", PAGE, re.M)
    (legend,) = re.findall(r"^\| Ours.*", PAGE, re.M)
    sources = "".join((ROOT / "docs" / path).read_text("utf-8") for path in re.findall(r"\]\((.+?\.md)", legend))
    assert scores and set(scores) <= set(re.findall(r"\d+(?:\.\d+)?", sources))
