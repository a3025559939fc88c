"""Checking that a method and its training data agree on whether the images are paired."""

from collections.abc import Callable
from typing import Any

from i2i_zoo.data.datasets import DirectoryDataset, PairedImages
from i2i_zoo.errors import UserError
from i2i_zoo.models import Method
from i2i_zoo.registry import get_parameters
from i2i_zoo.structures.pairs import PAIRED_PREFIX

_TRUTH_KEYS = {"truth", f"{PAIRED_PREFIX}truth"}


def check_pairs(model: Method, dataset: Any, log_fn: Callable[[str], None]) -> None:
    """Raise `UserError` if `model` requires pairs that `dataset` lacks, or ignores those that it has.

    A custom data set is not checked. `log_fn` receives the number of pairs if only some source images have a truth.
    """
    if not isinstance(dataset, DirectoryDataset):
        return
    name, requires_pairs = type(model).__name__, getattr(model, "requires_pairs", False)
    if isinstance(dataset, PairedImages):
        if not requires_pairs and not _may_compare_with_target(model):
            raise UserError(
                f"{name} ignores the pairing of PairedImages. Train pix2pix/pix2pix, set "
                f"train_dataloader.dataset.type=UnpairedImages, or add a loss: {_format_paired_term('target')}"
            )
        return
    if requires_pairs:
        raise UserError(
            f"{name} requires aligned pairs, but {type(dataset).__name__} draws each target at random. "
            "Set train_dataloader.dataset.type=PairedImages."
        )
    reader = next((cache.reader for cache in dataset.caches if _TRUTH_KEYS & cache.reader.paired.keys()), None)
    if reader is None:
        return
    terms = [*model.generator_terms.values(), *model.discriminator_terms.values()]
    used_names = {*(get_parameters(model.step) or ()), *(each for term in terms for each in term.inputs)}
    if not _TRUTH_KEYS & used_names:
        raise UserError(
            f"{name} ignores train_dataloader.dataset.truth, because no loss has 'truth' in its inputs. Remove that "
            f"key, or add a loss: {_format_paired_term('truth')}"
        )
    if "truth" not in reader.paired:
        log_fn(f"{len(reader.domain)} of {len(dataset.source)} source images have a truth. Each item includes one.")


def _may_compare_with_target(model: Method) -> bool:
    """Return whether a loss of `model` can depend on which target is paired with a source."""
    is_custom_step = not type(model).step.__module__.startswith("i2i_zoo.")
    return is_custom_step or any({"output", "target"} <= {*term.inputs} for term in model.generator_terms.values())


def _format_paired_term(key: str) -> str:
    return f"--cfg-options 'model.losses.paired=dict(type=L1Loss, inputs=[output, {key}], weight=10)'"
