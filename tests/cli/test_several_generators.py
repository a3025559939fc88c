"""The commands on a council's members, and on CycleGAN's two directions."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from mmengine.hooks import Hook
from PIL import Image

from i2i_zoo import Translator
from i2i_zoo.checkpoint.format import read_checkpoint
from i2i_zoo.engine import runs
from i2i_zoo.registry import HOOKS
from tests.helpers import METHODS, SMALL_BACKBONE, make_test_image, train_small


def read_images(directory):
    return np.stack([np.array(Image.open(path), dtype=float) for path in sorted(Path(directory).iterdir())])


def test_a_test_draws_members_at_random_and_reports_each(run_cli, council_run):
    printed = run_cli("test", METHODS["council"], council_run, "--work-dir", "scored", "--out", "scores.json")
    scores, directory = json.loads(Path("scores.json").read_text()), next(Path("scored").glob("*/output")).parent
    outputs, members = (
        read_images(directory / "output"),
        np.stack([read_images(directory / f"member{i}") for i in range(3)]),
    )
    matches = (members == outputs).all((2, 3, 4))
    assert matches.sum(0).tolist() == [1] * 6 and len(set(matches.argmax(0))) > 1
    assert scores["disagreement"] == pytest.approx(np.mean([abs(a - b) for a, b in itertools.combinations(members, 2)]))
    assert scores["diversity"] > 1 and "  member 2: swd" in printed
    assert read_images(directory / "mask2").shape == (6, 16, 16, 3)

    def compute_edges(image):
        gray = image.mean(2)
        return (abs(np.diff(gray, axis=0))[:, :-1] + abs(np.diff(gray, axis=1))[:-1]).ravel()

    for key, images in {"": outputs, "/member0": members[0], "/member2": members[2]}.items():
        pairs = zip(images, read_images(directory / "input"), strict=True)
        expected = np.mean([np.corrcoef(compute_edges(a), compute_edges(b))[0, 1] for a, b in pairs])
        assert scores[f"edge_correlation{key}"] == pytest.approx(expected)


def test_scores_do_not_depend_on_the_batch_and_equal_those_of_validation(council_run):
    scores, batched_scores = (
        runs.test(METHODS["council"], council_run, dict(work_dir="scored"), batch_size=size) for size in (1, 5)
    )
    assert scores == pytest.approx(batched_scores)
    validated = read_checkpoint(council_run / "best.pth")["meta"]["scores"]
    assert validated == pytest.approx({name: scores[name] for name in validated})


def test_the_sample_grid_has_each_members_outputs_and_masks(council_run):
    assert Image.open(council_run / "samples/iter_3.png").height == 4 + (128 + 4) * (1 + 2 * 3)


def test_samples_are_diverse_and_repeatable(run_cli, run_cli_expect_error, council_run):
    make_test_image(24, 17).save("a.png")
    for directory, flags in dict(all=[], again=[], one=["--member", 1], later=["--member", 1, "--seed", 2]).items():
        run_cli("translate", council_run, "a.png", directory, "--samples", 4, *flags)
    all_members, one = read_images("all"), read_images("one")
    assert np.array_equal(all_members, read_images("again")) and np.array_equal(one[2:], read_images("later")[:2])
    assert [np.array_equal(a, b) for a, b in zip(all_members, one, strict=True)] == [False, True, False, False]
    assert all(abs(a - b).mean() > 1 for a, b in itertools.combinations(one, 2))
    assert "no member 3, only 0, 1, 2" in run_cli_expect_error(
        "translate", council_run, "a.png", "b.png", "--member", 3
    )
    assert "no member -1" in run_cli_expect_error("translate", council_run, "a.png", "b.png", "--member", -1)
    assert "The seed must be" in run_cli_expect_error("translate", council_run, "a.png", "b.png", "--seed", 2**64)
    assert "one direction" in run_cli_expect_error("translate", council_run, "a.png", "b.png", "--direction", "BtoA")


def test_a_council_translates_at_the_short_side_it_trained_at(council_run):
    translator, sizes = Translator.from_checkpoint(council_run), []
    translator.members[0].stem.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].shape[2:]))
    assert translator(make_test_image(120, 40)).size == (120, 40)
    assert sizes == [(16, 48)]


@pytest.mark.parametrize(("direction", "index"), [("AtoB", 0), ("BtoA", 1)])
def test_cyclegan_translates_both_directions(run_cli, run_cli_expect_error, data_root, direction, index):
    model = train_small(METHODS["cyclegan"], data_root, ema=True).model
    make_test_image(16, 16).save("a.png")
    run_cli("translate", "run", "a.png", "b.png", "--direction", direction)
    assert np.array_equal(Image.open("b.png"), Translator(model.generators_ema[index])("a.png"))
    assert "--direction BtoA" in run_cli_expect_error("translate", "run", "a.png", "b.png", "--member", 1)


def test_a_checkpoint_stores_its_pretrained_backbone(data_root):
    torch.save(weights := timm.create_model("test_resnet").state_dict(), "backbone.pth")
    overrides = {"model.backbone": SMALL_BACKBONE | dict(pretrained=True, weights="backbone.pth"), "resume": True}
    train_small(METHODS["lsesim"], data_root, **overrides)
    Path("backbone.pth").unlink()
    model = train_small(METHODS["lsesim"], data_root, **overrides, **{"train_cfg.max_iters": 4}).model
    assert model.backbone.network.conv1[0].weight.equal(weights["conv1.0.weight"])
    assert Translator.from_checkpoint("run")(make_test_image(9, 8)).size == (9, 8)


@HOOKS.register_module(force=True)
class CollapseMasksHook(Hook):
    def before_train_iter(self, runner, **_):
        runner.model.generators[1].to_image.conv.bias.data[9:] = -100 if 2 <= runner.iter < 7 else 0


def test_collapsed_masks_are_reported_once_and_early(capsys, data_root):
    overrides = {
        "custom_hooks": [dict(type="CollapseMasksHook")],
        "default_hooks.collapse": dict(interval=1, patience=3),
    }
    train_small(METHODS["council"], data_root, **overrides, **{"train_cfg.max_iters": 9})
    warning, recovery = (line for line in capsys.readouterr().out.splitlines() if "its input" in line)
    assert "at step 5, the output of member 1 equals its input: its masks have collapsed" in warning
    assert recovery == "At step 8, member 1 changes its inputs again."


def test_a_loss_that_starts_too_late_is_reported(capsys, data_root):
    train_small(METHODS["council"], data_root, **{"model.focus_start": 3})
    printed = capsys.readouterr().out
    assert "ends before model.focus_start=3" in printed and "council_start" not in printed
