"""Training and testing a config."""

from i2i_zoo.engine.runs.testing import test
from i2i_zoo.engine.runs.training import train

__all__ = ["test", "train"]
