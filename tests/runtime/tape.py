"""A stand-in for CUDA graphs on the CPU. It too replays tensor operations, and none of the Python around them."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class Tape(TorchDispatchMode):
    """Records each operator and what it overwrites, so that the capture itself can be undone."""

    replays = 0

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("the host waited for the device")
        arguments = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | (kwargs or {})
        written = [arguments.get(each.name) for each in op._schema.arguments if each.alias_info and each.is_write]
        self.overwritten += [(x, x.shape, x.detach().clone()) for x in tree_leaves(written) if torch.is_tensor(x)]
        result = op(*args, **kwargs or {})
        if op.namespace in ("aten", "c10d"):
            self.calls.append((op, args, kwargs or {}, result))
        return result

    @classmethod
    def record(cls, step):
        tape = cls()
        try:
            with torch.random.fork_rng(), tape:
                output = step()
        finally:
            for x, shape, old in reversed(tape.overwritten):
                if x.shape == shape:
                    x.detach().copy_(old)
        return output, lambda: tape.replay(output)

    @torch.no_grad()
    def replay(self, output):
        Tape.replays += 1
        new_values = {}
        with torch.autocast("cpu", enabled=False):
            for op, args, kwargs, result in self.calls:
                args, kwargs = tree_map_only(torch.Tensor, lambda x: new_values.get(id(x), x), (args, kwargs))
                values = op(*args, **kwargs)
                if op.namespace == "c10d":
                    torch.distributed.Work.unbox(values[-1]).wait()
                new_values.update(zip(map(id, tree_leaves(result)), tree_leaves(values), strict=True))
        for x in tree_leaves(output):
            x.copy_(new_values[id(x)])
