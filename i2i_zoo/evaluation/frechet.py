"""FID, KID, precision and recall, on the features of Inception or of any timm network."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from i2i_zoo.errors import UserError, check_choice, check_count
from i2i_zoo.evaluation.base import DistributionMetric
from i2i_zoo.evaluation.distances import (
    Gaussian,
    compute_frechet_distance,
    compute_kernel_distance,
    compute_precision_recall,
    fit_gaussian,
)
from i2i_zoo.evaluation.feature_cache import active_cache, hash_tensors
from i2i_zoo.evaluation.folding import optimize_frozen_network
from i2i_zoo.registry import METRICS
from i2i_zoo.structures.pixels import convert_channels
from i2i_zoo.utils.devices import get_default_device
from i2i_zoo.utils.pretrained import fetch_weights, load_timm_model, resolve_timm_name

# The names of the same four scores on Inception's features, and their prefixes on a timm network's.
INCEPTION_SCORES = ("fid", "kid", "precision", "recall")
BACKBONE_SCORES = ("frechet", "kernel", "precision", "recall")
_ALTERNATIVES = (
    "With the shipped configs, add one of these to the command:\n"
    "  --cfg-options val_evaluator.fid.weights=FILE   a copy of the weights\n"
    "  --cfg-options val_evaluator.fid=None           rank by SlicedWasserstein, which needs no download"
)
_BACKBONE_ALTERNATIVE = (
    "  --cfg-options val_evaluator.fid.type=BackboneDistance   a timm network's distances, which are not FID"
)


class NetworkDistance(DistributionMetric):
    """The Fréchet and kernel distances, the precision and the recall, on the features of a frozen network.

    Args:
        network: Maps normalized (N, 3, H, W) images to (N, D) features. It is modified in place.
        kinds: Which of `BACKBONE_SCORES` to report.
        names: The score name of each of `kinds`.
        neighbor_count: The k of the k-nearest-neighbor balls of precision and recall.
    """

    def __init__(self, network: nn.Module, kinds: Sequence[str], names: Sequence[str], neighbor_count: int) -> None:
        super().__init__()
        check_count("neighbor_count", neighbor_count)
        self.device = get_default_device()
        self.network = optimize_frozen_network(network, self.device)
        self.kinds, self.names, self.neighbor_count = tuple(kinds), tuple(names), neighbor_count
        self.greater_is_better = self.is_greater_better(self.names[0])
        if any(map(self.is_greater_better, self.names)):
            self.min_image_count = neighbor_count + 1

    def is_greater_better(self, name: str) -> bool:
        return name.startswith(("precision", "recall"))

    @cached_property
    def real_gaussian(self) -> Gaussian:
        """The Gaussian of the real features. It can be assigned instead of calling `prepare`, for that score alone."""
        return fit_gaussian(self.real)

    @cached_property
    def probe_features(self) -> Tensor:
        """The features (1, D) of a fixed image of noise."""
        probe = torch.randint(256, (1, 3, 321, 47), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
        return self.features(probe)

    @cached_property
    def network_digest(self) -> bytes:
        """Identifies the function `features`. The probe reflects the code, the resizing and the device's rounding."""
        return hash_tensors([*self.network.state_dict().values(), self.probe_features])

    def prepare(self, dataset: Any) -> None:
        self.__dict__.pop("real_gaussian", None)
        super().prepare(dataset)

    def get_features(self, images: Tensor) -> Tensor:
        cache = active_cache.get()
        return cache.get_features(images, self.network_digest, self.features) if cache else self.features(images)

    def resize_to_rgb(self, images: Tensor, size: tuple[int, int]) -> Tensor:
        """Convert uint8 (N, C, H, W) `images` to (N, 3, *`size`) in [0, 1] on the network's device, bilinearly."""
        rgb = convert_channels(images.to(self.device) / 255, 3).contiguous(memory_format=torch.channels_last)
        return F.interpolate(rgb, size, mode="bilinear")

    def reduce(self, measures: Tensor) -> list[float]:
        scores = {}
        if "frechet" in self.kinds:
            scores["frechet"] = compute_frechet_distance(measures, self.real_gaussian)
        if "kernel" in self.kinds:
            scores["kernel"] = compute_kernel_distance(measures, self.real)
        if "precision" in self.kinds or "recall" in self.kinds:
            scores["precision"], scores["recall"] = compute_precision_recall(measures, self.real, self.neighbor_count)
        return [scores[kind] for kind in self.kinds]


