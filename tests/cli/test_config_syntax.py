"""Values on the command line, and configs in each file format."""

import random
from pathlib import Path

import pytest

from i2i_zoo.cli.options import parse_option
from i2i_zoo.engine.config import load_config
from i2i_zoo.errors import UserError

PATHS = [
    "run#2",
    "exp#2/best.pth",
    "5µm",
    "µCT",
    "2024",
    "2024_01",
    "1e3",
    "(old)",
    "[v2] photos",
    "a,b",
    "true",
    "a=b",
]


@pytest.mark.parametrize("key", ["work_dir", "load_from", "train_dataloader.dataset.source"])
def test_a_path_is_not_parsed(key):
    assert [parse_option(f"{key}={path}") for path in PATHS] == [(key, path) for path in PATHS]
    assert parse_option(f"{key}=None")[1] is None and parse_option(rf"{key}='C:\new'")[1] == r"C:\new"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *((text, text) for text in ["run#2", "1#2", "µCT", "µCT.v1", "(old)", "5j", "...", "{a}", "a,b#c", "1in"]),
        ("(0.5,0.99)", (0.5, 0.99)),
        ("1,3", [1, 3]),
        ("(1,2),(3,4)", [(1, 2), (3, 4)]),
        ("()", ()),
        ("dict(name=µCT, betas=(0, 1e-2), tag='a#b')", dict(name="µCT", betas=(0, 0.01), tag="a#b")),
        ("{type: Adam, 'amsgrad': TRUE}", dict(type="Adam", amsgrad=True)),
        ("100_000", 100_000),
    ],
)
def test_a_value_keeps_its_type_and_its_text(text, expected):
    assert repr(parse_option(f"key={text}")[1]) == repr(expected)


@pytest.mark.parametrize("text", ["*.0.stem,head", "[*.0.stem, head]", "['*.0.stem', 'head']"])
def test_tensor_patterns_need_no_quotes(text):
    assert parse_option(f"freeze={text}") == ("freeze", ["*.0.stem", "head"])


def make_literal(rng, depth):
    if depth == 0:
        return rng.choice([None, True, -3, 2e-4, "a#b", "µ, (x)", "true", "", "it's"])
    items = [make_literal(rng, rng.randrange(depth)) for _ in range(rng.randrange(4))]
    return rng.choice([items, tuple(items), {f"key{index}": item for index, item in enumerate(items)}])


def test_any_literal_round_trips_through_the_command_line():
    rng = random.Random(0)
    for value in (make_literal(rng, rng.randrange(4)) for _ in range(300)):
        assert repr(parse_option(f"key={value!r}")[1]) == repr(value)


def test_overrides_reach_into_tuples_and_tuples_serve_as_lists(tiny_config):
    overrides = {"optim_wrapper.generator.optimizer.betas.0": 0.0, "custom_hooks": (dict(type="EmptyCacheHook"),)}
    cfg = load_config(tiny_config, overrides)
    assert cfg.optim_wrapper.generator.optimizer.betas == (0.0, 0.999)
    assert cfg.custom_hooks == [dict(type="EmptyCacheHook")]


CONFIGS = dict(
    py='_base_ = "i2i_zoo::quickstart/ittr"\nwork_dir = "µ2e-4"\nflag = 1\nif flag:\n ema = dict(decay=2e-4)\n',
    json='{"_base_": "i2i_zoo::quickstart/ittr",\n"work_dir": "µ2e-4",\n"ema": {"decay": 2e-4}}\n',
    yaml="_base_: i2i_zoo::quickstart/ittr\nwork_dir: µ2e-4\nshared:\n  average: &anchor {decay: 2e-4}\nema: *anchor\n",
)


@pytest.mark.parametrize("suffix", CONFIGS)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_every_format_gives_the_same_config(suffix, encoding, newline):
    Path(f"config.{suffix}").write_text(CONFIGS[suffix], encoding, newline=newline)
    expected = load_config("quickstart/ittr", {"work_dir": "µ2e-4", "ema.decay": 2e-4})
    assert load_config(f"config.{suffix}").to_dict() == expected.to_dict()


@pytest.mark.parametrize("suffix", CONFIGS)
def test_a_misspelt_key_is_refused_in_every_format(suffix):
    Path(f"config.{suffix}").write_text(CONFIGS[suffix].replace("work_dir", "work_dri"), "utf-8")
    with pytest.raises(UserError, match="Did you mean 'work_dir'"):
        load_config(f"config.{suffix}")


def test_yaml_reads_none_as_the_command_line_does():
    Path("config.yaml").write_text(CONFIGS["yaml"] + "val_dataloader: None\n", "utf-8")
    assert load_config("config.yaml").val_dataloader is None


def test_a_json_run_writes_a_resolved_config_that_loads(run_cli, tiny_config):
    Path("config.json").write_text(f'{{"_base_": "{tiny_config}"}}')
    run_cli("train", "config.json", "--max-iters", 1, "--no-validate", "--cfg-options", "work_dir=run#2")
    assert load_config("run#2/config.py").work_dir == "run#2"
