"""Recognizing the generators that the official CUT, CycleGAN, pix2pix and Council-GAN code has saved."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from i2i_zoo.errors import UserError
from i2i_zoo.utils.pretrained import read_weights

# The tensors of each layer, such as `weight` and `bias`, by the layer's dotted name.
Layers = dict[str, dict[str, Tensor]]

_RUNNING_STATISTICS = {"running_mean", "running_var", "num_batches_tracked"}
_SUPPORTED = "convert reads the ResNets and U-Nets of CUT, CycleGAN and pix2pix, and Council-GAN's generator."
# Other networks that those repositories save, by a pattern for the name of any layer.
_OTHER_NETWORKS = {
    r"mlp_\d": "CUT's projection head (net_F), not its generator (net_G)",
    r"encoder\.convs\.": "a StyleGAN2 generator, which has no equivalent here",
    r"(net|cnns)\.\d": "a discriminator, not a generator",
}


class UnsupportedGeneratorError(UserError):
    """The file `path` cannot be converted, because of `cause`."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"'{path}' is not a generator that can be converted: {cause}.\n{_SUPPORTED}")


class ExternalGenerator(NamedTuple):
    """The generator in one file.

    Attributes:
        path: The file.
        cfg: The config of the equivalent generator in this package.
        channels: Its input and output channels.
        layers: The file's layers that have weights, in the order of that generator's `state_dict`.
        is_reverse: Whether it maps B to A.
    """

    path: Path
    cfg: dict[str, Any]
    channels: list[int]
    layers: Layers
    is_reverse: bool


def group_layers(state: Mapping[str, Tensor]) -> Layers:
    """Return the tensors of `state` by layer, in the same order."""
    layers: Layers = {}
    for key, tensor in state.items():
        layer_name, _, tensor_name = key.rpartition(".")
        layers.setdefault(layer_name, {})[tensor_name] = tensor
    return layers


def read_external_generator(path: Path, image_statistics: bool = False) -> ExternalGenerator:
    """Return the generator in `path`. With `image_statistics`, its batch norms become affine instance norms."""
    state, is_reverse = read_weights(path), path.stem.endswith("G_B")
    if isinstance(state, dict) and list(state) in (["a2b"], ["b2a"]):
        state, is_reverse = next(iter(state.values())), "b2a" in state
    layers = _extract_layers(path, state)
    # CUT's antialiasing stores fixed filters: 3x3 for downsampling, and 4x4 for upsampling.
    filter_sizes = {
        size for name in list(layers) if "filt" in layers[name] for size in layers.pop(name)["filt"].shape[2:]
    }
    for pattern, description in _OTHER_NETWORKS.items():
        if any(re.match(pattern, name) for name in layers):
            raise UnsupportedGeneratorError(path, f"it holds {description}")
    for name, tensors in layers.items():
        if "weight" not in tensors:
            raise UnsupportedGeneratorError(path, f"its layer '{name}' has {', '.join(tensors)} but no weight")

    if _has_kernel(layers, "enc_content.model.0.conv", 7):
        cfg, channels = _describe_council_generator(path, layers)
    elif _has_kernel(layers, "model.model.0", 4):
        cfg, channels = _describe_unet(layers, _detect_norm(layers, image_statistics))
    elif _has_kernel(layers, "model.1", 7):
        cfg, channels = _describe_resnet(path, layers, _detect_norm(layers, image_statistics), filter_sizes)
    else:
        raise UnsupportedGeneratorError(path, _describe_unknown_network(layers))
    if image_statistics and not any("running_mean" in tensors for tensors in layers.values()):
        raise UserError(f"--image-statistics is for batch norm, which '{path}' does not have.")
    return ExternalGenerator(path, cfg, channels, layers, is_reverse)


def _extract_layers(path: Path, state: Any) -> Layers:
    """Return the layers of the file's contents `state` that the official forward pass uses, in the order they run."""
    if not isinstance(state, dict):
        raise UnsupportedGeneratorError(path, f"it holds a {type(state).__name__}, not a state dict")
    if isinstance(state.get("meta"), dict) and "blueprint" in state["meta"]:
        raise UnsupportedGeneratorError(path, "it is already an i2i_zoo checkpoint, which every command opens")
    for key, value in state.items():
        if not isinstance(key, str) or not isinstance(value, Tensor):
            raise UnsupportedGeneratorError(path, f"its entry {key!r} is a {type(value).__name__}, not a named tensor")
    layers = group_layers({key.removeprefix("module."): value for key, value in state.items()})
    # Instance norm's running statistics and Council-GAN's style encoder are unused.
    return {
        name: layers[name]
        for name in sorted(layers, key=_get_sort_key)
        if not layers[name].keys() <= _RUNNING_STATISTICS and not name.startswith("enc_style.")
    }


