"""Parameter groups, per-optimizer schedulers, freezing, partial loading and `init_cfg`."""

from pathlib import Path

import pytest
import timm
import torch
from mmengine.hooks import Hook
from mmengine.optim import DefaultOptimWrapperConstructor
from mmengine.optim.optimizer import default_constructor

from i2i_zoo.checkpoint.format import read_checkpoint
from i2i_zoo.checkpoint.restoring import build_method
from i2i_zoo.engine import runs
from i2i_zoo.engine.config import load_config
from i2i_zoo.engine.optim import build_optimizers
from i2i_zoo.engine.warm_start import load_initial_weights
from i2i_zoo.errors import UserError
from i2i_zoo.registry import HOOKS, MODELS
from i2i_zoo.runtime import cuda_graphs
from tests.helpers import (
    METHODS,
    SMALL_BACKBONE,
    get_small_model_options,
    has_same_weights,
    load_checkpoint_weights,
    train_small,
)
from tests.runtime.tape import Tape

STEM_WEIGHT = "generators.0.stem.conv.weight"
NO_EXTRAS = {"val_dataloader": None, "default_hooks.samples": None, "default_hooks.collapse": None}


@HOOKS.register_module(force=True)
class StateRecorder(Hook):
    """Records the initial state dict and each step's learning rates, and stops the run after `stop_step` steps."""

    def __init__(self, stop_step=None):
        self.stop_step, self.learning_rates = stop_step, []

    def before_train(self, runner):
        self.initial_state = {name: value.clone() for name, value in runner.model.state_dict().items()}

    def before_train_iter(self, runner, **_):
        # As any hook may.
        runner.model.train()
        self.learning_rates.append({name: each.get_lr()["lr"] for name, each in runner.optim_wrapper.items()})
        runner.train_loop.stop_training = runner.iter + 1 == self.stop_step


def record_training(config, data_root, stop_step=None, **overrides):
    """Return the recorder of a run, and the names of the tensors that the run changed."""
    hooks = [dict(type="StateRecorder", stop_step=stop_step)]
    runner = train_small(config, data_root, **NO_EXTRAS | overrides, custom_hooks=hooks)
    recorder = next(hook for hook in runner.hooks if isinstance(hook, StateRecorder))
    state = runner.model.state_dict()
    return recorder, {name for name, value in recorder.initial_state.items() if not value.equal(state[name])}


def build_small_method(config, **overrides):
    cfg = load_config(config, get_small_model_options(config) | overrides)
    return build_method(cfg.model), cfg


@pytest.mark.parametrize("seed", range(4))
def test_parameter_groups_match_mmengines(monkeypatch, seed):
    torch.manual_seed(seed)
    multipliers = dict(bias_lr_mult=2, bias_decay_mult=0, norm_decay_mult=0.1, dwconv_decay_mult=0.3, flat_decay_mult=5)
    paramwise_cfg = {key: value for key, value in multipliers.items() if seed == 0 or torch.rand(()) < 0.6}
    paramwise_cfg["custom_keys"] = {"up": dict(lr_mult=0.5), "up.1": dict(decay_mult=3)}
    wrapper_cfg = dict(optimizer=dict(type="SGD", lr=0.1, weight_decay=0.01))
    overrides = {"model.generator.norm_cfg": dict(type="BN")}
    overrides["optim_wrapper.generator"] = wrapper_cfg | dict(paramwise_cfg=paramwise_cfg)
    model, cfg = build_small_method("ittr/ittr-cut_horse2zebra", **overrides)
    groups = build_optimizers(model, cfg, fused=False)["generator"].param_groups
    monkeypatch.setattr(default_constructor, "mmcv_full_available", bool)
    monkeypatch.setattr(default_constructor, "print_log", lambda *_, **__: None)
    expected_groups = DefaultOptimWrapperConstructor(wrapper_cfg, paramwise_cfg)(model).optimizer.param_groups
    actual, expected = (
        {parameter: (group["lr"], group["weight_decay"]) for group in each for parameter in group["params"]}
        for each in (groups, expected_groups)
    )
    assert actual.items() <= expected.items() and {*model.generator.parameters()} <= actual.keys()
    assert len(groups) == len({*actual.values()}) > 2


def test_each_optimizer_follows_its_scheduler_and_each_group_its_multiplier(data_root):
    overrides = {"optim_wrapper.generator.paramwise_cfg.custom_keys.stem.lr_mult": 0.5, "train_cfg.max_iters": 4}
    overrides["param_scheduler.discriminator"] = dict(type="StepLR", step_size=1, gamma=0.1)
    learning_rates = record_training(METHODS["cut"], data_root, **overrides)[0].learning_rates
    assert [each["generator"] for each in learning_rates] == [[2e-4, 1e-4]] * 3 + [[1e-4, 0.5e-4]]
    assert [each["discriminator"][0] for each in learning_rates] == pytest.approx([2e-4, 2e-5, 2e-6, 2e-7])


