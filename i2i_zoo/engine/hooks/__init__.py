"""Hooks. Importing this registers them."""

from i2i_zoo.engine.hooks.checkpoints import CheckpointHook
from i2i_zoo.engine.hooks.collapse import CollapseHook
from i2i_zoo.engine.hooks.progress import ProgressHook
from i2i_zoo.engine.hooks.samples import SampleHook

__all__ = ["CheckpointHook", "CollapseHook", "ProgressHook", "SampleHook"]
