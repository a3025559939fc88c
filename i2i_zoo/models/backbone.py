"""timm networks as sources of feature maps."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from i2i_zoo.errors import UserError, check_choice, check_count, check_positive
from i2i_zoo.registry import MODELS
from i2i_zoo.structures.pixels import convert_channels
from i2i_zoo.utils.pretrained import load_timm_model, resolve_timm_name, skip_pretrained_download

_DOWNLOAD_ADVICE = "The backbone's parameter `weights` takes a local copy of the file."
_DEFAULT_SIZE = 224


@contextmanager
def convert_timm_errors(message: str) -> Iterator[None]:
    """Raise the errors with which timm rejects an argument or an input as `UserError`, after `message`."""
    try:
        yield
    except UserError:
        raise
    except (ArithmeticError, AssertionError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(f"{message}: {error}") from None


def normalize_channels(feature_map: Tensor) -> Tensor:
    """Return the layer norm over the channels of a (B, C, h, w) `feature_map`, without affine parameters.

    Feature magnitudes differ by up to 100x between pretrained networks, and between the levels of one network.
    """
    return F.layer_norm(feature_map.permute(0, 2, 3, 1), feature_map.shape[1:2]).permute(0, 3, 1, 2)


class TimmFeatureExtractor(nn.Module):
    """The base of modules that run a timm network on images in [-1, 1]. A subclass sets `network`.

    Args:
        name: The model's name, as timm lists it.
        in_channels: The number of input channels. For other than 3, each is normalized like the mean of R, G and B.

    Attributes:
        fixed_size: The side of the images that the network is built for, or None if it accepts any size.
    """

    network: Any
    mean: Tensor
    std: Tensor

    def __init__(self, name: str, in_channels: int = 3) -> None:
        import timm

        super().__init__()
        self.name = resolve_timm_name(name)
        cfg: Any = timm.get_pretrained_cfg(self.name) or timm.models.PretrainedCfg()
        self.fixed_size = cfg.input_size[1] if cfg.fixed_input_size else None
        for key in ("mean", "std"):
            values = torch.tensor(getattr(cfg, key))[:, None, None]
            self.register_buffer(key, values if in_channels == 3 else values.mean(0, keepdim=True), persistent=False)

    def create_network(self, pretrained: bool, weights: str | None, advice: str, **options: Any) -> Any:
        """Return timm's model, built with `options`. Its weights stay random if a checkpoint is about to supply them.

        Args:
            pretrained: Load the file `weights`, or timm's own weights if that is None.
            advice: Follows the error message if the weights cannot be loaded.
        """
        import timm

        if pretrained and not skip_pretrained_download.get():
            network = load_timm_model(self.name, weights, advice, **options)
        else:
            network = timm.create_model(self.name, **options)
        self.is_nhwc = getattr(network, "output_fmt", None) == "NHWC"
        return network

    def init_weights(self) -> None:
        """Keep the weights when the network that contains this module is initialized."""

    def extract_features(self, image: Tensor) -> list[Tensor]:
        """Normalize `image`, (B, C, H, W) in [-1, 1], and return the network's feature maps, each (B, C', h, w)."""
        features = self.network(((image + 1) / 2 - self.mean) / self.std)
        features = features.values() if isinstance(features, dict) else features
        return [x.permute(0, 3, 1, 2) if self.is_nhwc else x for x in features]


@MODELS.register_module()
class FrozenBackbone(TimmFeatureExtractor):
    """Maps images in [-1, 1] to feature maps of any timm network, which stops at the last of them and never trains.

    Args:
        name: The model's name, as timm lists it. Its weights are downloaded once, and then stored in checkpoints.
        layers: timm's feature levels by number, or submodules by name. None takes all of timm's levels.
        size: Resize images to this side first. None leaves them as they are, unless the network takes only one size.
        zoom: Instead of `size`, resize them by this factor. A ViT then takes any size, to the nearest patch.
        weights: A local file to load instead of the download.
        pretrained: False leaves the weights random.

    Attributes:
        channels: The channels of each feature map.
        min_size: The minimum height and width of an input.
    """

    def __init__(
        self,
        name: str,
        layers: Sequence[int] | Sequence[str] | None = None,
        size: int | None = None,
        zoom: float | None = None,
        weights: str | None = None,
        pretrained: bool = True,
    ) -> None:
        import timm

        super().__init__(name)
        if size is not None:
            check_count("The backbone's size", size)
        if zoom is not None:
            check_positive("The backbone's zoom", zoom)
            if size is not None:
                raise UserError("The backbone takes a size or a zoom, not both. Set one of them to None.")
        if layers is not None and (not isinstance(layers, list | tuple) or {*map(type, layers)} not in ({int}, {str})):
            raise UserError(f"The backbone's layers are a list of level numbers or of module names, not {layers!r}.")
        module_names = [layer for layer in layers or () if isinstance(layer, str)]
        options: dict[str, Any] = {} if module_names else dict(features_only=True)
        if layers and not module_names:
            options["out_indices"] = tuple(layers)
        self.size, self.zoom, has_dynamic_size = size, zoom, bool(zoom and self.fixed_size)
        if has_dynamic_size and module_names:
            raise UserError(f"With a zoom, {self.name} takes its layers by number and not by name.")
        if self.fixed_size and zoom:
            options |= dict(img_size=min(self.fixed_size, _DEFAULT_SIZE), dynamic_img_size=True)
        elif self.fixed_size:
            options["img_size"] = self.size = size or min(self.fixed_size, _DEFAULT_SIZE)

        arguments = f"layers={layers}, size={size}, zoom={zoom}"
        with convert_timm_errors(f"timm's {self.name} gives no feature maps for {arguments}"):
            network = self.create_network(pretrained, weights, _DOWNLOAD_ADVICE, **options)
            for module_name in module_names:
                check_choice(f"layer of {self.name}", module_name, dict(network.named_modules()))
            self.network = timm.models.create_feature_extractor(network, module_names) if module_names else network
            self.patch_size = network.feature_info.reduction(0) if has_dynamic_size else 1
            self.requires_grad_(False).eval()
            shapes = [x.shape for x in self(torch.zeros(1, 3, 128, 128))]
            self.channels = [channels for _, channels, _, _ in shapes]
        self.min_size = 1 if self.size or self.patch_size > 1 else max(-(-128 // shape[2]) for shape in shapes)

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode, whatever `mode` is."""
        return super().train(False)

    def forward(self, image: Tensor) -> list[Tensor]:
        """Return the feature maps, each (B, C, h, w), of `image`, (B, any channels, H, W) in [-1, 1]."""
        # One channel is broadcast after the resize.
        image = image if image.shape[1] == 1 else convert_channels(image, 3)
        if self.size or self.zoom:
            sides = [self.size or self._zoom_side(side) for side in image.shape[2:]]
            image = F.interpolate(image, sides, mode="bilinear", antialias=True)
        return self.extract_features(image)

    def _zoom_side(self, side: int) -> int:
        return max(round(side * (self.zoom or 1) / self.patch_size), 1) * self.patch_size
