"""The state that resuming requires besides the weights: optimizers, schedulers and training buffers."""

from typing import Any

from mmengine.dist import gather_object, is_distributed
from mmengine.utils import apply_to
from torch import Tensor

from i2i_zoo.checkpoint.format import Checkpoint
from i2i_zoo.engine.config import flatten_config
from i2i_zoo.engine.distributed import get_host_group
from i2i_zoo.engine.schedules import apply_validation_scores, get_scheduler_states, load_scheduler_states
from i2i_zoo.models.training_buffers import get_memory_state, load_memory_state


def gather_training_state(runner: Any) -> dict[str, Any]:
    """Return the checkpoint entries of `runner`'s training state, complete on rank 0. Every rank must call this."""
    optimizers = dict(runner.optim_wrapper.items())
    # Unless a council is sharded, every rank has the same optimizers and schedulers, and only rank 0's are stored.
    stored_optimizers = optimizers if runner.rank < runner.model.member_hosts else {}
    local_state = dict(
        optimizer={key: wrapper.optimizer.state_dict() for key, wrapper in stored_optimizers.items()},
        schedules={key: get_scheduler_states(runner.param_schedulers[key]) for key in stored_optimizers},
        memories=get_memory_state(runner.model),
        accumulated={key: wrapper.get_accumulation_state() for key, wrapper in optimizers.items()},
    )
    # Rank 0's state, the largest, is not copied. A pickled GPU tensor would be rebuilt on the sender's GPU, in a new
    # CUDA context of rank 0, and NCCL would stage the bytes on a GPU too.
    payload = apply_to(local_state, lambda x: isinstance(x, Tensor), lambda x: x.cpu()) if runner.rank else None
    gathered = gather_object(payload, group=get_host_group() if is_distributed() else None)
    states: list[Any] = [local_state, *(gathered or [])[1:]]
    merged = {
        name: {key: state[name][key] for state in states for key in state[name]} for name in ("optimizer", "schedules")
    }
    ranks = [{name: state[name] for name in ("memories", "accumulated")} for state in states]
    return merged | dict(ranks=ranks, validation_scores=dict(runner.validation_scores))


def restore_training_state(runner: Any, checkpoint: Checkpoint) -> None:
    """Load the training state of `checkpoint` into `runner`. With more ranks than before, stored ranks are reused."""
    meta, ranks = checkpoint["meta"], checkpoint["ranks"]
    local_state = ranks[runner.rank % len(ranks)]
    load_memory_state(runner.model, local_state["memories"])
    runner.train_loop.iter = meta["iter"]
    runner.validation_scores = scores = dict(checkpoint.get("validation_scores", {}))
    for key, wrapper in runner.optim_wrapper.items():
        state, schedulers = checkpoint["optimizer"][key], runner.param_schedulers[key]
        accumulation = next(rank["accumulated"][key] for rank in [local_state, *ranks] if key in rank["accumulated"])
        wrapper.restore_state(state, **accumulation)
        if _get_schedule_config(meta) == _get_schedule_config(runner.meta):
            load_scheduler_states(schedulers, checkpoint["schedules"][key], state["param_groups"])
            continue
        # The stored states do not apply after a change of length or learning rate, so replay the new schedulers.
        for step in range(1, meta["iter"] + 1):
            for scheduler in schedulers:
                scheduler.step()
            if step in scores:
                apply_validation_scores(schedulers, scores[step])


def _get_schedule_config(meta: dict[str, Any]) -> dict[str, Any]:
    """Return the values in a checkpoint's `meta` that determine the learning rates."""
    return dict(
        flatten_config([meta["max_iters"], meta["config"].get("param_scheduler"), meta["config"]["optim_wrapper"]])
    )
