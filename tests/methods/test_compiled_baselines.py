"""Long runs are compiled by default, so a baseline's compiled steps must equal its uncompiled ones."""

import pytest
import torch

from tests.helpers import load_checkpoint_weights, needs_compiler, train_small

# A double backward, and a wrapped discriminator. The other baselines take minutes each to compile.
CONFIGS = ["fixed_point_gan/fixed-point-gan_glasses", "gcgan/gcgan_horse2zebra"]


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize("config", CONFIGS)
def test_compiled_steps_equal_uncompiled_ones(data_root, config):
    # Unlike Adam's, an SGD update is proportional to the gradient.
    overrides = {f"optim_wrapper.{key}.optimizer": dict(type="SGD", lr=1e-4) for key in ("generator", "discriminator")}
    overrides |= {"val_dataloader": None, "train_cfg.max_iters": 5, "default_hooks.samples": None}
    for name, is_compiled in dict(eager=False, compiled=True).items():
        train_small(config, data_root, **overrides, work_dir=name, **{"fast_path.compile": is_compiled})
    eager, compiled = (
        {key: value for key, value in load_checkpoint_weights(name).items() if key.startswith("generators.")}
        for name in ("eager", "compiled")
    )
    torch.testing.assert_close(compiled, eager, rtol=1e-3, atol=1e-5)
