"""CycleGAN in plain PyTorch, in the order of its released trainer. Like `cut.py`, it reads an i2i_zoo state dict."""

import random

import torch
import torch.nn.functional as F
from torch import Tensor

from tests.reference.cut import Weights, apply_conv, clone_trainable, count_children, pad_reflect, residual_block


def generator(w: Weights, name: str, x: Tensor) -> Tensor:
    x = F.relu_(F.instance_norm(apply_conv(w, f"{name}.stem.conv", pad_reflect(x, 3))))
    for index in range(2):
        x = F.relu_(F.instance_norm(apply_conv(w, f"{name}.down.{index}.conv", x, stride=2, padding=1)))
    for index in range(count_children(w, f"{name}.blocks.")):
        x = residual_block(w, f"{name}.blocks.{index}", x)
    for index in range(2):
        weight, bias = (w[f"{name}.up.{index}.conv.{part}"] for part in ("weight", "bias"))
        x = F.relu_(F.instance_norm(F.conv_transpose2d(x, weight, bias, stride=2, padding=1, output_padding=1)))
    return torch.tanh(apply_conv(w, f"{name}.to_image.conv", pad_reflect(x, 3)))


def discriminator(w: Weights, name: str, x: Tensor) -> Tensor:
    layers = count_children(w, f"{name}.layers.")
    for index in range(layers):
        x = apply_conv(w, f"{name}.layers.{index}.conv", x, stride=2 if index < layers - 1 else 1, padding=1)
        x = F.leaky_relu(F.instance_norm(x) if index else x, 0.2, inplace=True)
    return apply_conv(w, f"{name}.logits", x, padding=1)


def sample_pool(pool: list[Tensor], fakes: Tensor) -> Tensor:
    returned = []
    for fake in fakes.detach():
        if len(pool) < 50:
            pool.append(fake)
        elif (slot := random.randrange(100)) < 50:
            fake, pool[slot] = pool[slot], fake
        returned.append(fake)
    return torch.stack(returned)


class PlainCycleGAN:
    """The weights keep their gradients until the next step."""

    def __init__(self, state: Weights) -> None:
        self.weights = clone_trainable(state)
        self.adam_g, self.adam_d = (
            torch.optim.Adam([x for name, x in self.weights.items() if name.startswith(role)], 2e-4, (0.5, 0.999))
            for role in ("generators.", "discriminators.")
        )
        self.pools: list[list[Tensor]] = [[], []]

    def step(self, x: Tensor, y: Tensor) -> None:
        w, directions = self.weights, [(0, x, y), (1, y, x)]
        detached = {name: value.detach() for name, value in w.items()}
        self.adam_g.zero_grad()
        fakes, loss = [], x.new_zeros(())
        for index, source, target in directions:
            fakes.append(generator(w, f"generators.{index}", source))
            loss = loss + (discriminator(detached, f"discriminators.{index}", fakes[index]) - 1).square().mean()
            loss = loss + 10 * F.l1_loss(generator(w, f"generators.{1 - index}", fakes[index]), source)
            loss = loss + 5 * F.l1_loss(generator(w, f"generators.{index}", target), target)
        loss.backward()
        self.adam_g.step()

        self.adam_d.zero_grad()
        for index, _, target in directions:
            fake, name = sample_pool(self.pools[index], fakes[index]), f"discriminators.{index}"
            on_fake, on_real = discriminator(w, name, fake), discriminator(w, name, target)
            ((on_fake.square().mean() + (on_real - 1).square().mean()) / 2).backward()
        self.adam_d.step()
