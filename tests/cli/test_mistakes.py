"""Invalid input gets a short message that names it, and creates no files."""

import shutil
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("model.generator.type=ITTRGenrator", "'ITTRGenrator'. Did you mean 'ITTRGenerator'?"),
        ("model.generator.block.type=ResidualBlok", "Did you mean 'ResidualBlock'?"),
        ("model.generator.widht=8", "ITTRGenerator has no parameter 'widht'. Did you mean 'width'?"),
        ("model.generater.width=8", "Did you mean 'generator'?"),
        ("model.generator.block=dict(type=DPSA,heads=2)", "Did you mean 'num_heads'?"),
        ("model.generator.block.ffn_ratio=2", "has no type"),
        ("model.generator.width=wide", "'width' must be an integer"),
        ("model.generator.init=xaveir", "Did you mean 'xavier'?"),
        ("model.generator.in_channels=1", "model.channels calls for 3"),
        ("model.generator.norm_cfg=dict(type=BN,afine=False)", "Did you mean 'affine'?"),
        ("model.generator.act_cfg=dict(type=LeakyReLU,slope=0.1)", "Did you mean 'negative_slope'?"),
        ("model.generator=dict(type=PatchGANDiscriminator)", "cannot be the Generator"),
        ("model.identity=flase", "must be True or False"),
        ("model.taps=[input,blok1]", "Did you mean 'block1'?"),
        ("modle.generator.width=8", "Did you mean 'model.generator.width'?"),
        ("max_iters=5", "Did you mean 'train_cfg.max_iters'?"),
        ("train_cfg.max_iter=5", "Did you mean 'max_iters'?"),
        ("train_cfg.max_iters=0", "at least 1"),
        ("train_dataloader.batchsize=2", "Did you mean 'batch_size'?"),
        ("train_dataloader.dataset.pipeline.0.type=Resise", "Did you mean 'Resize'?"),
        ("train_dataloader.dataset.pipeline=[]", "differ in size"),
        ("val_dataloader.dataset.source=tstA", "testA'?"),
        ("val_evaluator.swd.type=SlicedWaserstein", "Did you mean 'SlicedWasserstein'?"),
        ("val_evaluator.edge=None", "Did you mean 'edges'?"),
        ("val_evaluator.fid=dict(type=BackboneDistance,backbone=resnet18.a1_in1)", "'resnet18.a1_in1k'?"),
        ("val_evaluator.fid=dict(type=InceptionDistance,weights=absent)", "'absent' does not exist"),
        ("optim_wrapper.generator.optimizer.beta=0.5", "Did you mean 'betas'?"),
        ("optim_wrapper.generator.optimizer.type=Adamm", "Did you mean 'Adam'?"),
        ("optim_wrapper.optimizer.lr=0.1", "discriminator, generator"),
        ("param_scheduler.flatt=0.2", "Did you mean 'flat'?"),
        ("param_scheduler=dict(type=StepLR,step_size=1,by_epoch=True)", "count in steps"),
        ("param_scheduler=dict(type=StepLR,step_size=1,gama=0.5)", "Did you mean 'gamma'?"),
        ("fast_path.precision=bf16", "Did you mean 'bfloat16'?"),
        ("fast_path.compiled=False", "Did you mean 'compile'?"),
        ("ema.decy=0.9", "Did you mean 'decay'?"),
        ("default_hooks.checkpiont.interval=2", "Did you mean 'checkpoint'?"),
        ("default_hooks.checkpoint.save_best=sdw", "Did you mean 'swd'?"),
        ("image_size=18", "multiples of 4"),
        ("image_size=8", "at least 12"),
        ("image_size=100000", "image_size is 100,000, above the limit of 8,192"),
        ("train_dataloader.batch_size=100000000", "above the limit of 4,096"),
        ("val_dataloader.batch_size=100000000", "batch_size is 100,000,000"),
        ("train_dataloader.num_workers=10000", "above the limit of 256"),
        ("default_hooks.samples.num_images=1000000", "above the limit of 1,024"),
        ("model=dict(type=CouncilGAN,num_members=100000)", "num_members is 100,000, above the limit of 64"),
        ("model.generator.width=100000", "ITTRGenerator's width is 100,000, above the limit of 1,024"),
        ("model.generator.num_blocks=1000000", "above the limit of 256"),
        ("model.discriminator.width=100000", "above the limit of 1,024"),
        ("model.discriminator.num_layers=100000", "above the limit of 16"),
        ("model.head.dim=1000000", "above the limit of 16,384"),
        ("custom_imports.imports=absent_module", "absent_module"),
        ("image_size", "KEY=VALUE"),
    ],
)
def test_an_invalid_override_is_named(run_cli_expect_error, tiny_config, option, expected):
    assert expected in run_cli_expect_error("train", tiny_config, "--cfg-options", option)
    assert not Path("work_dirs").exists()


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("trian", "Did you mean 'train'?"),
        ("train", "required: config"),
        ("train quickstart/itr", "Did you mean 'quickstart/ittr'?"),
        ("train quickstart/ittr --max-iter 3", "Did you mean '--max-iters'?"),
        ("train ittr/ittr-cut_horse2zebra", "'data/horse2zebra' does not exist"),
        ("train quickstart/ittr --launcher pytorch", "torchrun"),
        ("test quickstart/ittr absent.pth", "'absent.pth' does not exist"),
        ("test quickstart/ittr .", "holds no checkpoint"),
        ("translate . absent.png out.png", "'absent.png' does not exist"),
        ("list DPAS", "Did you mean 'DPSA'?"),
    ],
)
def test_an_invalid_command_is_named(run_cli_expect_error, command, expected):
    assert expected in run_cli_expect_error(*command.split())


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("image_sise = 32", "Did you mean 'image_size'?"),
        ("max_iters = 32", "Did you mean 'train_cfg.max_iters'?"),
        ("model = dict(", "SyntaxError"),
        ("image_size = large", "line 2: NameError"),
    ],
)
def test_an_invalid_config_file_is_named(run_cli_expect_error, tiny_config, line, expected):
    Path("mine.py").write_text(f"_base_ = {str(tiny_config)!r}\n{line}\n")
    assert expected in run_cli_expect_error("train", "mine.py")


