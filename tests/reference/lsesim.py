"""LSeSim in plain PyTorch. Like `cut.py`, it reads an i2i_zoo state dict.

As in the released trainer, all of VGG16 runs on every image of every term, and the filters' loss is propagated
through it. Unlike there, windows are gathered from one product instead of being copied in a loop, which is faster.
"""

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor

from tests.reference.cut import Weights, clone_trainable, discriminator, generator
from tests.reference.cyclegan import sample_pool


class PlainLSeSim:
    """The weights keep their gradients until the next step."""

    def __init__(self, state: Weights, window: int = 32, num_patches: int = 256) -> None:
        self.window, self.num_patches = window, num_patches
        self.weights = clone_trainable({name: x for name, x in state.items() if not name.startswith("backbone.")})
        self.vgg = torchvision.models.vgg16().features[:30].to(state["discriminator.logits.bias"])
        prefix = "backbone.network.features."
        self.vgg.load_state_dict({key.removeprefix(prefix): x for key, x in state.items() if prefix in key}, False)
        self.adams = {
            role: torch.optim.Adam([x for name, x in self.weights.items() if name.startswith(role)], 1e-4, (0.5, 0.999))
            for role in ("generators", "discriminator", "head")
        }
        self.pool: list[Tensor] = []

    def step(self, x: Tensor, y: Tensor) -> None:
        w = self.weights
        *_, fake = generator(w, x)
        self.vgg.requires_grad_(True).zero_grad()
        triplet = (
            torch.cat([x, x]),
            torch.cat([fake.detach(), augment_colors(x)]),
            torch.cat([y, augment_colors(y)]).flip(2, 3),
        )
        terms = []
        for layer in self.compute_similarities(w, *triplet):
            a, b, other = (F.normalize(maps, dim=2) for maps in layer)
            logits = torch.cat([a @ b.mT, a @ other.mT, b @ other.mT], 2).flatten(0, 1) / 0.07
            terms.append(F.cross_entropy(logits, torch.arange(a.shape[1], device=x.device).repeat(len(a))))
        self.update_weights("head", torch.stack(terms).mean())

        on_fake, on_real = discriminator(w, sample_pool(self.pool, fake)), discriminator(w, y)
        self.update_weights("discriminator", (on_fake.square().mean() + (on_real - 1).square().mean()) / 2)

        self.vgg.requires_grad_(False)
        detached, terms = {name: value.detach() for name, value in w.items()}, []
        for output, source in self.compute_similarities(detached, fake, x):
            is_selected = output >= output.sort(descending=True).values[..., output.shape[2] // 4, None]
            cosine = F.cosine_similarity(output * is_selected, source * is_selected, dim=2)
            terms.append(F.smooth_l1_loss(cosine, torch.ones_like(cosine)))
        self.update_weights(
            "generators", (discriminator(detached, fake) - 1).square().mean() + 10 * torch.stack(terms).mean()
        )

    def extract_features(self, x: Tensor) -> list[Tensor]:
        mean, std = x.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
        x, maps = ((x + 1) / 2 - mean) / std, []
        for index, layer in enumerate(self.vgg):
            x = layer(x)
            maps += [x] * (index in (11, 18, 22))
        return maps

    def compute_similarities(self, w: Weights, *batches: Tensor) -> list[list[Tensor]]:
        """For each layer, each batch's (images, queries, keys)."""
        layers = []
        for index, maps in enumerate(zip(*map(self.extract_features, batches), strict=True)):
            (height, width), name, size = maps[0].shape[2:], f"head.filters.{index}", self.window
            indices = torch.arange(height * width, device=maps[0].device).view(height, width)
            queries = torch.randperm(height * width, device=indices.device)[: self.num_patches]
            keys = indices.flatten().expand(len(queries), -1)
            if size < min(height, width):
                top, left = (queries // width - size // 2), (queries % width - size // 2)
                corners = top.clamp(0, height - size) * width + left.clamp(0, width - size)
                keys = corners[:, None] + indices[:size, :size].flatten()
            layers.append([])
            for x in maps:
                x = F.relu(F.linear(x.flatten(2).mT, w[f"{name}.0.weight"], w[f"{name}.0.bias"]))
                x = F.linear(x, w[f"{name}.2.weight"])
                x = (x - x.mean(1, keepdim=True)) / x.shape[2] ** 0.5
                layers[-1].append(torch.tanh((x[:, queries] @ x.mT).gather(2, keys.expand(len(x), -1, -1)) / 10))
        return layers

    def update_weights(self, role: str, loss: Tensor) -> None:
        self.adams[role].zero_grad()
        loss.backward()
        self.adams[role].step()


def augment_colors(images: Tensor) -> Tensor:
    """A deterministic substitute for the color jitter, which the released trainer applies outside the step."""
    return images.roll(1, dims=1) / 2
