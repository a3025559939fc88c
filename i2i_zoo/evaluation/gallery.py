"""The HTML gallery of a test: every input beside its translation, worst first."""

import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import jinja2
import torch
from torch import Tensor

from i2i_zoo.data.images import write_image
from i2i_zoo.evaluation.content import EdgeCorrelation, compute_mean_difference
from i2i_zoo.evaluation.reports import convert_to_array, format_value
from i2i_zoo.utils.files import open_atomic
from i2i_zoo.utils.parallel import count_threads
from i2i_zoo.utils.paths import shorten_absolute_path

# The entries that the page displays at once. The others are in an inert <template>, which loads no image.
PAGE_SIZE = 120
REAL_TARGET_COUNT = 16
_REAL_TARGET_DIRECTORY = "real"


class SortOrder(NamedTuple):
    """How to sort the entries by one measurement, so that the worst is first."""

    label: str
    is_descending: bool


# By the name of the measurement. The page opens with the first one that its entries have.
_SORT_ORDERS = dict(
    mae=SortOrder("largest error against the truth", True),
    edge_correlation=SortOrder("least input structure retained", False),
    change=SortOrder("smallest change from the input", False),
)


class GalleryEntry(NamedTuple):
    """One input of the gallery.

    Attributes:
        name: The POSIX path of its image in the directory of each column.
        size: The width and the height of its images.
        measurements: `edge_correlation` and `change`, the mean absolute difference from 0 to 255, between its input
            and its output. If it has a true translation, also `mae`.
    """

    name: str
    size: tuple[int, int]
    measurements: dict[str, float]


class GalleryWriter:
    """Writes the images of a gallery in worker threads, each column in a subdirectory of `directory`.

    `rgb_bands` is as for `convert_to_array`.

    Attributes:
        column_labels: The labels of the last batch's columns.
    """

    def __init__(self, directory: Path, rgb_bands: Sequence[int] | None = None) -> None:
        self.directory, self.rgb_bands = directory, rgb_bands
        self.column_labels: list[str] = []
        self._executor = ThreadPoolExecutor(count_threads())
        self._pending_entries: list[Future[GalleryEntry]] = []
        self._entries: list[GalleryEntry] = []

    def add_batch(self, names: Sequence[str], columns: Mapping[str, Sequence[Tensor]]) -> None:
        """Start writing the (C, H, W) pixels of each of `names`. `columns` has at least `input` and `output`."""
        # The previous batch was written while this one was translated.
        self._wait_for_entries()
        self.column_labels = list(columns)
        for name, *images in zip(names, *columns.values(), strict=True):
            images_by_label = dict(zip(columns, images, strict=True))
            self._pending_entries.append(self._executor.submit(self._write_entry, name, images_by_label))

    def finish_entries(self) -> list[GalleryEntry]:
        """Wait until all batches are written, stop the threads, and return the entries."""
        self._wait_for_entries()
        self._executor.shutdown()
        return self._entries

    def write_page(
        self,
        title: str,
        entries: Iterable[GalleryEntry],
        real_targets: Iterable[Tensor],
        score_rows: Mapping[str, Mapping[str, float]],
        protocol: Mapping[str, object],
    ) -> Path:
        """Write `index.html`, and return its path.

        Args:
            title: The heading.
            entries: The entries of all processes. A repeated name is shown once.
            real_targets: (C, H, W) pixels of the target domain, of which the first `REAL_TARGET_COUNT` are shown.
            score_rows: The scores by row label and by name. The first row is the model's.
            protocol: The settings of the test. An absolute path among them is shortened, and None is omitted.
        """
        real_target_names = []
        for index, pixels in enumerate(itertools.islice(real_targets, REAL_TARGET_COUNT)):
            real_target_names.append(f"{_REAL_TARGET_DIRECTORY}/{index:02}.png")
            write_image(convert_to_array(pixels, self.rgb_bands), self.directory / real_target_names[-1])
        entries = sorted({entry.name: entry for entry in entries}.values(), key=lambda entry: entry.name)
        sort_orders = {key: order for key, order in _SORT_ORDERS.items() if entries and key in entries[0].measurements}
        if sort_key := next(iter(sort_orders), None):
            entries.sort(key=lambda entry: entry.measurements[sort_key], reverse=sort_orders[sort_key].is_descending)
        page = _load_template().render(
            title=title,
            entries=entries,
            column_labels=self.column_labels,
            sort_orders=sort_orders,
            page_size=PAGE_SIZE,
            real_target_names=real_target_names,
            score_rows=score_rows,
            score_names=list(dict.fromkeys(name for row in score_rows.values() for name in row)),
            protocol={
                key: shorten_absolute_path(format_value(value)) for key, value in protocol.items() if value is not None
            },
        )
        path = self.directory / "index.html"
        with open_atomic(path) as file:
            # A file name that is not valid UTF-8 contains surrogates.
            file.write(page.encode(errors="replace"))
        return path

    def _wait_for_entries(self) -> None:
        self._entries += [future.result() for future in self._pending_entries]
        self._pending_entries = []

    def _write_entry(self, name: str, images: Mapping[str, Tensor]) -> GalleryEntry:
        arrays = {label: convert_to_array(pixels, self.rgb_bands) for label, pixels in images.items()}
        for label, array in arrays.items():
            write_image(array, self.directory / label / name)
        batches = {label: torch.from_numpy(array).permute(2, 0, 1)[None] for label, array in arrays.items()}
        source, output = batches["input"], batches["output"]
        measurements = dict(
            edge_correlation=EdgeCorrelation().measure(output, dict(source=source)).item(),
            change=compute_mean_difference(output, source).item(),
        )
        if "truth" in batches:
            measurements["mae"] = compute_mean_difference(output, batches["truth"]).item()
        return GalleryEntry(name, (output.shape[3], output.shape[2]), measurements)


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= dict(format_value=format_value, quote_path=lambda path: quote(os.fsencode(path)))
    return environment.from_string(files(__package__).joinpath("gallery.html").read_text(encoding="utf-8"))
