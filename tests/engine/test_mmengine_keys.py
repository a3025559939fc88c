"""Keys, flags and names from mmengine, mmagic and CUT: each works, or its error names the equivalent."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from mmengine.config import Config

from i2i_zoo.checkpoint.format import read_checkpoint
from i2i_zoo.data import Pipeline
from i2i_zoo.engine import runs
from i2i_zoo.engine.config import load_config
from i2i_zoo.engine.config_files import SHIPPED_CONFIG_DIRECTORY, read_config
from i2i_zoo.engine.launchers import read_slurm_environment
from i2i_zoo.errors import UserError
from tests.helpers import ROOT, has_same_weights

MMAGIC_STYLE_KEYS = """
default_scope = "mmagic"
resume = None
ema = True
log_level = "INFO"
log_processor = dict(type="LogProcessor", by_epoch=False)
randomness = dict(diff_rank_seed=True)
env_cfg = dict(dist_cfg=dict(backend="nccl"))
model_wrapper_cfg = dict(type="MMSeparateDistributedDataParallel", find_unused_parameters=False)
auto_scale_lr = dict(enable=False, base_batch_size=16)
train_cfg = dict(type="IterBasedTrainLoop", val_begin=1)
val_cfg, test_cfg = dict(type="MultiValLoop"), dict()
train_dataloader = dict(
    num_workers=1, persistent_workers=True, pin_memory=True, prefetch_factor=3, sampler=dict(type="InfiniteSampler")
)
val_dataloader = dict(persistent_workers=False, drop_last=False, sampler=dict(type="DefaultSampler", shuffle=False))
optim_wrapper = dict(constructor="MultiOptimWrapperConstructor", generator=dict(type="OptimWrapper"))
default_hooks = dict(
    timer=dict(type="IterTimerHook"),
    logger=dict(type="LoggerHook", interval=3, log_metric_by_epoch=False),
    checkpoint=dict(type="CheckpointHook", by_epoch=False, save_optimizer=True, interval=1, max_keep_ckpts=-1),
)
vis_backends = [dict(type="LocalVisBackend")]
visualizer = dict(type="Visualizer", name="visualizer", vis_backends=vis_backends)
"""


def test_an_mmagic_style_config_trains_the_same_weights(capsys, tiny_config, trained_run):
    Path("mmagic.py").write_text(f"_base_ = {str(tiny_config)!r}{MMAGIC_STYLE_KEYS}")
    runner = runs.train("mmagic.py", dict(work_dir="run"))
    assert has_same_weights("run", trained_run) and runner.train_dataloader.prefetch_factor == 3
    assert "| 3/4," in capsys.readouterr().out and len(list(Path("run").glob("iter_*"))) == 4


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--auto-scale-lr", "optim_wrapper.NAME.optimizer.lr"),
        ("--dataroot=data", "Use --data-root"),
        ("--launcher=slurm", "needs srun"),
        ("auto_scale_lr.enable=True", "optim_wrapper.NAME.optimizer.lr"),
        ("optim_wrapper.generator.type=AmpOptimWrapper", "Use --amp"),
        ("optim_wrapper.paramwise_cfg.bias_lr_mult=2", "under optim_wrapper.generator"),
        ("optim_wrapper.generator.paramwise_cfg.custom_keys.stme.lr_mult=2", "Did you mean 'stem'?"),
        ("optim_wrapper.generator.paramwise_cfg.custom_keys.stem.lr_mul=2", "Did you mean 'lr_mult'?"),
        ("optim_wrapper.generator.paramwise_cfg.bias_lr_mult=-1", "at least 0"),
        ("optim_wrapper.generator.paramwise_cfg.norm_decay_mult=0.1", "without the optimizer's weight_decay"),
        ("param_scheduler=dict(generator=None)", "no entry for 'discriminator'"),
        ("param_scheduler=dict(generators=None)", "Did you mean 'generator'?"),
        ("param_scheduler.discriminators=dict(type=ConstantLR)", "Did you mean 'discriminator'?"),
        ("param_scheduler.type=LinearLrInterval", "Use FlatThenLinearLR"),
        ("freeze=generators.0.stme", "Did you mean 'generators.0.stem'?"),
        ("freeze=*", "no parameter to train"),
        ("model.generator.frozen_stages=2", "top-level key freeze"),
        ("model.generator.init_cfg=dict(type=normal,gain=0.02)", "init='normal' and init_gain"),
        ("model.generator.init_cfg=dict(type=Pretrained,checkpoint=a)", "load_from"),
        ("model.generator.init_cfg=dict(type=Normal,layer=Conv2D)", "selects no layer"),
        ("model.generator.init_cfg=dict(type=Normal,layer=Conv2d,sdt=1)", "'sdt'"),
        ("train_cfg.by_epoch=True", "train_cfg.max_epochs"),
        ("train_dataloader.sampler.shuffle=False", "shuffled epochs"),
        ("train_dataloader.dataset.type=UnpairedImageDataset", "Use UnpairedImages"),
        ("train_dataloader.dataset.pipeline.0.scale=(8,8)", "'mmcv.Resize'"),
        ("train_dataloader.dataset.pipeline.0.type=mmcv.Resise", "Did you mean 'mmcv.Resize'?"),
        ("val_cfg=None", "--no-validate"),
        ("log_processor.window_size=10", "default_hooks.progress.interval"),
        ("log_level=info", "Did you mean 'INFO'?"),
        ("vis_backends=[]", "visualizer=dict(vis_backends"),
        ("env_cfg.dist_cfg.backend=mpi", "gloo, nccl"),
        ("model_wrapper_cfg.find_unused_parameters=True", "the optimizers average the gradients"),
    ],
)
def test_an_error_names_the_equivalent(run_cli_expect_error, tiny_config, arguments, expected):
    flags = [arguments] if arguments.startswith("--") else ["--cfg-options", arguments]
    assert expected in run_cli_expect_error("train", tiny_config, *flags)
    assert not Path("work_dirs").exists()


def test_amp_overrides_float32_and_log_level_silences_only_the_console(run_cli, tiny_config):
    options = ["log_level=WARNING", "fast_path=False", "default_hooks.samples=None"]
    assert run_cli("train", tiny_config, "--amp", "--max-iters", 1, "--no-validate", "--cfg-options", *options) == ""
    assert "Running on cpu in bfloat16" in next(Path("work_dirs/tiny").glob("*/*.log")).read_text()


def test_mmcvs_transforms_resolve_by_scope_and_contain_ours():
    image = np.arange(6 * 8 * 3, dtype=np.uint8).reshape(6, 8, 3)
    flip = dict(type="mmcv.RandomFlip", prob=1.0, direction="vertical")
    assert np.array_equal(Pipeline([flip], 4)(image).permute(1, 2, 0), image[::-1])
    assert Pipeline([dict(type="Resize", _scope_="mmcv", scale=(5, 3))], 4)(image).shape == (3, 3, 5)
    nested = [dict(type="Resize", scale=(9, 9)), dict(type="RandomCrop")]
    assert Pipeline([dict(type="mmcv.RandomApply", transforms=nested, prob=1.0)], 7)(image).shape == (3, 7, 7)


@pytest.mark.parametrize(
    "transform",
    [
        dict(type="mmcv.imread"),
        dict(type="mkdir", _scope_="os", path="created"),
        dict(type="mmcv.Compose", transforms=[dict(type="os.mkdir", path="created")]),
        dict(type="RandomChoice", transforms=[[dict(type="os.mkdir", path="created")]]),
        dict(type="mmcv.RandomResize", scale=(4, 4), resize_type="os.mkdir"),
        dict(type="MultiScaleFlipAug", transforms=[], resize_cfg=dict(type="os.mkdir")),
    ],
)
def test_only_registered_transforms_resolve_at_any_depth(transform):
    with pytest.raises(UserError, match="Unknown transform"):
        Pipeline([transform], 4)
    assert not Path("created").exists()


def test_configs_are_read_as_mmengine_reads_them(monkeypatch):
    monkeypatch.setenv("SIDE", "40")
    Path("base.json").write_text('{"a": {"b": [1, {"c": 2}], "d": {"e": 3}}, "f": "{{fileBasename}}"}')
    Path("middle.yaml").write_text("_base_: base.json\ng: {{_base_.a.d}}\na: {d: {_delete_: true, h: 4}}")
    Path("child.py").write_text(
        'import os\n_base_ = ["middle.yaml"]\n_base_.a.b.append(os.sep)\ni = ({{ _base_.g.e }}, {{"$SIDE:1"}})\n'
        'j = dict(_delete_=True, k="{{$UNSET_NAME:x}}/{{ fileDirname }}/{{fileBasenameNoExtension}}{{fileExtname}}")'
    )
    for path in [Path("child.py"), *SHIPPED_CONFIG_DIRECTORY.glob("council_gan/**/*.py")]:
        assert read_config(path).to_dict() == Config.fromfile(path, lazy_import=False).to_dict()


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("_base_ = 'config.py'", "inherits from itself"),
        ("_base_ = 'confg.py'", "Did you mean"),
        ("_base_ = 'mmagic::a.py'", "another package"),
        ("_base_ = ['i2i_zoo::quickstart/ittr'] * 2", "both set"),
        ("with read_base():\n    pass", "_base_ ="),
    ],
)
def test_an_invalid_base_is_named(source, expected):
    Path("config.py").write_text(source)
    with pytest.raises(UserError, match=expected):
        load_config("config.py")


def test_max_epochs_removes_an_inherited_max_iters_only_in_train_cfg(tiny_config):
    Path("base.py").write_text(f"_base_ = {str(tiny_config)!r}\nmodel = dict(max_iters=7)")
    Path("child.py").write_text("_base_ = 'base.py'\nmodel = dict(max_epochs=1)\ntrain_cfg = dict(max_epochs=1)")
    cfg = load_config("child.py")
    assert cfg.model.max_iters == 7 and "max_iters" not in cfg.train_cfg


def test_a_metric_that_a_base_disabled_goes_last(tiny_config):
    Path("child.py").write_text(
        f"_base_ = {str(tiny_config)!r}\nval_evaluator = dict(fid=dict(type='InceptionDistance'))"
    )
    assert list(load_config("child.py").val_evaluator) == ["swd", "edges", "fid"]


@pytest.fixture
def slurm_environment(tmp_path):
    """The environment of a job step of two tasks, with a stand-in for scontrol whose first node is the loopback."""
    Path("scontrol").write_text("#!/bin/sh\necho 127.0.0.1; echo localhost\n")
    Path("scontrol").chmod(0o755)
    return dict(PATH=f"{tmp_path}:{os.environ['PATH']}", SLURM_NTASKS="2", SLURM_STEP_NODELIST="node[1-2]")


def test_slurms_variables_are_translated_to_torchruns(monkeypatch, slurm_environment):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    task = dict(SLURM_NTASKS="11", SLURM_PROCID="5", SLURM_LOCALID="1", SLURM_STEP_TASKS_PER_NODE="4(x2),3")
    for name, value in (slurm_environment | task).items():
        monkeypatch.setenv(name, value)
    expected = dict(RANK="5", WORLD_SIZE="11", LOCAL_RANK="1", LOCAL_WORLD_SIZE="4")
    assert read_slurm_environment(1234) == expected | dict(MASTER_ADDR="127.0.0.1", MASTER_PORT="1234")


@pytest.mark.slow
def test_two_slurm_tasks_train_one_run(tiny_config, slurm_environment):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [sys.executable, ROOT / "tools/train.py", tiny_config, "--launcher=slurm", "--cfg-options"]
    command += [f"env_cfg.dist_cfg=dict(backend=nccl,port={port},timeout=200)"]
    environment = {**os.environ, **slurm_environment, "MASTER_ADDR": ""}
    tasks = [subprocess.Popen(command, env=environment | dict(SLURM_PROCID=rank, SLURM_LOCALID=rank)) for rank in "01"]
    assert [task.wait(timeout=400) for task in tasks] == [0, 0]
    assert len(read_checkpoint(Path("work_dirs/tiny/iter_4.pth"))["ranks"]) == 2
