"""Steps with behaviour that a CUDA graph could capture incorrectly."""

import random

import torch

from i2i_zoo.models import CUT
from i2i_zoo.registry import MODELS


@MODELS.register_module()
class CUTWithQuirk(CUT):
    def __init__(self, quirk="", **settings):
        super().__init__(**settings)
        self.quirk, self.count, self.history = quirk, 0, [0]

    def step(self, source, target, optimizers, iteration):
        if self.quirk == "counts":
            self.count += 1
            source = source / self.count
        elif self.quirk == "remembers":
            source, self.history[0] = (source + self.history[0]) / 2, source
        elif self.quirk == "alternates" and iteration % 2:
            source = -source
        elif self.quirk == "scales":
            source = source / (iteration + 1)
        elif self.quirk == "reads":
            source = source * float(source.max())
        elif self.quirk == "spoils":
            # NaN on the steps whose draw is low.
            source = source * (torch.rand((), device=source.device) - 0.3).sqrt()
        elif self.quirk == "draws":
            source = source * random.random()
        elif self.quirk == "starts" and iteration > 5:
            source = -source
        return super().step(source, target, optimizers, iteration)


def quirk(name):
    return {"model.type": "CUTWithQuirk", "model.quirk": name}
