"""Sample grids during training."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mmengine.visualization import LocalVisBackend, MLflowVisBackend

from i2i_zoo.data.images import write_image
from i2i_zoo.data.loading import SampleIndex
from i2i_zoo.engine.hooks.base import PeriodicHook
from i2i_zoo.errors import check_count
from i2i_zoo.evaluation.outputs import generate_outputs
from i2i_zoo.evaluation.reports import render_sample_grid, select_evenly_spaced
from i2i_zoo.models import Generator, Method
from i2i_zoo.registry import HOOKS


@HOOKS.register_module()
class SampleHook(PeriodicHook):
    """Writes `samples/iter_N.png`: a fixed set of inputs above the outputs and masks of each member, or of each domain.

    Args:
        interval: The steps between grids. None is a tenth of the run, clamped between 50 and 5,000.
        num_images: The number of inputs. They are held-out images if the run is validated.
    """

    min_interval = 50

    def __init__(self, interval: int | None = None, num_images: int = 8) -> None:
        super().__init__(interval)
        check_count("SampleHook's num_images", num_images)
        self.num_images = num_images

    def before_train(self, runner: Any) -> None:
        is_held_out = runner.val_loop is not None
        dataset = (runner.val_dataloader if is_held_out else runner.train_dataloader).dataset
        indices = select_evenly_spaced(self.num_images, len(dataset))
        self.items = [dataset[index if is_held_out else SampleIndex(index, index, 1.0)] for index in indices]

    def after_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        if not self.is_due(runner):
            return
        runner.gather_members()
        if runner.rank > 0:
            return
        model, rows = runner.model, dict(input=[item["source"] for item in self.items])
        with runner.use_evaluation_mode():
            for generator, labels in _list_labeled_generators(model):
                for seed, image in enumerate(rows["input"]):
                    (sample,) = generate_outputs([generator], model.normalize_batch(image[None]), [seed])
                    for key, pixels in sample.items():
                        rows.setdefault(labels[key], []).append(pixels)
        if "truth" in self.items[0]:
            rows["truth"] = [item["truth"] for item in self.items]
        grid = render_sample_grid(rows, runner.cfg.get("rgb_bands"))
        write_image(grid, self._get_grid_path(runner, runner.iter + 1))
        for backend in runner.visualizer._vis_backends.values():
            if isinstance(backend, MLflowVisBackend):
                # This backend takes the name as a file's path, and ignores the step.
                backend.add_image(f"samples/iter_{runner.iter + 1}.png", grid, runner.iter + 1)
            elif not isinstance(backend, LocalVisBackend):
                backend.add_image("samples", grid, runner.iter + 1)

    def after_run(self, runner: Any) -> None:
        if (path := self._get_grid_path(runner, runner.iter)).exists():
            runner.log_message(f"See the result in {path}")

    def _get_grid_path(self, runner: Any, step: int) -> Path:
        return runner.work_directory / "samples" / f"iter_{step}.png"


def _list_labeled_generators(model: Method) -> Iterator[tuple[Generator, dict[str, str]]]:
    """Yield each generator of the grid, with the labels of its rows `output` and `mask`."""
    for name in model.domain_names if model.is_domain_conditioned else [None]:
        suffix = "" if name is None else f"\nto {name}"
        for index, member in enumerate(members := model.get_inference_generators(to=name)):
            output, mask = (f"member {index}", f"mask {index}") if len(members) > 1 else ("output", "mask")
            yield member, dict(output=output + suffix, mask=mask + suffix)