def test_invalid_data_directories_are_named(run_cli_expect_error, tiny_config, trained_run, data_root):
    shutil.copytree(data_root, "horses")
    assert "Did you mean 'horses'?" in run_cli_expect_error("train", tiny_config, "--data-root", "horse")
    for path in Path("horses/testA").iterdir():
        path.write_text("not an image")
    with pytest.warns(match="testA/"):
        assert "None of the images in 'horses/testA'" in run_cli_expect_error(
            "train", tiny_config, "--data-root", "horses"
        )
    shutil.rmtree("horses/testA")
    assert run_cli_expect_error("test", tiny_config, trained_run, "--data-root", "horses").endswith(
        "'horses/testA' does not exist.\n"
    )
    Path("horses/trainB").rename("horses/train_B")
    assert "Did you mean 'horses/train_B'?" in run_cli_expect_error("train", tiny_config, "--data-root", "horses")
    Path("horses/trainB").mkdir()
    assert "'horses/trainB' holds no images" in run_cli_expect_error("train", tiny_config, "--data-root", "horses")
    assert not Path("work_dirs").exists()


def test_an_error_in_a_loader_worker_has_no_traceback(run_cli_expect_error, tiny_config, data_root):
    # The first item is read before any worker starts, so the error must occur later in the run.
    options = ["train_dataloader.num_workers=1", "train_dataloader.dataset.late_pipeline=[]"]
    assert "cannot share a batch" in run_cli_expect_error(
        "train", tiny_config, "--batch-size", 5, "--cfg-options", *options
    )
