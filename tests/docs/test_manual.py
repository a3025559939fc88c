"""The commands and code of the README, the manual and the configs' pages."""

import sys

import pytest

from i2i_zoo import registry
from i2i_zoo.analysis import sweep_execution
from i2i_zoo.engine import runs
from i2i_zoo.errors import UserError
from tests.docs.examples import PageRunner, list_code_blocks, list_pages, load_tiny_config, split_commands

SLOW_PAGES = "docs/deploying.md", "docs/your-images.md", "configs/recipes/README.md"


@pytest.fixture
def page_runner(data_root, trained_run, monkeypatch):
    for module in (runs.training, runs.testing):
        monkeypatch.setattr(module, "load_config", load_tiny_config)
    # A sweep's processes would not have these patches.
    monkeypatch.setattr(sweep_execution, "train_locally", lambda runs, _: sum(run.train(None) for run in runs))
    monkeypatch.setattr(sys, "path", [*sys.path])
    for each in (registry.MODELS, registry.DATASETS, registry.TRANSFORMS, registry.METRICS):
        monkeypatch.setattr(each, "_module_dict", {**each.module_dict})
    yield PageRunner(data_root, trained_run)
    for name in [name for name in sys.modules if name.startswith("my_")]:
        del sys.modules[name]


@pytest.mark.parametrize(
    "page", [pytest.param(page, marks=[pytest.mark.slow] * (page in SLOW_PAGES)) for page in list_pages()]
)
def test_the_code_blocks_of_a_page_run_in_order(page_runner, page):
    for language, code in list_code_blocks(page):
        getattr(page_runner, f"run_{language}")(code)


@pytest.mark.parametrize(
    "command",
    [
        "i2i-zoo train quickstart/ittr --steps 2",
        "i2i-zoo train quickstart/ittr --cfg-options model.generator.depth=2",
        "i2i-zoo translate no_such_run photo.jpg out.png",
        "i2i-zoo prepare horse2zebra",
        "bash tools/dist_train.sh ittr/gone 4",
        "python benchmarks/gone.py",
        "i2i_zoo list",
    ],
)
def test_an_outdated_command_fails(page_runner, command):
    with pytest.raises((AssertionError, UserError)):
        page_runner.run_bash(command)


def test_commands_are_split_as_bash_splits_them():
    script = 'for x in a{1,2}; do\n  i2i-zoo ${x}_b \\\n "c d" *.pt  # note\ndone'
    assert split_commands(script) == [["i2i-zoo", f"a{number}_b", "c d", "*.pt"] for number in (1, 2)]