@pytest.mark.parametrize(
    ("method", "patterns", "frozen_prefixes"),
    [
        ("cut", ["generators.*.stem", "discriminator"], ("generators.0.stem.", "discriminator.")),
        ("cyclegan", "generators.0", ("generators.0.",)),
        ("lsesim", ["generators"], ("generators.",)),
        ("council", ["*.1"], ("generators.1.", "discriminators.1.", "council_discriminators.1.")),
    ],
)
def test_frozen_tensors_stay_constant(data_root, method, patterns, frozen_prefixes):
    overrides = {"freeze": patterns, "train_cfg.max_iters": 2}
    if method != "council":
        overrides["model.generator.norm_cfg"] = dict(type="BN")
    recorder, changed_names = record_training(METHODS[method], data_root, **overrides)
    assert all(any(name.startswith(prefix) for name in recorder.initial_state) for prefix in frozen_prefixes)
    assert changed_names and not any(name.startswith(frozen_prefixes) for name in changed_names)


def test_batch_norm_statistics_freeze_without_their_affine_parameters(capsys, data_root):
    overrides = {"freeze": "*.running_*", "model.generator.norm_cfg": dict(type="BN"), "val_dataloader": None}
    _, changed_names = record_training(METHODS["cut"], data_root, **overrides)
    assert "generators.0.stem.norm.weight" in changed_names
    assert not any("running_" in name or "num_batches" in name for name in changed_names)
    assert "Frozen: " in capsys.readouterr().out


def test_all_options_together_resume_and_replay_exactly(monkeypatch, data_root):
    # Learning rates that float32 represents exactly, so that the weights must be equal to the bit.
    overrides = {f"optim_wrapper.{role}.optimizer.lr": 2**-12 for role in ("generator", "discriminator")}
    overrides |= {"train_cfg.max_iters": 6, "resume": True, "ema": True, "amp": True}
    overrides |= {"model.generator.norm_cfg": dict(type="BN"), "freeze": ["*.0.stem", "*.running_*", "discriminator"]}
    overrides["optim_wrapper.generator.paramwise_cfg"] = dict(bias_lr_mult=2, custom_keys=dict(up=dict(lr_mult=0.25)))
    overrides["param_scheduler"] = dict(generator=dict(type="StepLR", step_size=2, gamma=0.5), discriminator=None)
    overrides["train_dataloader.dataset.pipeline.2"] = dict(type="mmcv.RandomFlip", prob=0.5, direction="vertical")
    train_small(METHODS["cut"], data_root, **NO_EXTRAS | overrides, work_dir="uninterrupted")
    record_training(METHODS["cut"], data_root, stop_step=3, **overrides)
    for key in ("freeze", "optim_wrapper.generator.paramwise_cfg"):
        with pytest.raises(UserError, match=f"Cannot resume: .*{key}"):
            train_small(METHODS["cut"], data_root, **NO_EXTRAS | overrides | {key: None})
    train_small(METHODS["cut"], data_root, **NO_EXTRAS | overrides)
    assert has_same_weights("run", "uninterrupted")

    monkeypatch.setitem(cuda_graphs.CAPTURE_FUNCTIONS, "cpu", Tape.record)
    monkeypatch.setattr(cuda_graphs, "get_host_rng_state", tuple)
    monkeypatch.setattr(Tape, "replays", 0)
    train_small(METHODS["cut"], data_root, **NO_EXTRAS | overrides, work_dir="replayed")
    assert Tape.replays == 3 and has_same_weights("replayed", "uninterrupted")


def test_load_from_loads_what_fits_and_logs_the_rest(capsys, tiny_config, trained_run):
    overrides = {"load_from": str(trained_run), "model.generator.num_blocks": 3, "model.discriminator.width": 8}
    runner = runs.train(
        tiny_config, NO_EXTRAS | overrides | {"custom_hooks": [dict(type="StateRecorder", stop_step=1)]}
    )
    state = next(hook for hook in runner.hooks if isinstance(hook, StateRecorder)).initial_state
    saved = load_checkpoint_weights(trained_run)
    assert all(state[name].equal(value) for name, value in saved.items() if name.startswith("generators."))
    supplied, lacking = (line for line in capsys.readouterr().out.splitlines() if "load_from" in line)
    assert "generators.0.blocks.1" in supplied and "generators.0.blocks.2" not in supplied
    assert "generators.0.blocks.2" in lacking and "is [4, 3, 4, 4] in the checkpoint and [8, 3, 4, 4]" in lacking


