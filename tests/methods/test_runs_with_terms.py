"""Loss terms and spectral norm in complete training runs."""

import re
from pathlib import Path

import pytest
import torch
from PIL import Image

from i2i_zoo.errors import UserError
from i2i_zoo.runtime import cuda_graphs
from tests.helpers import METHODS, has_same_weights, load_checkpoint_weights, needs_compiler, train_small
from tests.methods.components import create_small_config
from tests.runtime.tape import Tape

OVERRIDES = {
    "model.discriminator.spectral_norm": True,
    "model.losses": dict(
        patches=dict(type="PatchNCELoss", taps=["down1"], head=dict(type="PatchProjectionHead", dim=8)),
        ssim=dict(type="SSIMLoss", inputs=["identity", "target"], start=2),
    ),
    "model.discriminator_losses": dict(gp=dict(type="GradientPenalty", interval=2)),
    "val_dataloader": None,
}


@pytest.mark.parametrize("method", METHODS)
def test_resuming_is_exact(method, data_root):
    overrides = OVERRIDES | {"train_cfg.max_iters": 3, "default_hooks.checkpoint": dict(interval=1, max_keep_ckpts=3)}
    train_small(METHODS[method], data_root, **overrides)
    first, last = (load_checkpoint_weights(f"run/iter_{step}.pth") for step in (1, 3))
    assert all(not first[key].equal(last[key]) for key in first if key.startswith("generator_terms.patches"))
    Path("run/iter_2.pth").unlink()
    Path("run/iter_3.pth").rename("expected.pth")
    train_small(METHODS[method], data_root, resume=True, **overrides)
    assert has_same_weights("run/iter_3.pth", "expected.pth")


def test_replayed_steps_equal_eager_ones(data_root, monkeypatch):
    monkeypatch.setitem(cuda_graphs.CAPTURE_FUNCTIONS, "cpu", Tape.record)
    monkeypatch.setattr(Tape, "replays", 0)
    # The CPU stands in for the device, so its random numbers do not count as the host's.
    monkeypatch.setattr(cuda_graphs, "get_host_rng_state", tuple)
    # The graphs read the learning rate as float32, which holds this one exactly.
    overrides = {f"optim_wrapper.{role}.optimizer.lr": 2**-12 for role in ("generator", "discriminator")}
    overrides |= OVERRIDES | {"param_scheduler": None, "train_cfg.max_iters": 12}
    for name, use_graphs in dict(eager=False, replayed=True).items():
        train_small(METHODS["cut"], data_root, **overrides, **{"work_dir": name, "fast_path.cuda_graphs": use_graphs})
    # From step 2, the even and the odd steps each run eagerly three times.
    assert Tape.replays == 4 and has_same_weights("replayed", "eager")


def test_the_data_sets_truth_and_mask_reach_a_term(data_root, capsys):
    Path("masks").mkdir()
    for path in (data_root / "trainA").iterdir():
        Image.new("L", Image.open(path).size, 1).save(Path("masks", path.name))
    losses = dict(
        paired=dict(type="L1Loss", inputs=["output", "truth"]),
        unpaired=dict(type="L1Loss", inputs=["output", "source"]),
        masked=dict(type="L2Loss", inputs=["focus_mask", "source_mask"]),
    )
    dataset = {
        "train_dataloader.dataset.truth": "trainA",
        "train_dataloader.dataset.source_mask": str(Path("masks").resolve()),
    }
    train_small(METHODS["cut"], data_root, val_dataloader=None, **dataset, **{"model.losses": losses})
    logged = dict(re.findall(r"(paired|unpaired|masked) ([\d.]+)", capsys.readouterr().out))
    # The truth is the source itself, through the same random transforms. The generator's masks start near 0.5.
    assert logged["paired"] == logged["unpaired"] and float(logged["masked"]) == pytest.approx(0.25, abs=0.1)


def test_a_late_term_without_its_input_fails_before_the_work_directory_exists(data_root):
    term = dict(type="L1Loss", inputs=["output", "truth"], start=1000)
    with pytest.raises(UserError, match=r"model\.losses\.paired\.inputs has 'truth'"):
        train_small(METHODS["cut"], data_root, **{"model.losses": dict(paired=term)})
    assert not Path("run").exists()


@pytest.mark.slow
@needs_compiler
def test_compiled_steps_equal_eager_ones_with_penalties_on_a_vit(data_root):
    vit = dict(type="FrozenBackbone", name="test_vit", size=32, layers=[0], pretrained=False)
    parts = [create_small_config("PatchGANDiscriminator"), dict(type="BackboneDiscriminator", backbone=vit, width=4)]
    overrides = {
        "model.discriminator": dict(type="CombinedDiscriminator", discriminators=parts, spectral_norm=True),
        "model.discriminator_losses": dict(
            r1=dict(type="R1Penalty", weight=100, interval=2), gp=dict(type="GradientPenalty", start=1)
        ),
        # Adam would amplify the rounding errors of gradients that are nearly zero.
        **{f"optim_wrapper.{role}.optimizer": dict(type="SGD", lr=1e-3) for role in ("generator", "discriminator")},
        "optim_wrapper.generator.clip_grad": dict(max_norm=1.0),
        "model.generator.init": None,
        "val_dataloader": None,
    }
    for name, should_compile in dict(eager=False, compiled=True).items():
        runner = train_small(
            METHODS["cut"], data_root, **overrides, work_dir=name, **{"fast_path.compile": should_compile}
        )
        assert runner.fast_path.compile is should_compile
    torch.testing.assert_close(
        load_checkpoint_weights("compiled"), load_checkpoint_weights("eager"), rtol=1e-3, atol=1e-5
    )
