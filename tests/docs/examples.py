"""Finds the manual's examples, and runs them as written but with tiny networks, on stand-ins for the user's files."""

import ast
import itertools
import re
import shutil
import subprocess
from glob import glob
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from i2i_zoo.cli import _parse_arguments, main
from i2i_zoo.cli.options import parse_option
from i2i_zoo.engine.config import TOP_LEVEL_TYPES, apply_overrides, flatten_config, load_config
from i2i_zoo.utils.pretrained import resolve_timm_name
from tests.helpers import ROOT, check_metric, list_shrinking_options, make_test_image, write_test_video
from tests.scientific import make_values, write_ct_series, write_geotiff, write_nifti

DATA_DIRECTORIES = ["my_images", "apple2orange", "data/horse2zebra", "data/glasses"]
WORK_DIRECTORIES = ["run", "work_dirs/ittr", "work_dirs/ittr-cut_horse2zebra", "work_dirs/cut_horse2zebra"]
# These need a download, an account, another tool's files, a browser or a cluster. Their flags and configs are checked
# here, and other tests run them against stand-ins.
NEEDS_EXTERNAL_RESOURCES = re.compile(r"^(prepare|convert|demo) |hf://|--slurm|cuda:|_cityscapes")
# Every other score needs pretrained weights.
OFFLINE_SCORES = re.compile(r"(swd|psnr|ssim|mae|edge_correlation|changed_mean)(_source)?")
OTHER_PROGRAMS = {"pip", "source", "ruff", "mypy", "mkdocs", "pytest"}


def list_code_blocks(page):
    return re.findall(r"^```(bash|python)\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.M | re.S)


def save_if_named(code):
    if match := re.match(r"# (\w+\.py)\n", code):
        Path(match[1]).write_text(code)
    return bool(match)


def list_pages():
    paths = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("configs/**/README.md")]
    return sorted(path.relative_to(ROOT).as_posix() for path in paths if list_code_blocks(path))


def split_commands(script):
    """Return the words of each command, after bash has expanded its loops, braces and quotes. No program runs."""
    prelude = (
        """set -efu; PATH=/nowhere; enable -n source; command_not_found_handle() { printf '%s\\0' "$@"; echo; }\n"""
    )
    output = subprocess.check_output(["bash", "-c", prelude + script.replace(".venv/bin/", "")], text=True)
    return [line.split("\0")[:-1] for line in output.splitlines()]


def load_tiny_config(name, overrides=None, device_type=None):
    cfg = load_config(name, overrides, device_type)
    for key, value in flatten_config(cfg.to_dict()):
        if key.endswith(("backbone.name", ".backbone")):
            resolve_timm_name(value)
    components = {key: value for key, value in flatten_config(cfg.model) if "init_cfg" not in key}
    apply_overrides(cfg, list_shrinking_options(components))
    for key, metric in cfg.val_evaluator.items():
        if metric and metric["type"] in ("InceptionDistance", "BackboneDistance", "StructureDistance"):
            check_metric(metric)
            cfg.val_evaluator[key] = None
    run = {"image_size": 16, "train_cfg.max_iters": 2, "train_dataloader.num_workers": 0, "fast_path.compile": False}
    apply_overrides(cfg, run)
    return cfg


def is_score_with_download(words):
    return words[0] == "score" and not all(map(OFFLINE_SCORES.fullmatch, _parse_arguments(words).metrics or ["fid"]))


def write_scientific_data(root):
    """Write made-up `slides`, `scans` or `scenes`."""
    for seed, split in enumerate(("trainA", "trainB", "testA", "testB", "truth")):
        (directory := Path(root, split)).mkdir(parents=True)
        for name in ("first", "second"):
            if root == "slides":
                tifffile.imwrite(directory / f"{name}.tif", make_values((32, 48, 3), 0, 255, "u1", seed), tile=(16, 16))
            elif root == "scenes":
                scale, dtype = (0.3, "f4") if split[-1] == "A" else (3000, "u2")
                write_geotiff(directory / f"{name}.tif", make_values((32, 48, 4), 0, scale, dtype, seed), 0)
            elif split == "trainA":
                write_ct_series(directory / name, make_values((2, 24, 24, 1), -1000, 2000, "i2", seed)[..., 0])
            else:
                write_nifti(directory / f"{name}.nii.gz", make_values((24, 24, 2), -1000, 2000, "i2", seed))


