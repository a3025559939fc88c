"""Seeding the global generators."""

import torch

from i2i_zoo.utils.devices import use_device
from i2i_zoo.utils.seeding import Stream, seed_global_generators


def test_mps_is_seeded_for_steps_when_it_is_the_device(monkeypatch):
    seeds = []
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "manual_seed", seeds.append)
    seed_global_generators(0, Stream.STEP, 1)
    with use_device("mps"):
        seed_global_generators(0, Stream.ITEM, 1)
        seed_global_generators(0, Stream.STEP, 2)
    assert seeds == [torch.initial_seed()]
