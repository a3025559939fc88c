"""Any timm network as the encoder of a U-Net."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from i2i_zoo.errors import UserError
from i2i_zoo.models.backbone import TimmFeatureExtractor, convert_timm_errors, normalize_channels

_DOWNLOAD_ADVICE = "The generator's parameter `encoder_weights` takes a local copy of the file."
_MAX_PROBE_SIDE = 256
_DYNAMIC_SIZE_OPTIONS: list[dict[str, Any]] = [
    dict(dynamic_img_size=True, strict_img_size=False),
    dict(dynamic_img_size=True),
]


class TimmEncoder(TimmFeatureExtractor):
    """Maps (B, in_channels, H, W) images in [-1, 1] to feature maps at power-of-two fractions of their size.

    A ViT whose patch size is not a power of two sees the image resized to match. A network that accepts only one size
    sees every image resized to that, and its feature maps are resized back.

    Args:
        name: The model's name, as timm lists it.
        in_channels: The number of input channels. timm adapts the first pretrained layer to them.
        layers: The indices of timm's feature levels; None for its default ones.
        pretrained: Load pretrained weights, and keep the network in evaluation mode, because statistics of training
            batches as small as one image would replace those of its batch norms.
        weights: A local file to load instead of the download.
        is_frozen: Never train the network.

    Attributes:
        channels: The channels of each feature map.
        reductions: The downsampling factor of each feature map.
        min_input_size: The minimum height and width of an input.
    """

    def __init__(
        self,
        name: str,
        in_channels: int,
        layers: Sequence[int] | None,
        pretrained: bool,
        weights: str | None,
        is_frozen: bool,
    ) -> None:
        super().__init__(name, in_channels)
        if layers is not None and (not isinstance(layers, list | tuple) or {*map(type, layers)} != {int}):
            raise UserError(f"The generator's encoder_layers must be a list of level indices, not {layers!r}.")
        if weights is not None and not pretrained:
            raise UserError("The generator's encoder_weights are loaded only with encoder_pretrained=True.")
        options: dict[str, Any] = dict(features_only=True, in_chans=in_channels)
        if layers is not None:
            options["out_indices"] = tuple(layers)
        with convert_timm_errors(f"timm's {self.name} cannot be an encoder with the levels {layers or 'by default'}"):
            options |= self._select_dynamic_size_options(options)
            self.network = self.create_network(pretrained, weights, _DOWNLOAD_ADVICE, **options)
            native_reductions = self.network.feature_info.reduction()
            self.reductions = [1 << (reduction - 1).bit_length() for reduction in native_reductions]
            # The side of the network's input, for each cell of the coarsest feature map.
            self.native_cell_size, self.input_size = max(native_reductions), None
            self.resizes_features, self.min_input_size = False, 1
            self._probe_network(in_channels)
        self.stays_in_eval_mode = pretrained or is_frozen
        self.requires_grad_(not is_frozen).train()

    def _select_dynamic_size_options(self, options: dict[str, Any]) -> dict[str, Any]:
        """Return the options with which a fixed-size ViT or Swin accepts any size, if timm has them for this model."""
        import timm

        for candidate in _DYNAMIC_SIZE_OPTIONS if self.fixed_size else ():
            with suppress(TypeError), torch.device("meta"):
                timm.create_model(self.name, **options | candidate)
                return candidate
        return {}

    @torch.no_grad()
    def _probe_network(self, in_channels: int) -> None:
        """Find the sizes that the network accepts, its channels, and whether its feature maps need resizing."""
        self.network.eval()
        cell_size = max(self.reductions)
        for scale in range(1, max(_MAX_PROBE_SIDE // cell_size, 1) + 1):
            # Rectangular, so that a network that is built for one square size fails on it.
            image = torch.zeros(1, in_channels, cell_size * scale, cell_size * (scale + 1))
            try:
                feature_maps = self(image)
                break
            except (AssertionError, RuntimeError, ValueError):
                if self.fixed_size or image.shape[2] + cell_size > _MAX_PROBE_SIDE:
                    self.input_size = self.fixed_size or _MAX_PROBE_SIDE
                    feature_maps, scale = self(image), 1
                    break
        self.min_input_size = scale * cell_size
        self.channels = [x.shape[1] for x in feature_maps]
        sizes = [x.shape[2:] for x in feature_maps]
        self.resizes_features = self.input_size is not None or sizes != self._get_feature_sizes(image)

    def _get_feature_sizes(self, image: Tensor) -> list[tuple[int, int]]:
        return [(image.shape[2] // reduction, image.shape[3] // reduction) for reduction in self.reductions]

    def train(self, mode: bool = True) -> Self:
        """Set the training `mode`, unless the network is pretrained or frozen."""
        return super().train(mode and not self.stays_in_eval_mode)

    def forward(self, image: Tensor) -> list[Tensor]:
        """Return the feature maps of `image`, each (B, C, H / reduction, W / reduction) and normalized over C."""
        x, cell_size = image, max(self.reductions)
        if self.input_size is not None or self.native_cell_size != cell_size:
            sides = [self.input_size or side // cell_size * self.native_cell_size for side in image.shape[2:]]
            x = F.interpolate(image, sides, mode="bilinear")
        features = [normalize_channels(feature_map) for feature_map in self.extract_features(x)]
        if not self.resizes_features:
            return features
        sizes = self._get_feature_sizes(image)
        return [F.interpolate(x, size, mode="bilinear") for x, size in zip(features, sizes, strict=True)]
