"""U-GAT-IT, DCLGAN, QS-Attn and MoNCE in complete runs."""

import shutil

import numpy as np
import pytest

from i2i_zoo.inference import Translator
from i2i_zoo.inference.export import export_onnx
from i2i_zoo.inference.tracing import TOLERANCE
from i2i_zoo.models import UGATITGenerator
from i2i_zoo.runtime import cuda_graphs
from tests.helpers import has_same_weights, make_test_image, train_small
from tests.runtime.tape import Tape

SMALL_HEAD = {"model.head.dim": 8, "model.head.num_patches": 12}
# The config and its overrides, by case.
CASES = dict(
    ugatit=("ugatit/ugatit_selfie2anime", {"model.generator.style_grid_size": 4}),
    dclgan=("dclgan/dclgan_horse2zebra", SMALL_HEAD),
    ittr_qs_attn_monce=(
        "ittr/ittr-cut_horse2zebra",
        {"model.head.type": "QueryAttentionHead", "model.nce_loss.type": "MoNCELoss", **SMALL_HEAD},
    ),
)


@pytest.mark.parametrize("case", CASES)
def test_a_resumed_and_a_replayed_run_equal_an_uninterrupted_one(case, data_root, monkeypatch, run_cli):
    config, overrides = CASES[case]
    # The graphs read the learning rate as float32, which holds this one exactly.
    overrides = overrides | {f"optim_wrapper.{role}.optimizer.lr": 2**-12 for role in ("generator", "discriminator")}
    overrides |= {"ema": True, "val_dataloader": None, "param_scheduler": None, "train_cfg.max_iters": 5}
    overrides |= {"default_hooks.checkpoint.interval": 4, "default_hooks.samples": None}
    train_small(config, data_root, **overrides)
    shutil.copytree("run", "resumed", ignore=shutil.ignore_patterns("iter_5.pth", "last_checkpoint"))
    train_small(config, data_root, **overrides, work_dir="resumed", resume=True)
    assert has_same_weights("resumed", "run")

    monkeypatch.setitem(cuda_graphs.CAPTURE_FUNCTIONS, "cpu", Tape.record)
    monkeypatch.setattr(cuda_graphs, "get_host_rng_state", tuple)
    monkeypatch.setattr(Tape, "replays", 0)
    train_small(config, data_root, **overrides, work_dir="replayed")
    assert Tape.replays > 0 and has_same_weights("replayed", "run")

    run_cli("export", "run", "model.safetensors")
    image = np.array(make_test_image(45, 37))
    original, exported = (Translator.from_checkpoint(path, "native")(image) for path in ("run", "model.safetensors"))
    assert original.shape == image.shape and np.array_equal(original, exported)


@pytest.mark.parametrize("case", CASES)
def test_bfloat16_trains(case, data_root):
    config, overrides = CASES[case]
    short_run = {"fast_path.precision": "bfloat16", "val_dataloader": None, "train_cfg.max_iters": 1}
    runner = train_small(config, data_root, **overrides, **short_run)
    for wrapper in runner.optim_wrapper.values():
        # A gradient that is not finite would skip the update.
        assert {state["step"].item() for state in wrapper.optimizer.state.values()} == {1}


@pytest.mark.slow
def test_the_full_ugatit_exports_to_onnx_for_any_size(tmp_path):
    generator = UGATITGenerator(width=4, num_blocks=1, style_grid_size=16, init="kaiming")
    assert export_onnx(generator, tmp_path / "model.onnx") < TOLERANCE
