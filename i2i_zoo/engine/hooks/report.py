"""The report of a test."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mmengine.dist import all_gather_object
from mmengine.hooks import Hook
from torch import Tensor

from i2i_zoo.evaluation.gallery import GalleryWriter
from i2i_zoo.evaluation.outputs import get_labeled_images
from i2i_zoo.evaluation.references import REFERENCE_LABELS
from i2i_zoo.utils.files import open_atomic


class ReportHook(Hook):
    """Writes every input and output, an HTML gallery of them and the scores, in the test's log directory.

    Args:
        title: The heading of the gallery.
        protocol: The checkpoint, data and preprocessing of the test, which are recorded beside the scores.
        out: A second file for the scores.
        input_digest: Identifies the checkpoint and the data, so that only a test of the same ones replaces `out`.
    """

    priority = "LOW"

    def __init__(self, title: str, protocol: dict[str, Any], out: Path | None, input_digest: str) -> None:
        self.title, self.protocol, self.out, self.input_digest = title, protocol, out, input_digest

    def before_test(self, runner: Any) -> None:
        self.output_directory = runner.work_directory / runner.timestamp
        self.gallery = GalleryWriter(self.output_directory, runner.cfg.get("rgb_bands"))

    def after_test_iter(self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        labeled_images = [get_labeled_images(sample) for sample in outputs]
        columns = dict(input=data_batch["source"]) | {
            key: [each[key] for each in labeled_images] for key in labeled_images[0]
        }
        if "truth" in data_batch:
            columns["truth"] = data_batch["truth"]
        self.gallery.add_batch(data_batch["name"], columns)

    def after_test_epoch(self, runner: Any, metrics: Any = None) -> None:
        entries = [entry for entries in all_gather_object(self.gallery.finish_entries()) for entry in entries]
        if runner.rank > 0:
            return
        scores_path = self.output_directory / "metrics.json"
        report = {**metrics, "protocol": self.protocol | dict(input_digest=self.input_digest)}
        for path in filter(None, [scores_path, self.out]):
            with open_atomic(path) as file:
                file.write(json.dumps(report, indent=2).encode() + b"\n")
        real_targets: Iterable[Tensor] = getattr(runner.test_dataloader.dataset, "targets", tuple)()
        protocol = dict(self.protocol)
        references = {REFERENCE_LABELS[key]: row for key, row in protocol.pop("references", {}).items()}
        score_rows = dict(outputs=metrics) | references
        page_path = self.gallery.write_page(self.title, entries, real_targets, score_rows, protocol)
        runner.log_message(f"Metrics: {self.out or scores_path}\nGallery: {page_path}")


def read_report_digest(path: Path) -> str | None:
    """Return the `input_digest` in the file `path` if a test wrote it, and otherwise None."""
    try:
        return json.loads(path.read_bytes())["protocol"]["input_digest"]
    except (ValueError, LookupError, TypeError):
        return None
