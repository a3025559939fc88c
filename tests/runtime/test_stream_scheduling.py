"""The stream scheduler, with stand-in streams whose operators are then run in other orders that they allow."""

import random
import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch.utils._pytree import tree_leaves

from i2i_zoo.engine.optim import build_optimizers
from i2i_zoo.runtime.stream_scheduling import StreamScheduler, is_schedulable
from tests.helpers import METHODS, MethodHarness
from tests.runtime.quirks import quirk
from tests.runtime.tape import Tape

ADAM = dict(optimizer=dict(type="Adam", lr=1e-2))


class Stream:
    """`predecessors` has a bit set for each call on the tape that is complete before this stream's next one."""

    def __init__(self):
        self.predecessors = 0

    def record_event(self):
        return self.predecessors

    def wait_event(self, event):
        self.predecessors |= event


@pytest.fixture
def schedule(monkeypatch):
    """Runs a function under the scheduler, and returns the tape and each scheduled call's predecessors."""

    def run(function, stream_count=4):
        tape, predecessors, streams = Tape(), {}, [Stream() for _ in range(stream_count)]

        @contextmanager
        def use_stream(stream):
            index = len(tape.calls)
            yield
            predecessors[index] = stream.predecessors
            stream.predecessors |= 1 << index

        monkeypatch.setattr(torch.cuda, "stream", use_stream)
        with tape, StreamScheduler(streams):
            function()
        assert streams[0].predecessors == sum(1 << index for index in predecessors)
        return SimpleNamespace(tape=tape, predecessors=predecessors)

    return run


def rerun_in_random_order(tape, predecessors, seed):
    """Undo the tape and poison its intermediate tensors, and then run it again in place, latest calls first."""
    for x, shape, old in reversed(tape.overwritten):
        if x.shape == shape:
            x.detach().copy_(old)
    calls = {index: tape.calls[index] for index in predecessors}
    allocating = {index for index, call in calls.items() if not call[0]._schema.is_mutable}
    allocating -= {index for index, call in calls.items() if call[0] is torch.ops.aten._unsafe_view.default}
    for x in tree_leaves([calls[index][3] for index in allocating]):
        if torch.is_tensor(x):
            x.detach().fill_(torch.nan if x.is_floating_point() else 0)
    generator, done = random.Random(seed), 0
    while calls:
        ready = [index for index in calls if not predecessors[index] & ~done]
        index = ready[-1] if generator.random() < 0.9 else generator.choice(ready)
        operator, args, kwargs, result = calls.pop(index)
        torch.manual_seed(index)
        values = operator(*args, **kwargs)
        for x, value in zip(tree_leaves(result), tree_leaves(values), strict=True) if index in allocating else ():
            if torch.is_tensor(x):
                x.detach().copy_(value)
        done |= 1 << index


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        ("ittr/ittr-cut_horse2zebra", {"model.generator.norm_cfg": dict(type="BN"), "model.taps": ["block1"]}),
        (METHODS["council"], {"model.num_members": 2, "model.discriminator.num_scales": 1}),
    ],
)
@pytest.mark.slow
def test_every_order_that_the_streams_allow_gives_the_same_state(schedule, config, settings):
    rig = MethodHarness(config, **settings)
    for parameter in rig.model.parameters():
        parameter._post_accumulate_grad_hooks.clear()
    roles = {name.partition(".")[0]: ADAM for name in rig.model.optimized()}
    rig.optimizers = build_optimizers(rig.model, dict(optim_wrapper=roles), fused=True)
    rig.step()
    run = schedule(rig.step, stream_count=8)
    for operator, args, _, _ in run.tape.calls:
        if operator is torch.ops.aten.native_batch_norm.default:
            # Its schema does not declare these writes.
            run.tape.overwritten.insert(0, (args[3], args[3].shape, torch.zeros_like(args[3])))
            run.tape.overwritten.insert(0, (args[4], args[4].shape, torch.ones_like(args[4])))
    indices, states = list(run.predecessors), []
    in_program_order = {index: sum(1 << other for other in indices[:count]) for count, index in enumerate(indices)}
    with torch.no_grad():
        for seed, predecessors in enumerate([in_program_order, run.predecessors, run.predecessors]):
            rerun_in_random_order(run.tape, predecessors, seed)
            states.append([x.clone() for x in [*rig.model.parameters(), *rig.model.buffers()]])
    torch.testing.assert_close(states[1:], [states[0]] * 2, rtol=0, atol=0)
    assert sum(run.predecessors[index] != in_program_order[index] for index in indices) > len(indices) / 2


def test_a_storage_is_retained_until_its_own_stream_has_waited_for_its_readers(monkeypatch):
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: torch.no_grad())
    with StreamScheduler([Stream(), Stream()]):
        x = torch.ones(10**6)
        storage, first, second = weakref.ref(x.untyped_storage()), x.sin(), x.cos()
        del x
        first = first.sin()
        assert storage() is not None
        first.add_(second)
        assert storage() is None


def test_a_module_from_another_package_or_a_hook_keeps_a_step_on_one_stream():
    model = MethodHarness(METHODS["cut"]).model
    assert is_schedulable(model)
    model.generator.stem.register_forward_hook(print)
    assert not is_schedulable(model)
    assert not is_schedulable(MethodHarness(METHODS["cut"], **quirk("")).model)
