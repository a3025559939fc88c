"""The loop that validation and testing share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any

from mmengine.evaluator import Evaluator
from mmengine.runner import BaseLoop
from torch.utils.data import DataLoader

from i2i_zoo.data.loading import collate_items, iterate_batches
from i2i_zoo.engine.distributed import broadcast_module_state
from i2i_zoo.evaluation.outputs import derive_image_seeds, generate_outputs
from i2i_zoo.evaluation.references import Item, count_item_bytes
from i2i_zoo.structures.pixels import convert_to_uint8
from i2i_zoo.utils.parallel import group_into_batches, map_in_threads


class ScoreLoop(BaseLoop):
    """Translates and scores every held-out image.

    Args:
        runner: The `Runner`.
        dataloader: Supplies the data set, the batch size and the number of workers.
        evaluator: The metrics.
        mode: "val" or "test", which selects the hook points. A test also translates with every council member, and
            with a second noise vector.
        direction: "AtoB" or "BtoA", which selects the generators.

    Attributes:
        indices: Those of the items that this process translates.
    """

    def __init__(
        self, runner: Any, dataloader: DataLoader, evaluator: Evaluator, mode: str, direction: str = "AtoB"
    ) -> None:
        super().__init__(runner, dataloader)
        self.evaluator = evaluator
        self.mode, self.direction = mode, direction
        self.indices = range(runner.rank, len(self.dataloader.dataset), runner.world_size)

    def run(self, is_cancelled: Callable[[], bool] = bool) -> dict[str, float]:
        """Return the scores by name, or {} if `is_cancelled` returns True before some batch."""
        runner, mode = self.runner, self.mode
        runner.gather_members()
        target_name = getattr(self.dataloader.dataset, "target_name", None)
        members = runner.model.get_inference_generators(self.direction, to=target_name)
        # Each process has its own running statistics, and checkpoints store those of rank 0.
        for member in members:
            broadcast_module_state(0, member, include_parameters=False)
        runner.call_hook(f"before_{mode}")
        runner.call_hook(f"before_{mode}_epoch")
        with runner.use_evaluation_mode(), load_items(self.dataloader, self.indices) as items:
            for index, batch in enumerate(self._collate_by_size(items)):
                if is_cancelled():
                    return {}
                runner.call_hook(f"before_{mode}_iter", batch_idx=index, data_batch=batch)
                images = runner.model.normalize_batch(batch["source"])
                seeds = derive_image_seeds(runner.seed, batch["name"])
                outputs = generate_outputs(members, images, seeds, include_all_members=mode == "test")
                batch |= {key: convert_to_uint8(batch[key]) for key in ("source", "truth") if key in batch}
                self.evaluator.process(outputs, batch)
                runner.call_hook(f"after_{mode}_iter", batch_idx=index, data_batch=batch, outputs=outputs)
            scores = self.evaluator.evaluate(len(self.dataloader.dataset))
        runner.call_hook(f"after_{mode}_epoch", metrics=scores)
        runner.call_hook(f"after_{mode}")
        return scores

    def _collate_by_size(self, items: Iterable[Item]) -> Iterator[Item]:
        batch_size = self.dataloader.batch_size or 1
        groups = group_into_batches(items, lambda item: item["source"].shape, lambda _: batch_size, count_item_bytes)
        return map(collate_items, groups)


def load_items(loader: Any, indices: Sequence[int]) -> AbstractContextManager[Iterable[Item]]:
    """Return the items of `loader` at `indices`, unbatched. Its own batches cannot hold images of several sizes."""
    dataset = loader.dataset
    if getattr(dataset, "is_thread_safe", False):
        return closing(map_in_threads(dataset.__getitem__, indices, count_item_bytes))
    if not loader.num_workers:
        return nullcontext(map(dataset.__getitem__, indices))
    kwargs = {name: getattr(loader, name) for name in ("num_workers", "worker_init_fn", "prefetch_factor")}
    return iterate_batches(DataLoader(dataset, batch_size=None, sampler=indices, **kwargs))
