"""Identifying a data set's source domain by content, because its copies disagree on which domain is A."""

import warnings
from collections.abc import Callable

from i2i_zoo.data.public.sources import Files, SourceFile

# Scores a file, by its name and content: higher for the source domain than for the target domain.
SourceScore = Callable[[str, SourceFile], float]
_SAMPLE_COUNT = 16


def compare_domains(first: Files, second: Files, score_source: SourceScore) -> float:
    """Return a positive number if `first` is the source domain, a negative one if `second` is, or 0 if unclear."""
    mean_scores = []
    for files in (first, second):
        sample = list(files.items())[:: max(len(files) // _SAMPLE_COUNT, 1)]
        mean_scores.append(sum(score_source(name, file) for name, file in sample) / len(sample))
    return mean_scores[0] - mean_scores[1] if abs(mean_scores[0] - mean_scores[1]) > 0.25 else 0


def orient_domains(first: Files, second: Files, score_source: SourceScore) -> list[Files]:
    """Return `first` and `second` in the order source, target. If that is unclear, warn and keep their order."""
    if not (difference := compare_domains(first, second, score_source)):
        directory = str(next(iter(first.values()))).rpartition("/")[0]
        warnings.warn(
            f"Cannot tell from its content whether '{directory}' is the source domain. Check it.", stacklevel=1
        )
    return [second, first] if difference < 0 else [first, second]


def score_selfie(name: str, file: SourceFile) -> float:
    """The `SourceScore` of selfie2anime: selfies are named `female_*`, and anime faces are PNG data named `.jpg`."""
    return name.lower().startswith("female_") + (file.open().read(4) != b"\x89PNG") / 2