class PageRunner:
    """Runs the code blocks of one page in the current directory."""

    def __init__(self, data_root, trained_run):
        self.trained = trained_run
        for directory in DATA_DIRECTORIES:
            shutil.copytree(data_root, directory)
        for root, split, domain in itertools.product(("my_pairs", "data/facades"), ("train", "test"), "AB"):
            shutil.copytree(data_root / f"{split}A", f"{root}/{split}{domain}")
        shutil.copytree(data_root / "trainA", "my_images/trainTruth", ignore=shutil.ignore_patterns("[2-9].png"))
        Path("data/horse2zebra/masksA").mkdir()
        for path in (data_root / "trainA").iterdir():
            Image.open(path).convert("L").point(lambda level: level // 100).save(f"data/horse2zebra/masksA/{path.name}")
        shutil.copytree(ROOT / "configs/quickstart/staining/testA", "other_tool")
        for parent, name in itertools.product(("flowers", "held_out"), ("daisy", "roses", "tulips")):
            shutil.copytree(data_root / "testB", f"{parent}/{name}")
        for directory in ("photos", "zebras"):
            shutil.copytree(data_root / "testA", directory)
        for name in ("photo.jpg", "photo.png", "horse.jpg"):
            make_test_image(36, 28).save(name)
        write_test_video("clip.mp4", [np.asarray(make_test_image(32, 24))] * 2)
        Path("configs").symlink_to(ROOT / "configs")

    def run_bash(self, script):
        for program, *words in split_commands(script):
            if program == "i2i-zoo":
                self.run_command(
                    [found for word in words for found in (sorted(glob(word)) if "*" in word else []) or [word]]
                )
            elif program in ("torchrun", "srun"):
                self.check_command(words[words.index("train") :])
            elif program in ("bash", "python", "sbatch"):
                assert (ROOT / words[0]).is_file()
                if words[0].endswith("_train.sh"):
                    self.check_command(["train", words[1], *words[3 if "dist" in words[0] else 2 :]])
            else:
                assert program in OTHER_PROGRAMS

    def check_command(self, words):
        args = _parse_arguments(words)
        if "config" in args:
            load_config(args.config, dict(map(parse_option, args.cfg_options)))

    def run_command(self, words):
        if NEEDS_EXTERNAL_RESOURCES.search(" ".join(words)) or is_score_with_download(words):
            return self.check_command(words)
        for root in {"slides", "scans", "scenes"} & {*words} - {*map(str, Path().iterdir())}:
            write_scientific_data(root)
        if words[0] != "train":
            self.copy_trained_runs([word.removesuffix("/best.pth") for word in words])
        self.copy_trained_runs([word.removeprefix("load_from=") for word in words if word.startswith("load_from=")])
        assert main(words) == 0, words

    def copy_trained_runs(self, names):
        """A page may use a run that another page trains."""
        for name in set(names) & set(WORK_DIRECTORIES):
            if not Path(name).exists():
                shutil.copytree(self.trained, name)

    def run_python(self, code):
        """Save `code` if a comment names its file, train it if it only sets config keys, and otherwise run it."""
        statements = ast.parse(code).body
        if save_if_named(code):
            return
        if all(
            isinstance(each, ast.Assign) and each.targets[0].id in {*TOP_LEVEL_TYPES, "_base_"} for each in statements
        ):
            base = '_base_ = "i2i_zoo::ittr/ittr-cut_horse2zebra"\n' * ("_base_" not in code)
            Path("fragment.py").write_text(base + code)
            self.run_command(["train", "fragment.py"])
            shutil.rmtree("work_dirs/fragment")
        else:
            self.copy_trained_runs(re.findall(r'from_checkpoint\("(.*?)"', code))
            exec(code, {})
