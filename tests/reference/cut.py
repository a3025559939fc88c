"""ITTR and CUT in plain PyTorch: float32, eager, NCHW, in the order of CUT's released trainer.

The benchmark's baseline and the tests' reference. It imports nothing from i2i_zoo, and reads its weights from an
i2i_zoo state dict, so both implementations can start from the same weights.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

Weights = Mapping[str, Tensor]


def apply_conv(w: Weights, name: str, x: Tensor, stride: int = 1, padding: int = 0) -> Tensor:
    weight = w[f"{name}.weight"]
    return F.conv2d(x, weight, w.get(f"{name}.bias"), stride, padding, groups=x.shape[1] // weight.shape[1])


def pad_reflect(x: Tensor, border: int) -> Tensor:
    return F.pad(x, [border] * 4, mode="reflect")


def layer_norm(w: Weights, name: str, x: Tensor) -> Tensor:
    """NCHW in, NHWC out."""
    return F.layer_norm(x.permute(0, 2, 3, 1), x.shape[1:2], w[f"{name}.weight"], w[f"{name}.bias"])


def to_feature_map(tokens: Tensor) -> Tensor:
    return tokens.permute(0, 3, 1, 2).contiguous()


def blur_down(x: Tensor) -> Tensor:
    kernel = x.new_tensor([[1, 2, 1], [2, 4, 2], [1, 2, 1]]) / 16
    return F.conv2d(pad_reflect(x, 1), kernel.repeat(x.shape[1], 1, 1, 1), stride=2, groups=x.shape[1])


def dpsa(w: Weights, name: str, x: Tensor, heads: int = 8) -> Tensor:
    batch, _, height, width = x.shape
    tokens = layer_norm(w, f"{name}.norm", x)
    q, k, v = (
        F.linear(tokens, w[f"{name}.{part}.weight"]).view(batch, height * width, heads, -1).transpose(1, 2)
        for part in ("query", "key", "value")
    )
    q, k = F.normalize(q, dim=-1), F.normalize(k, dim=-1)
    probe, grid = q.sum(2, keepdim=True), k.unflatten(2, (height, width))
    rows = (probe * grid.sum(3)).sum(-1).topk(math.isqrt(height)).indices
    columns = (probe * grid.sum(2)).sum(-1).topk(math.isqrt(width)).indices
    key_indices = (
        (rows[..., None] * width + columns[..., None, :]).flatten(2)[..., None].expand(-1, -1, -1, k.shape[-1])
    )
    out = (q @ k.gather(2, key_indices).transpose(2, 3)).softmax(-1) @ v.gather(2, key_indices)
    return out.transpose(2, 3).reshape(x.shape)


def hybrid_block(w: Weights, name: str, x: Tensor) -> Tensor:
    branches = [apply_conv(w, f"{name}.branches.local", x, padding=1), dpsa(w, f"{name}.branches.attention", x)]
    x = x + apply_conv(w, f"{name}.fuse", torch.cat(branches, 1))
    h = F.gelu(
        F.instance_norm(apply_conv(w, f"{name}.ffn.expand.conv", to_feature_map(layer_norm(w, f"{name}.ffn.norm", x))))
    )
    h = h + F.gelu(F.instance_norm(apply_conv(w, f"{name}.ffn.mix.conv", h, padding=1)))
    return x + F.instance_norm(apply_conv(w, f"{name}.ffn.reduce.conv", h))


def residual_block(w: Weights, name: str, x: Tensor) -> Tensor:
    h = F.relu(F.instance_norm(apply_conv(w, f"{name}.first.conv", pad_reflect(x, 1))), inplace=True)
    return x + F.instance_norm(apply_conv(w, f"{name}.second.conv", pad_reflect(h, 1)))


def clone_trainable(state: Weights) -> Weights:
    return {name: x.detach().clone(memory_format=torch.contiguous_format).requires_grad_() for name, x in state.items()}


def count_children(w: Weights, prefix: str) -> int:
    return len({name.removeprefix(prefix).split(".")[0] for name in w if name.startswith(prefix)})


def generator(w: Weights, x: Tensor) -> Iterator[Tensor]:
    """Yields PatchNCE's five taps, then the image. The keys of `w` determine whether it is ITTR or the ResNet."""
    is_ittr = "generators.0.blocks.0.fuse.weight" in w
    act = F.gelu if is_ittr else F.relu_
    padded = pad_reflect(x, 3)
    yield x if is_ittr else padded
    x = act(F.instance_norm(apply_conv(w, "generators.0.stem.conv", padded)))
    for index in range(2):
        x = apply_conv(w, f"generators.0.down.{index}.conv", x, stride=2 if is_ittr else 1, padding=1)
        yield x
        x = act(F.instance_norm(x)) if is_ittr else blur_down(act(F.instance_norm(x)))
    blocks = count_children(w, "generators.0.blocks.")
    for index in range(blocks):
        x = (hybrid_block if is_ittr else residual_block)(w, f"generators.0.blocks.{index}", x)
        if index in (0, blocks // 2):
            yield x
    for index in range(2):
        x = F.interpolate(x, scale_factor=2, mode="nearest" if is_ittr else "bilinear")
        x = act(F.instance_norm(apply_conv(w, f"generators.0.up.{index}.conv", x, padding=1)))
    yield torch.tanh(apply_conv(w, "generators.0.to_image.conv", pad_reflect(x, 3)))


def discriminator(w: Weights, x: Tensor) -> Tensor:
    layers = count_children(w, "discriminator.layers.")
    for index in range(layers):
        x = apply_conv(w, f"discriminator.layers.{index}.conv", x, padding=1)
        x = F.leaky_relu(F.instance_norm(x) if index else x, 0.2, inplace=True)
        if index < layers - 1:
            x = blur_down(x)
    return apply_conv(w, "discriminator.logits", x, padding=1)


def project(w: Weights, tap: int, x: Tensor, positions: Tensor) -> Tensor:
    z = x.permute(0, 2, 3, 1).flatten(1, 2)[:, positions]
    z = F.relu(F.linear(z, w[f"contrast.head.mlps.{tap}.0.weight"], w[f"contrast.head.mlps.{tap}.0.bias"]))
    z = F.linear(z, w[f"contrast.head.mlps.{tap}.2.weight"], w[f"contrast.head.mlps.{tap}.2.bias"])
    return z / (z.norm(dim=-1, keepdim=True) + 1e-7)


class PlainCUT:
    """CUT's step, or with `fastcut` FastCUT's. The weights keep their gradients until the next step."""

    def __init__(self, state: Weights, fastcut: bool = False) -> None:
        self.weights = clone_trainable(state)
        self.fastcut = fastcut
        self.discriminator = [value for name, value in self.weights.items() if name.startswith("discriminator.")]
        others = [value for name, value in self.weights.items() if not name.startswith("discriminator.")]
        self.adam_d, self.adam_g = (torch.optim.Adam(p, 2e-4, (0.5, 0.999)) for p in (self.discriminator, others))

    def step(
        self, x: Tensor, y: Tensor, mirrored: bool = False, positions: Sequence[Sequence[Tensor]] | None = None
    ) -> dict[str, Tensor]:
        """`positions[term][tap]` replaces the random patches."""
        inputs = x if self.fastcut else torch.cat([x, y])
        *_, outputs = generator(self.weights, inputs.flip(3) if mirrored else inputs)
        fake = outputs[: len(x)]

        self.adam_d.zero_grad()
        on_fake, on_real = discriminator(self.weights, fake.detach()), discriminator(self.weights, y)
        d_loss = (on_fake.square().mean() + (on_real - 1).square().mean()) / 2
        d_loss.backward()
        self.adam_d.step()

        self.adam_g.zero_grad()
        detached = {name: value.detach() for name, value in self.weights.items()}
        gan = (discriminator(detached, fake) - 1).square().mean()
        nce = self.compute_nce_loss(x, fake, mirrored, positions[0] if positions else None)
        if self.fastcut:
            nce = 10 * nce
        else:
            nce = (nce + self.compute_nce_loss(y, outputs[len(x) :], mirrored, positions[1] if positions else None)) / 2
        (gan + nce).backward()
        self.adam_g.step()
        return dict(discriminator=d_loss.detach(), gan=gan.detach(), nce=nce.detach())

    def compute_nce_loss(
        self, source: Tensor, output: Tensor, mirrored: bool, positions: Sequence[Tensor] | None
    ) -> Tensor:
        taps = range(count_children(self.weights, "contrast.head.mlps."))
        losses = []
        for tap, key, query in zip(
            taps, generator(self.weights, source), generator(self.weights, output), strict=False
        ):
            indices = positions[tap] if positions else torch.randperm(key[0, 0].numel(), device=key.device)[:256]
            keys = project(self.weights, tap, key, indices).detach()
            queries = project(self.weights, tap, query.flip(3) if mirrored else query, indices)
            logits = (queries @ keys.transpose(1, 2)).flatten(0, 1) / 0.07
            losses.append(F.cross_entropy(logits, torch.arange(len(indices), device=key.device).repeat(len(source))))
        return torch.stack(losses).mean()
