"""Counting parameters and multiply-accumulate operations (MACs)."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from i2i_zoo.models import DPSA, Attention, Discriminator, FrozenBackbone, Generator, Method, StyleEncoder
from i2i_zoo.structures.condition import Condition
from i2i_zoo.structures.sizes import Size, get_sides
from i2i_zoo.utils.attributes import override_attribute


@dataclass
class Cost:
    """The MACs of one image's forward pass. Norms, activations, biases and resampling are not counted.

    Attributes:
        layers: As papers count: the output elements of each convolution and linear layer, times its fan-in. A
            transposed convolution is counted by its output too, and DPSA as if it projected every token's value.
        attention: The two matrix products of each `Attention` layer.
        executed: The MACs of the convolutions and matrix products that actually run.
    """

    layers: int = 0
    attention: int = 0
    executed: int = 0


def list_networks(model: Method) -> Iterator[tuple[str, int, nn.Module]]:
    """Yield, for each child of `model` that has parameters, its role, its number of copies and the first copy."""
    for name, child in model.named_children():
        copies = list(child) if isinstance(child, nn.ModuleList) else [child]
        if copies and count_parameters(copies[0]):
            yield name.removesuffix("s"), len(copies), copies[0]


def count_parameters(network: nn.Module) -> int:
    """Return the number of scalar parameters of `network`, frozen ones included."""
    return sum(parameter.numel() for parameter in network.parameters())


@torch.no_grad()
def count_macs(network: nn.Module, size: Size) -> Cost | None:
    """Return the cost of `network` for an image of `size`, or None if its input is not an image."""
    if not isinstance(network, Generator | Discriminator | FrozenBackbone | StyleEncoder):
        return None
    cost = Cost()

    def count_layer(layer: Any, inputs: Any, output: Tensor) -> None:
        in_channels = layer.in_features if isinstance(layer, nn.Linear) else layer.in_channels // layer.groups
        cost.layers += output.numel() * in_channels * math.prod(getattr(layer, "kernel_size", ()))

    def count_context(layer: Attention, tokens: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
        key, value = layer.context(tokens, query)
        cost.attention += (query.numel() + tokens.numel()) * key.shape[2]
        cost.layers += tokens.numel() * layer.value.out_features * isinstance(layer, DPSA)
        return key, value

    with ExitStack() as stack:
        for layer in network.eval().modules():
            if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
                stack.enter_context(layer.register_forward_hook(count_layer))
            elif isinstance(layer, Attention):
                stack.enter_context(override_attribute(layer, "context_fn", partial(count_context, layer)))
        # torch has a formula for fused attention on GPUs only.
        cpu_formulas = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _count_attention_flops}
        counter = stack.enter_context(FlopCounterMode(display=False, custom_mapping=cpu_formulas))
        image = torch.zeros(
            1, 3 if isinstance(network, FrozenBackbone) else network.in_channels, *get_sides(size)[::-1]
        )
        if isinstance(network, Generator) and network.num_domains:
            network(image, condition=Condition(domain=torch.zeros(1, dtype=torch.long)))
        else:
            network(image)
    cost.executed = counter.get_total_flops() // 2
    return cost


def _count_attention_flops(query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> int:
    return sdpa_flop_count(query, key, value)
