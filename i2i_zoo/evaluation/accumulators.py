"""Storage for a metric's per-image measurements until all images have been processed."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor


class Accumulator(ABC):
    """Collects one process's measurements. The rows of all processes are concatenated for `Metric.reduce`."""

    @abstractmethod
    def add_rows(self, rows: Tensor) -> None:
        """Add the measurements of one batch, of shape (N, ...)."""

    @abstractmethod
    def get_rows(self) -> Tensor:
        """Return the accumulated measurements, as a tensor that can be concatenated along its first axis."""


class RowAccumulator(Accumulator):
    """Keeps every row in one growing buffer. A small tensor per batch would fragment the heap."""

    def __init__(self) -> None:
        self.buffer, self.row_count = torch.empty(0), 0

    def add_rows(self, rows: Tensor) -> None:
        start, self.row_count = self.row_count, self.row_count + len(rows)
        if self.row_count > len(self.buffer):
            previous, self.buffer = self.buffer, rows.new_empty(2 * self.row_count, *rows.shape[1:])
            if start:
                self.buffer[:start] = previous[:start]
        self.buffer[start : self.row_count] = rows

    def get_rows(self) -> Tensor:
        # A view would be pickled with the whole buffer.
        return self.buffer[: self.row_count].clone()
