"""The overlap between the foregrounds of an input and its output."""

from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from i2i_zoo.errors import UserError
from i2i_zoo.evaluation.base import Metric
from i2i_zoo.registry import METRICS
from i2i_zoo.structures.foreground import measure_polarity


@METRICS.register_module()
class ForegroundOverlap(Metric):
    """`foreground_overlap`: the Dice coefficient between the foregrounds of input and output, from 0 to 1.

    Otsu's threshold splits each image into a bright and a dark part. The input's foreground is the part that differs
    from the background in most inputs, and the output's is the part that does so in most real target images. An
    exchange of foreground and background therefore scores near 0, although it keeps every edge.
    """

    names = ("foreground_overlap",)
    greater_is_better = needs_real = scores_inputs = True

    def prepare(self, dataset: Any) -> None:
        if not (polarities := [measure_polarity(image[None]) for image in dataset.targets()]):
            raise UserError("ForegroundOverlap needs real target images, and none can be read.")
        self.is_target_bright = _is_bright(torch.cat(polarities))

    def measure(self, output: Tensor, batch: dict[str, Any]) -> Tensor:
        """Return (N, 3): each input's polarity, and the overlap for a dark and for a bright input foreground."""
        foreground = _find_bright_part(output) == self.is_target_bright
        bright = _find_bright_part(batch["source"])
        overlaps = [2 * (foreground & part).sum(1) / (foreground.sum(1) + part.sum(1)) for part in (~bright, bright)]
        # Two empty foregrounds agree.
        return torch.stack([measure_polarity(batch["source"].cpu()), *overlaps], dim=1).nan_to_num(1)

    def reduce(self, measures: Tensor) -> list[float]:
        return [float(measures[:, 1 + _is_bright(measures[:, 0])].mean())]


def _is_bright(polarities: Tensor) -> bool:
    return bool(polarities.sign().sum() > 0)


def _find_bright_part(images: Tensor) -> Tensor:
    """Return the boolean (N, H * W) result of Otsu's threshold on the brightness of uint8 (N, C, H, W) `images`."""
    gray = images.cpu().float().mean(1).round().byte().numpy()
    return torch.from_numpy(np.stack([cv2.threshold(each, 0, 1, cv2.THRESH_OTSU)[1].ravel() > 0 for each in gray]))