def _get_sort_key(name: str) -> tuple[int, list[int]]:
    parts = name.split(".")
    return ["enc_content", "dec", "mlp", parts[0]].index(parts[0]), [int(part) for part in parts if part.isdecimal()]


def _has_kernel(layers: Layers, name: str, size: int) -> bool:
    return name in layers and layers[name]["weight"].shape[2:] == (size, size)


def _list_convolutions(layers: Layers) -> list[dict[str, Tensor]]:
    return [tensors for tensors in layers.values() if tensors["weight"].ndim == 4]


def _detect_norm(layers: Layers, image_statistics: bool) -> dict[str, Any] | None:
    """Return the config of the norm in `layers`. The official code omits biases unless its norm is instance norm."""
    if norms := [tensors for tensors in layers.values() if tensors["weight"].ndim == 1]:
        return dict(type="BN" if "running_mean" in norms[0] and not image_statistics else "AffineInstanceNorm")
    return dict(type="InstanceNorm") if "bias" in _list_convolutions(layers)[0] else None


def _describe_unet(layers: Layers, norm_cfg: dict[str, Any] | None) -> tuple[dict[str, Any], list[int]]:
    weights = [tensors["weight"] for tensors in _list_convolutions(layers)]
    cfg = dict(type="UNetGenerator", width=len(weights[0]), num_layers=max(len(weights) // 2, 2), norm_cfg=norm_cfg)
    # The weight of the last layer, a transposed convolution, has its output channels second.
    return cfg, [weights[0].shape[1], weights[-1].shape[1]]


def _describe_resnet(
    path: Path, layers: Layers, norm_cfg: dict[str, Any] | None, filter_sizes: set[int]
) -> tuple[dict[str, Any], list[int]]:
    weights = [tensors["weight"] for tensors in _list_convolutions(layers)]
    if not (blocks := {name.split(".")[1] for name in layers if ".conv_block." in name}):
        raise UnsupportedGeneratorError(path, "its ResNet has no residual blocks")
    cfg: dict[str, Any] = dict(
        type="ResNetGenerator" if 3 in filter_sizes else "CycleGANGenerator",
        width=len(weights[0]),
        num_blocks=len(blocks),
        upsample="bilinear" if 4 in filter_sizes else "transposed",
    )
    norm = {} if norm_cfg == dict(type="InstanceNorm") else dict(norm_cfg=norm_cfg)
    # A block that pads with zeros has no padding layer before its first convolution.
    padding = dict(padding_mode="zeros") if any(name.endswith(".conv_block.0") for name in layers) else {}
    if norm or padding:
        cfg |= dict(norm, block=dict(type="ResidualBlock", **norm, **padding))
    return cfg, [weights[0].shape[1], len(weights[-1])]


def _describe_council_generator(path: Path, layers: Layers) -> tuple[dict[str, Any], list[int]]:
    if not (blocks := {name.split(".")[4] for name in layers if name.startswith("enc_content.model.3.model.")}):
        raise UnsupportedGeneratorError(path, "its content encoder does not have two downsampling stages")
    for name, dimension_count in {"mlp.model.0.fc": 2, "dec.model.9.conv": 4}.items():
        if name not in layers or layers[name]["weight"].ndim != dimension_count:
            raise UnsupportedGeneratorError(path, f"it lacks Council-GAN's layer '{name}'")
    width, channels, _, _ = layers["enc_content.model.0.conv"]["weight"].shape
    mapping_width, noise_dim = layers["mlp.model.0.fc"]["weight"].shape
    focus = dict(type="FocusHead", num_masks=len(layers["dec.model.9.conv"]["weight"]) // (channels + 1))
    cfg = dict(type="CouncilGenerator", width=width, num_blocks=len(blocks), noise_dim=noise_dim)
    return cfg | dict(mapping_width=mapping_width, focus=focus), [channels] * 2


def _describe_unknown_network(layers: Layers) -> str:
    if not layers:
        return "it holds no weights"
    if _has_kernel(layers, "model.0", 4):
        return "it holds a discriminator, not a generator"
    if _has_kernel(layers, "model.0", 7):
        return "its ResNet starts without reflection padding, as only the code of early 2017 did"
    name, tensors = next(iter(layers.items()))
    return f"its first layer, '{name}' with a weight of shape {list(tensors['weight'].shape)}, starts no known network"
