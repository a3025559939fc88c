"""PSNR, SSIM and LPIPS between each output and its true translation, or its input."""

from abc import abstractmethod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from i2i_zoo.errors import UserError, check_choice
from i2i_zoo.evaluation.base import MeanMetric
from i2i_zoo.registry import METRICS
from i2i_zoo.structures.pixels import convert_channels
from i2i_zoo.utils.devices import get_default_device
from i2i_zoo.utils.pretrained import fetch_weights, load_timm_model, read_weights

MAX_PSNR = 100.0
_DOWNLOAD_ADVICE = "LPIPS's parameter `weights` takes a local copy of the file."


class PairMetric(MeanMetric):
    """A score of each output against one other image of its size, averaged over the images.

    Args:
        against: "truth", or "source" for the input, which adds `_source` to the score's name.

    Attributes:
        min_side: The smallest height and width that `compare_images` accepts.
    """

    min_side = 1

    def __init__(self, against: str = "truth") -> None:
        super().__init__()
        check_choice(f"value of {type(self).__name__}'s `against`", against, ("truth", "source"))
        self.against, self.device = against, get_default_device()
        self.needs_truth = self.scores_inputs = against == "truth"
        self.needs_source = not self.needs_truth
        self.names = tuple(name + "_source" * self.needs_source for name in self.names)

    def measure(self, output: Tensor, batch: dict[str, Any]) -> Tensor:
        height, width = output.shape[2:]
        if min(height, width) < self.min_side:
            raise UserError(
                f"{type(self).__name__} needs images of at least {self.min_side}x{self.min_side} pixels, "
                f"not {width}x{height}."
            )
        pair = output, batch[self.against]
        channels = max(images.shape[1] for images in pair)
        return self.compare_images(*(convert_channels(images.to(self.device) / 255, channels) for images in pair))

    @abstractmethod
    def compare_images(self, images: Tensor, references: Tensor) -> Tensor:
        """Return the scores (N,) of `images` against `references`, both (N, C, H, W) in [0, 1]."""


@METRICS.register_module()
class PSNR(PairMetric):
    """`psnr`: the peak signal-to-noise ratio of each image in decibels, at most 100, averaged over the images."""

    names = ("psnr",)
    greater_is_better = True

    def compare_images(self, images: Tensor, references: Tensor) -> Tensor:
        return (-10 * (images - references).square().mean((1, 2, 3)).log10()).clamp(max=MAX_PSNR)


@METRICS.register_module()
class SSIM(PairMetric):
    """`ssim`: the structural similarity of Wang et al. (2004), by torchmetrics, with an 11x11 Gaussian window."""

    names = ("ssim",)
    greater_is_better = True
    min_side = 11

    def compare_images(self, images: Tensor, references: Tensor) -> Tensor:
        from torchmetrics.functional.image import structural_similarity_index_measure

        return structural_similarity_index_measure(images, references, reduction="none", data_range=1.0)  # type: ignore[return-value]


@METRICS.register_module()
class LPIPS(PairMetric):
    """`lpips`: the perceptual distance of Zhang et al. (2018, arXiv 1801.03924), version 0.1, by torchmetrics.

    Args:
        backbone: "alex", or "vgg", whose score is named `lpips_vgg`.
        weights: A file of torchvision's ImageNet weights for the backbone. None downloads them.
    """

    def __init__(self, backbone: str = "alex", weights: str | None = None, **kwargs: Any) -> None:
        check_choice("LPIPS backbone", backbone, ("alex", "vgg"))
        self.names, self.min_side = (("lpips",), 31) if backbone == "alex" else (("lpips_vgg",), 16)
        super().__init__(**kwargs)
        self.network = _build_lpips_network(backbone, weights).to(self.device)

    def compare_images(self, images: Tensor, references: Tensor) -> Tensor:
        rgb = (convert_channels(each, 3).contiguous(memory_format=torch.channels_last) for each in (images, references))
        return self.network(*rgb, normalize=True).flatten()


def _build_lpips_network(backbone: str, weights: str | None) -> nn.Module:
    """Return torchmetrics's private LPIPS module. Its public class takes no weights file, and fails on torch 2.16."""
    from torchmetrics.functional.image import lpips
    from torchvision.models import AlexNet_Weights

    if backbone == "vgg" and weights is None:
        state = load_timm_model("vgg16.tv_in1k", None, _DOWNLOAD_ADVICE).state_dict()
    else:
        state = fetch_weights(weights or AlexNet_Weights.IMAGENET1K_V1.url, _DOWNLOAD_ADVICE)
    network = lpips._LPIPS(pretrained=False, net=backbone, pnet_rand=True)  # type: ignore[arg-type]
    # torchmetrics ships the authors' linear layers, in a file format that `torch.load` no longer opens safely.
    linear_state = read_weights(Path(lpips.__file__).with_name("lpips_models") / f"{backbone}.pth")
    for index, layer in enumerate(network.lins):
        layer.load_state_dict({"model.1.weight": linear_state[f"lin{index}.model.1.weight"]})
    try:
        # The key `features.3.weight` of torchvision is `slice2.3.weight` here.
        keys = network.net.state_dict()
        network.net.load_state_dict({key: state[f"features.{key.partition('.')[2]}"] for key in keys})
    except (LookupError, RuntimeError, TypeError):
        raise UserError(f"'{weights}' does not hold torchvision's weights of LPIPS's backbone '{backbone}'.") from None
    return network.eval().requires_grad_(False)