def test_load_only_selects_modules_and_starts_a_new_run(capsys, tiny_config, trained_run):
    overrides = {"load_from": str(trained_run), "load_only": ["generators.0.stem"], "resume": True, "ema": True}
    runner = runs.train(
        tiny_config, NO_EXTRAS | overrides | {"custom_hooks": [dict(type="StateRecorder", stop_step=1)]}
    )
    state = next(hook for hook in runner.hooks if isinstance(hook, StateRecorder)).initial_state
    saved = load_checkpoint_weights(trained_run)
    assert state[STEM_WEIGHT].equal(saved[STEM_WEIGHT]) and state[STEM_WEIGHT.replace(".", "_ema.", 1)].equal(
        saved[STEM_WEIGHT]
    )
    assert not state["generators.0.up.0.conv.weight"].equal(saved["generators.0.up.0.conv.weight"])
    assert runner.iter == 1 and "tensors (generators.0.stem)." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"model.generator.width": 6}, r"no weights for 'generators'.*stem\.conv\.weight is \[4, 3, 7, 7\]"),
        ({"load_only": "discriminator.*.weight", "model.discriminator.width": 6}, "no weights for 'discriminator"),
        ({"load_only": "generator.stem"}, "Did you mean 'generators.0.stem'"),
        ({"load_only": []}, "would load nothing"),
        ({"load_only": "generators", "load_from": None}, "load_from, which is not set"),
    ],
)
def test_loading_nothing_is_an_error(tiny_config, trained_run, overrides, expected):
    with pytest.raises(UserError, match=expected):
        runs.train(tiny_config, {"load_from": str(trained_run), **overrides})
    assert not Path("work_dirs").exists()


def test_generators_load_by_direction_and_member(council_run):
    checkpoint, messages = read_checkpoint(council_run / "best.pth"), []
    model, _ = build_small_method(
        METHODS["cyclegan"], **{"model.generator": checkpoint["meta"]["blueprint"]["generator"]}
    )
    backward_weight = model.generators[1].stem.conv.weight.clone()
    load_initial_weights(model, checkpoint, None, messages.append)
    assert model.generators[0].stem.conv.weight.equal(checkpoint["state_dict"][STEM_WEIGHT])
    assert model.generators[1].stem.conv.weight.equal(backward_weight)
    assert "generators.1" in messages[1] and "generators.AtoB-1" in messages[2]


def test_a_backbone_that_load_from_lacks_gets_its_pretrained_weights(data_root):
    torch.save(weights := timm.create_model("test_resnet").state_dict(), "backbone.pth")
    train_small(METHODS["cut"], data_root, **NO_EXTRAS, **{"train_cfg.max_iters": 1}, work_dir="cut")
    overrides = {"model.backbone": SMALL_BACKBONE | dict(pretrained=True, weights="backbone.pth"), "load_from": "cut"}
    model = train_small(METHODS["lsesim"], data_root, **NO_EXTRAS, **overrides, **{"train_cfg.max_iters": 1}).model
    assert model.backbone.network.conv1[0].weight.equal(weights["conv1.0.weight"])


def test_the_innermost_init_cfg_takes_precedence():
    block = dict(type="ResidualBlock", init_cfg=dict(type="Constant", layer="Conv2d", val=2))
    init_cfg = [dict(type="Constant", layer="Conv2d", val=1, bias=3)]
    generator = MODELS.build(dict(type="ResNetGenerator", width=4, num_blocks=1, block=block, init_cfg=init_cfg))
    assert generator.stem.conv.weight.unique() == 1 and generator.to_image.conv.bias.unique() == 3
    assert {weight.unique().item() for weight in generator.blocks.parameters() if weight.ndim == 4} == {2}


def test_init_cfg_keeps_pretrained_weights_and_reaches_spectrally_normalized_ones():
    overrides = {
        "model.init_cfg": dict(type="Constant", layer="Conv2d", val=1),
        "model.discriminator.spectral_norm": True,
    }
    state = build_small_method(METHODS["lsesim"], **overrides)[0].state_dict()
    constant_names = {name for name, value in state.items() if value.ndim == 4 and value.min() == value.max()}
    assert {name for name in state if name.endswith(".original")} < constant_names and STEM_WEIGHT in constant_names
    assert not any(name.startswith("backbone.") for name in constant_names)
