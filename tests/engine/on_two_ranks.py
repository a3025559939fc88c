"""The worker script of test_distributed.py. All its tests share one launch of two processes, which is slow."""

import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch
from mmengine.dist import get_rank
from mmengine.hooks import Hook

from i2i_zoo.engine import runs
from i2i_zoo.registry import HOOKS
from i2i_zoo.runtime import cuda_graphs
from tests.helpers import METHODS, train_small
from tests.runtime.tape import Tape

RUN_OVERRIDES = {"train_cfg.max_iters": 6, "train_cfg.val_interval": 3, "ema": True, "resume": True}
POOL_OVERRIDES = {"model.pool_size": 1}
CASES = dict(
    cut=(METHODS["cut"], {**RUN_OVERRIDES, "model.generator.norm_cfg": dict(type="BN")}),
    lsesim=(METHODS["lsesim"], RUN_OVERRIDES | POOL_OVERRIDES),
    cyclegan=(METHODS["cyclegan"], RUN_OVERRIDES | POOL_OVERRIDES),
    council=(METHODS["council"], RUN_OVERRIDES),
    spread=(METHODS["council"], {**RUN_OVERRIDES, "spread_members": True, "default_hooks.collapse.interval": 3}),
)


@HOOKS.register_module(force=True)
class SignalOneRank(Hook):
    def after_train_iter(self, runner, data_batch, **_):
        if runner.iter == 3:
            torch.save(
                dict(batch=data_batch["source"], noise=torch.rand(3)), runner.work_directory / f"rank{runner.rank}.pt"
            )
            if runner.rank == 1:
                signal.raise_signal(signal.SIGTERM)

    def before_save_checkpoint(self, runner, checkpoint):
        # A slow disk, which the other rank has to wait for.
        time.sleep(0.1)


def train_with_and_without_replays(data_root):
    cuda_graphs.CAPTURE_FUNCTIONS["cpu"], cuda_graphs.get_host_rng_state = Tape.record, tuple
    # A learning rate that float32 holds exactly, so that the weights must be equal to the bit.
    overrides = {f"optim_wrapper.{role}.optimizer.lr": 2**-12 for role in ("generator", "discriminator")}
    overrides |= {"train_cfg.max_iters": 6, "val_dataloader": None, "param_scheduler": None, "launcher": "pytorch"}
    for name, graphs in dict(eager=False, replayed=True).items():
        train_small(METHODS["cut"], data_root, **overrides, **{"work_dir": name, "fast_path.cuda_graphs": graphs})
    torch.save(Tape.replays, f"replay_count{get_rank()}.pt")


def main(data_root):
    for name, (config, overrides) in CASES.items():
        overrides = {**overrides, "launcher": "pytorch"}
        train_small(config, data_root, **overrides, work_dir=f"{name}/uninterrupted")
        with suppress(SystemExit):
            train_small(
                config,
                data_root,
                **overrides,
                work_dir=f"{name}/interrupted",
                custom_hooks=[dict(type="SignalOneRank")],
            )
        assert Path(name, "interrupted/iter_4.pth").exists(), "A rank left the run before its checkpoint was written."
        torch.distributed.barrier()
        train_small(config, data_root, **overrides, work_dir=f"{name}/interrupted")
        # This run was started by one process.
        train_small(config, data_root, **overrides, work_dir=f"{name}/moved")
        torch.distributed.barrier()
        scores = runs.test(config, f"{name}/uninterrupted", dict(launcher="pytorch"))
        torch.save(scores, f"{name}/scores{get_rank()}.pt")
    train_with_and_without_replays(data_root)


if __name__ == "__main__":
    main(sys.argv[1])
