"""Council-GAN in plain PyTorch, with its phases as in the released trainer: each encodes the batch again.

Like `cut.py`, it imports nothing from i2i_zoo and reads an i2i_zoo state dict. It omits the released trainer's unused
style encoder, and scores each colleague once where that trainer adds a random repeat.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from tests.reference.cut import Weights, apply_conv, clone_trainable, count_children


def generator(w: Weights, name: str, x: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
    """Return the output and its masks."""
    h = F.relu(F.instance_norm(apply_conv(w, f"{name}.stem.conv", x, padding=3)))
    for index in range(2):
        h = F.relu(F.instance_norm(apply_conv(w, f"{name}.down.{index}.conv", h, stride=2, padding=1)))
    blocks = count_children(w, f"{name}.blocks.")
    for index in range(blocks):
        inner = F.relu(F.instance_norm(apply_conv(w, f"{name}.blocks.{index}.first.conv", h, padding=1)))
        h = h + F.instance_norm(apply_conv(w, f"{name}.blocks.{index}.second.conv", inner, padding=1))

    for layer in ("hidden.0", "hidden.2", "styles"):
        z = F.linear(z, w[f"{name}.mapping.{layer}.weight"], w[f"{name}.mapping.{layer}.bias"])
        z = z if layer == "styles" else F.relu(z)

    def apply_adain_conv(layer: str, h: Tensor) -> Tensor:
        nonlocal z
        h = F.instance_norm(apply_conv(w, f"{name}.up.{layer}.conv", h, padding=1))
        beta, gamma, z = z.tensor_split([h.shape[1], 2 * h.shape[1]], dim=1)
        return gamma[..., None, None] * h + beta[..., None, None]

    for index in range(blocks):
        h = h + apply_adain_conv(f"{index}.second", F.relu(apply_adain_conv(f"{index}.first", h)))
    for index in (blocks, blocks + 2):
        h = F.relu(apply_adain_conv(str(index), F.interpolate(h, scale_factor=2)))
        h = F.relu(apply_adain_conv(str(index + 1), h))
    for index in (blocks + 4, blocks + 5):
        h = F.relu(apply_conv(w, f"{name}.up.{index}.conv", h))
    t = torch.tanh(apply_conv(w, f"{name}.to_image.conv", h))
    layers = t.shape[1] // 4
    masks = (torch.tanh(10 * t[:, 3 * layers :]) + 1) / 2
    for k in range(layers):
        x = (1 - masks[:, k : k + 1]) * x + masks[:, k : k + 1] * t[:, 3 * k : 3 * k + 3]
    return x, masks


def discriminator(w: Weights, name: str, x: Tensor) -> list[Tensor]:
    """Return the logit maps of either type of discriminator. A council discriminator's input has six channels."""
    maps = []
    for scale in range(count_children(w, f"{name}.scales.")):
        prefix, h, council = f"{name}.scales.{scale}", x, x.shape[1] == 6
        last = count_children(w, f"{prefix}.") - 1
        for index in range(last):
            stride = 1 if council and index == 0 else 2
            h = F.leaky_relu(apply_conv(w, f"{prefix}.{index}.conv", h, stride, padding=1), 0.2)
        for layer in (f"{last}.0", f"{last}.1") if council else (last,):
            h = apply_conv(w, f"{prefix}.{layer}", h)
        maps.append(h)
        x = F.avg_pool2d(x, 3, 2, 1, count_include_pad=False)
    return maps


def compute_least_squares_loss(maps: Sequence[Tensor], label: int) -> Tensor:
    return sum((logits - label).square().mean() for logits in maps)


def compute_log_loss(maps: Sequence[Tensor], label: int) -> Tensor:
    return sum(F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label)) for logits in maps)


@dataclass
class Hyperparameters:
    """The defaults are the released ones for glasses."""

    gan: float = 24
    discriminator: float = 24
    council: float = 12
    size: float = 57
    binary: float = 10
    tv: float = 2.2
    alpha: float = 0.7
    # The paper's form: log losses summed over colleagues, no matching, separate noise, N discriminator updates.
    paper: bool = False


class PlainCouncil:
    """The weights keep their gradients until their next update."""

    def __init__(self, state: Weights, settings: Hyperparameters) -> None:
        self.weights, self.settings = clone_trainable(state), settings
        self.members = range(count_children(state, "generators."))
        self.adams = {
            (role, i): torch.optim.Adam(
                [value for name, value in self.weights.items() if name.startswith(f"{role}.{i}.")],
                1e-4,
                (0.5, 0.999),
                weight_decay=1e-4,
            )
            for role in ("generators", "discriminators", "council_discriminators")
            for i in self.members
        }
        self.recent = {(term, i): deque([1.0] * 100, 100) for term in ("gan", "council") for i in self.members}

    def step(self, x: Tensor, y: Tensor, draw: Callable[[], Tensor], council: bool = True, focus: bool = True) -> None:
        """`draw` returns a batch of noise."""
        w, s = self.weights, self.settings
        council_cost = compute_log_loss if s.paper else compute_least_squares_loss

        def draw_noises() -> list[Tensor]:
            return [draw() for _ in self.members] if s.paper else [draw()] * len(self.members)

        def generate_fake(i: int, z: Tensor) -> Tensor:
            return generator(w, f"generators.{i}", x, z)[0].detach()

        def compute_council_loss(i: int, output: Tensor, label: int) -> Tensor:
            return council_cost(discriminator(w, f"council_discriminators.{i}", torch.cat([output, x], 1)), label)

        def compute_gan_loss(i: int, image: Tensor, label: int) -> Tensor:
            return compute_least_squares_loss(discriminator(w, f"discriminators.{i}", image), label)

        for _ in self.members if s.paper else [0]:
            for i, z in enumerate(draw_noises()):
                self.update_weights(
                    "discriminators",
                    i,
                    s.discriminator * (compute_gan_loss(i, generate_fake(i, z), 0) + compute_gan_loss(i, y, 1)),
                )
            if council:
                outputs = [(generate_fake(i, z), generate_fake(i, s.alpha * z)) for i, z in enumerate(draw_noises())]
                for i in self.members:
                    terms = [
                        compute_council_loss(i, outputs[i][0], 0) + compute_council_loss(i, outputs[j][1], 1)
                        for j in self.members
                        if j != i
                    ]
                    self.update_weights(
                        "council_discriminators", i, s.council * sum(terms) / (1 if s.paper else len(terms))
                    )

        for i, z in enumerate(draw_noises()):
            output, m = generator(w, f"generators.{i}", x, z)
            gan = compute_gan_loss(i, output, 1)
            self.recent["gan", i].append(gan.item())
            loss = s.gan * gan
            if council:
                term = compute_council_loss(i, output, 1)
                self.recent["council", i].append(term.item())
                matching = sum(self.recent["gan", i]) / sum(self.recent["council", i])
                loss = loss + s.council * term * (len(self.members) - 1 if s.paper else matching)
            if focus:
                variation = (m[:, :, 1:] - m[:, :, :-1]).abs().sum() + (m[..., 1:] - m[..., :-1]).abs().sum()
                loss = loss + s.size * m.mean() ** 2 + s.binary * (1 / ((m - 0.5).abs() + 0.01)).mean()
                loss = loss + s.tv * variation / m.numel()
            self.update_weights("generators", i, loss)

    def update_weights(self, role: str, member: int, loss: Tensor) -> None:
        adam = self.adams[role, member]
        adam.zero_grad()
        loss.backward(inputs=adam.param_groups[0]["params"])
        adam.step()