def _check_scores(scores: str | Sequence[str], choices: Sequence[str]) -> list[str]:
    """Validate a metric's parameter `scores`, and return it as a list."""
    names = [scores] if isinstance(scores, str) else scores
    if not isinstance(names, list | tuple) or not names:
        raise UserError(f"`scores` must be a list of one or more of {', '.join(choices)}, not {scores!r}.")
    for name in names:
        check_choice("score", name, choices)
    return list(names)


@METRICS.register_module()
class InceptionDistance(NetworkDistance):
    """The standard `fid` and `kid`, on pytorch-fid's network.

    Args:
        weights: The file pt_inception-2015-12-05-6726825d.pth. None downloads it into torch's hub cache.
        scores: Which of "fid", "kid", "precision" and "recall" to report.
        neighbor_count: The k of the k-nearest-neighbor balls of precision and recall.
    """

    def __init__(
        self, weights: str | None = None, scores: str | Sequence[str] = ("fid", "kid"), neighbor_count: int = 3
    ) -> None:
        from pytorch_fid import inception

        names = _check_scores(scores, INCEPTION_SCORES)
        state_dict = fetch_weights(weights or inception.FID_WEIGHTS_URL, f"{_ALTERNATIVES}\n{_BACKBONE_ALTERNATIVE}")
        network = _build_fid_inception()
        try:
            network.load_state_dict(state_dict)
        except (RuntimeError, TypeError):
            raise UserError(f"'{weights}' is not FID's Inception, which is {inception.FID_WEIGHTS_URL}") from None
        network.fc = nn.Identity()
        kinds = [BACKBONE_SCORES[INCEPTION_SCORES.index(name)] for name in names]
        super().__init__(network, kinds, names, neighbor_count)

    def features(self, images: Tensor) -> Tensor:
        return self.network(2 * self.resize_to_rgb(images, (299, 299)) - 1)


def _build_fid_inception() -> nn.Module:
    """Return torchvision's Inception v3 with pytorch-fid's blocks, which pool as the TensorFlow original does.

    pytorch-fid's own constructor always downloads the weights, and cannot be given a file.
    """
    from pytorch_fid import inception
    from torchvision.models import Inception3

    network = Inception3(num_classes=1008, aux_logits=False, init_weights=False)
    for suffix, in_channels, pool_channels in (("b", 192, 32), ("c", 256, 64), ("d", 288, 64)):
        setattr(network, f"Mixed_5{suffix}", inception.FIDInceptionA(in_channels, pool_channels))
    for suffix, hidden_channels in zip("bcde", (128, 160, 160, 192), strict=True):
        setattr(network, f"Mixed_6{suffix}", inception.FIDInceptionC(768, hidden_channels))
    network.Mixed_7b, network.Mixed_7c = inception.FIDInceptionE_1(1280), inception.FIDInceptionE_2(2048)
    return network


@METRICS.register_module()
class BackboneDistance(NetworkDistance):
    """The distances of FID and KID on any timm network, as `frechet_BACKBONE` and `kernel_BACKBONE`.

    Images are resized bilinearly to the network's input size, and normalized with its mean and standard deviation.

    Args:
        backbone: The network's name in timm.
        weights: A file of the network's weights. None downloads them from the Hugging Face hub.
        scores: Which of "frechet", "kernel", "precision" and "recall" to report, each as `SCORE_BACKBONE`.
        neighbor_count: The k of the k-nearest-neighbor balls of precision and recall.
    """

    def __init__(
        self,
        backbone: str = "inception_v3.tv_in1k",
        weights: str | None = None,
        scores: str | Sequence[str] = ("frechet", "kernel"),
        neighbor_count: int = 3,
    ) -> None:
        name, kinds = resolve_timm_name(backbone), _check_scores(scores, BACKBONE_SCORES)
        network = load_timm_model(name, weights, _ALTERNATIVES, num_classes=0)
        super().__init__(network, kinds, [f"{kind}_{name}" for kind in kinds], neighbor_count)
        cfg = network.pretrained_cfg
        self.size = cfg["input_size"][1:]
        self.mean, self.std = (torch.tensor(cfg[key], device=self.device)[:, None, None] for key in ("mean", "std"))

    def features(self, images: Tensor) -> Tensor:
        return self.network((self.resize_to_rgb(images, self.size) - self.mean) / self.std)
