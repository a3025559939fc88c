"""Joining the process group of a launcher: torchrun or Slurm's srun."""

import os
import re
import subprocess
from datetime import timedelta

import torch
from mmengine.dist import init_dist, is_distributed
from torch import distributed

from i2i_zoo.engine.config import get_config_section
from i2i_zoo.engine.distributed import set_host_timeout
from i2i_zoo.errors import UserError, check_choice, check_count
from i2i_zoo.registry import Cfg
from i2i_zoo.utils.devices import get_default_device

_DEFAULT_PORT = 29500


def init_process_group(cfg: Cfg) -> None:
    """Join the process group that `launcher` and `env_cfg.dist_cfg` in `cfg` describe, unless there is one already."""
    launcher = cfg.get("launcher", "none")
    check_choice("launcher", launcher, ("none", "pytorch", "slurm"))
    dist_cfg = get_config_section(cfg.get("env_cfg", {}), "dist_cfg", ["backend", "timeout", "port"])
    backend, timeout, port = dist_cfg.get("backend", "nccl"), dist_cfg.get("timeout"), dist_cfg.get("port")
    check_choice("env_cfg.dist_cfg.backend", backend, ("nccl", "gloo"))
    if timeout is not None:
        check_count("env_cfg.dist_cfg.timeout", timeout)
    if port is not None:
        check_count("env_cfg.dist_cfg.port", port, maximum=65535)
    if launcher == "none":
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise UserError("Started by torchrun as one of several processes: add --launcher pytorch.")
        return
    if is_distributed():
        return
    if launcher == "slurm":
        os.environ.update(read_slurm_environment(port))
    elif "RANK" not in os.environ:
        raise UserError("--launcher pytorch needs torchrun: torchrun --nproc-per-node N -m i2i_zoo train ...")
    elif port is not None:
        raise UserError("env_cfg.dist_cfg.port applies to --launcher slurm. For torchrun, use its --master-port.")
    duration = None if timeout is None else timedelta(seconds=timeout)
    if get_default_device().type == "cuda":
        init_dist("pytorch", backend, timeout=timeout)
    else:
        # NCCL requires GPUs, and so does mmengine's `init_dist` with any backend.
        distributed.init_process_group("gloo", timeout=duration)
    set_host_timeout(duration)


def read_slurm_environment(port: int | None) -> dict[str, str]:
    """Return the environment variables that torchrun would set for this task of srun.

    Args:
        port: The port of rank 0. None uses `MASTER_PORT`, or 29500 if that is unset.
    """
    if missing := [name for name in ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID") if name not in os.environ]:
        raise UserError(f"--launcher slurm needs srun, which sets {missing[0]}: srun --ntasks N i2i-zoo train ...")
    # As in `4(x2),3`, for two nodes with four tasks and one with three.
    tasks_per_node = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ["SLURM_NTASKS"]
    return dict(
        RANK=os.environ["SLURM_PROCID"],
        WORLD_SIZE=os.environ["SLURM_NTASKS"],
        # With --gpus-per-task, every task sees its GPU as index 0.
        LOCAL_RANK="0" if torch.cuda.device_count() == 1 else os.environ["SLURM_LOCALID"],
        LOCAL_WORLD_SIZE=re.split(r"[(,]", tasks_per_node)[0],
        MASTER_ADDR=os.environ.get("MASTER_ADDR") or _get_first_hostname(),
        MASTER_PORT=str(port or os.environ.get("MASTER_PORT", _DEFAULT_PORT)),
    )


def _get_first_hostname() -> str:
    """Return the node of rank 0. A job step may use only some of the job's nodes."""
    node_list = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_NODELIST", "")
    try:
        return subprocess.check_output(["scontrol", "show", "hostnames", node_list], text=True).split()[0]
    except (OSError, subprocess.CalledProcessError, IndexError) as error:
        raise UserError(f"scontrol cannot expand the node list '{node_list}' ({error}). Set MASTER_ADDR.") from None
