"""Detecting that a generator has stopped changing its inputs."""

from collections import Counter
from contextlib import nullcontext
from typing import Any

import torch
from mmengine.dist import all_gather_object
from torch import Tensor

from i2i_zoo.engine.hooks.base import PeriodicHook
from i2i_zoo.errors import check_count
from i2i_zoo.models import Generator, Method
from i2i_zoo.models.heads.focus import compute_mask_coverage
from i2i_zoo.registry import HOOKS
from i2i_zoo.structures.pixels import convert_channels

# An output equals its input when less than this fraction of its pixels differs by more than this many 8-bit levels.
_MIN_CHANGED_FRACTION, _MAX_UNCHANGED_LEVELS = 0.001, 4
# Masks that cover less than this fraction of the image have collapsed.
_MIN_MASK_COVERAGE = 0.02


@HOOKS.register_module()
class CollapseHook(PeriodicHook):
    """Logs a warning when a generator's output equals its input, and a message when that ends.

    Each check translates one image of the current batch with each generator.

    Args:
        interval: The number of steps between checks.
        patience: The number of consecutive checks with an unchanged image that cause the warning.
    """

    def __init__(self, interval: int = 50, patience: int = 4) -> None:
        super().__init__(interval)
        check_count("CollapseHook's patience", patience)
        self.patience = patience
        self.unchanged_counts: Counter[str] = Counter()

    def after_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        if not self.is_due(runner):
            return
        model, results = runner.model, {}
        # The Triton kernels need no compilation, so a check can use them and the step's precision.
        with (
            runner.use_evaluation_mode(),
            runner.fast_path.use_step_context() if runner.fast_path.uses_kernels else nullcontext(),
        ):
            for index, generator in enumerate(model.generators):
                direction, member = model.directions[index // model.num_members], index % model.num_members
                if runner.rank == member % model.member_hosts:
                    name = f"the {direction} generator" if len(model.directions) > 1 else "the generator"
                    generator = generator.bind_polarity(*model.get_polarity(direction))
                    image = data_batch["source" if direction == "AtoB" else "target"][:1]
                    if model.is_domain_conditioned and "source_domain" in data_batch:
                        # An image may stay unchanged in its own domain.
                        generator = generator.bind_domain(int(data_batch["source_domain"][0].eq(0).all()))
                    results[f"member {member}" if model.num_members > 1 else name] = _measure_change(
                        generator, model.normalize_batch(image)
                    )
        for rank_results in all_gather_object({name: result.tolist() for name, result in results.items()}):
            for name, result in rank_results.items():
                self._record_result(runner, name, *result)

    def _record_result(self, runner: Any, name: str, is_changed: bool, coverage: float) -> None:
        if is_changed:
            if self.unchanged_counts.pop(name, 0) >= self.patience:
                runner.log_message(f"At step {runner.iter + 1}, {name} changes its inputs again.")
            return
        self.unchanged_counts[name] += 1
        if self.unchanged_counts[name] != self.patience:
            return
        warning = f"Warning: at step {runner.iter + 1}, the output of {name} equals its input"
        if coverage < _MIN_MASK_COVERAGE:
            remedy = _suggest_remedy(runner.model, runner.iter)
            warning += f": its masks have collapsed, and cover {coverage:.2%} of the image"
            warning += f". If this persists, restart with {remedy}"
        runner.log_message(f"{warning}.")

    def after_train_epoch(self, runner: Any) -> None:
        if names := [name for name, count in self.unchanged_counts.items() if count >= self.patience]:
            runner.log_message(f"Warning: the output still equals the input for {', '.join(names)}.")


def _suggest_remedy(model: Method, iteration: int) -> str:
    """Return the change to the config that is most likely to prevent collapsed masks."""
    paths = [
        term.path for term in model.generator_terms.values() if "focus_mask" in term.inputs and iteration >= term.start
    ]
    if model.focus_loss is not None and iteration >= model.focus_start:
        paths.append("model.focus_loss")
    return f"lower weights in {' and '.join(paths)}" if paths else "a lower learning rate for the generator"


def _measure_change(generator: Generator, image: Tensor) -> Tensor:
    """Return a pair on the device: whether `generator` changes `image` (1, C, H, W), and its masks' coverage."""
    output, masks, _ = generator.translate(image)
    image = -image if generator.is_inverted[0] != generator.is_inverted[1] else image
    difference = (output - convert_channels(image, output.shape[1])).abs().amax(1)
    is_changed = (difference > _MAX_UNCHANGED_LEVELS / 127.5).float().mean() >= _MIN_CHANGED_FRACTION
    return torch.stack([is_changed, image.new_ones(()) if masks is None else compute_mask_coverage(masks).mean()])
