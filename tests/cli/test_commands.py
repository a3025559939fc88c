"""The commands `test` and `list`, option values, and the scripts in tools/."""

import json
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest
from PIL import Image

from i2i_zoo import Translator
from i2i_zoo.checkpoint.format import read_checkpoint
from i2i_zoo.cli.options import parse_option
from i2i_zoo.engine.config import load_config
from tests.docs.examples import list_code_blocks, save_if_named
from tests.helpers import ROOT, load_checkpoint_weights, make_test_image


class ParsedPage(HTMLParser):
    """The tags, image URLs and text of an HTML file."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.images, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.images += [unquote(value) for key, value in attrs if key == "src"]

    def handle_data(self, data):
        self.text += data


def test_test_scores_and_shows_every_image(run_cli, tiny_config, trained_run, data_root):
    shutil.copytree(data_root, "images")
    make_test_image(9, 30).save('images/testA/<b>"é" #1 & 50%.jpg')
    run_cli("test", tiny_config, trained_run, "--data-root", "images", "--work-dir", "scored", "--batch-size", 3)
    (index,) = Path("scored").glob("*/index.html")
    page, protocol = ParsedPage(index), json.loads(index.with_name("metrics.json").read_text())["protocol"]
    assert (protocol["num_outputs"], protocol["num_real"], len(page.images)) == (7, 4, 4 + 2 * 7)
    assert '<b>"é" #1 & 50%' in page.text and "b" not in page.tags
    translator = Translator.from_checkpoint(trained_run)
    for source, output in zip(page.images[4::2], page.images[5::2], strict=True):
        expected = np.array(translator(index.parent / source))
        np.testing.assert_allclose(np.array(Image.open(index.parent / output), dtype=int), expected, atol=1)


def test_test_repeats_the_flags_of_training_and_its_scores(run_cli, tiny_config):
    run_cli("train", tiny_config, "--image-size", 24, "--channels", 1, "--cfg-options", "model.generator.width=6")
    run_cli("test", tiny_config, "work_dirs/tiny", "--out", "scores.json")
    scores = json.loads(Path("scores.json").read_text())
    assert scores.pop("protocol")["image_size"] == 24
    assert scores == pytest.approx(read_checkpoint(Path("work_dirs/tiny/best.pth"))["meta"]["scores"])


def test_list_shows_components_configs_and_parameters(run_cli):
    assert "ITTRGenerator" in run_cli("list").partition("generators\n")[2].partition("\n\n")[0]
    assert "cut/fastcut_horse2zebra" in run_cli("list", "configs")
    assert {"num_blocks=9", "upsample='nearest'"} <= set(run_cli("list", "ITTRGenerator").split())


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-4", 1e-4),
        ("None", None),
        ("false", False),
        ("my photos/a=b", "my photos/a=b"),
        ("resnet18.a1_in1k", "resnet18.a1_in1k"),
        ("0.5,0.9", [0.5, 0.9]),
        ("dict(type=DPSA, keep=[2, 3])", dict(type="DPSA", keep=[2, 3])),
    ],
)
def test_option_values_are_parsed(text, value):
    assert parse_option(f"key={text}") == ("key", value)


def test_a_config_may_have_variables_and_windows_encoding(tiny_config):
    text = f"_base_ = {str(tiny_config)!r}\n# größer\nside = 40\nimage_size = side\n"
    Path("mine.py").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert load_config("mine.py").image_size == 40


def test_a_dict_replaces_a_bases_plain_value_and_merges_with_its_dict():
    Path("base.py").write_text('_base_ = "i2i_zoo::quickstart/ittr"\nparam_scheduler = [dict(type="ConstantLR")]')
    Path("child.py").write_text(
        '_base_ = "base.py"\nema = dict(decay=0.9)\nparam_scheduler = dict(type="StepLR")\n'
        'model = dict(generator=dict(norm_cfg=dict(type="BN")))'
    )
    cfg = load_config("child.py")
    assert (cfg.ema, cfg.param_scheduler) == (dict(decay=0.9), dict(type="StepLR"))
    assert (cfg.model.generator.norm_cfg, cfg.model.generator.width) == (dict(type="BN"), 16)


def test_list_documents_the_parameters_that_a_component_passes_to_its_bases(run_cli):
    printed = run_cli("list", "ITTRGenerator")
    assert (
        "input_skip: Start as the identity" in printed and "focus: A head" in printed and "raw_channels" not in printed
    )


def test_parsing_and_print_config_load_no_torch():
    code = "import sys; from i2i_zoo.cli import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, "print-config", "quickstart/ittr"]).returncode == 0


def run_tool(name, *args):
    return subprocess.run([sys.executable, ROOT / f"tools/{name}.py", *args], capture_output=True, text=True)


@pytest.mark.slow
def test_the_manuals_custom_block_trains_and_translates(data_root):
    """Runs the files of docs/how-to/block.md, in fresh processes that have never imported them."""
    for _, code in list_code_blocks("docs/how-to/block.md"):
        save_if_named(code)
    flags = ["--data-root", data_root, "--image-size=24", "--max-iters=2", "--no-validate"]
    flags += ["--cfg-options", "model.discriminator=dict(type=PatchGANDiscriminator, width=4)"]
    assert run_tool("train", "my_config.py", *flags).returncode == 0
    assert load_checkpoint_weights("work_dirs/my_config")["generators.0.blocks.2.gate.weight"].shape == (128, 128, 1, 1)
    command = ["translate", "work_dirs/my_config", data_root / "testA/0.png", "out.jpg"]
    assert "'GatedBlock'" in run_tool(*command).stderr
    assert run_tool(*command, "--imports", "my_block").returncode == 0
    assert Image.open("out.jpg").size == (20, 27)
