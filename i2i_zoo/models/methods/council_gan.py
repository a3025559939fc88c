"""Council-GAN (Nizan and Tal, 2020, arXiv 1911.10538)."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from mmengine.dist import broadcast, is_distributed
from torch import Tensor, nn

from i2i_zoo.errors import UserError, check_count
from i2i_zoo.models.building import build_network
from i2i_zoo.models.discriminators.base import Discriminator
from i2i_zoo.models.generators.base import Sampler, Translation
from i2i_zoo.models.losses.gan import GANLoss
from i2i_zoo.models.losses.patch_nce import PatchContrast
from i2i_zoo.models.methods.base import Method
from i2i_zoo.models.methods.updates import Losses, Optimizers, descend, frozen
from i2i_zoo.ops.streams import map_on_streams
from i2i_zoo.registry import MODELS, Cfg
from i2i_zoo.structures.pixels import convert_channels

Noises = Sequence[Tensor | None]


@MODELS.register_module()
class CouncilGAN(Method):
    """Several generators, each trained against real images and against the other members' outputs, without a cycle.

    The defaults are the released code's for male to female.

    Args:
        generator, discriminator: The networks of each member.
        council_discriminator: Distinguishes a member's outputs from the other members', given the input.
        num_members: The number of generators.
        gan_loss: The adversarial loss, logged as "gan" and "discriminator".
        council_loss: Logged as "council" and "council_discriminator". With None, the members train independently.
        council_start: The step from which the council discriminators train and `council_loss` applies.
        focus_loss: A loss on the generators' masks, logged as "focus". None disables it.
        focus_start: The step from which `focus_loss` applies.
        alpha: Scales the noise of the other members' outputs that a member is compared with.
        shared_noise: Give all members the same noise, as the released code does. The paper gives each its own.
        discriminator_steps: The number of discriminator updates on one batch, for each generator update. None is
            `num_members`, as in the paper.
        nce_loss: Adds CUT's PatchNCE between each member's input and output, logged as "nce".
        head, taps: The projection head and the feature maps of `nce_loss`, as in CUT.
    """

    discriminators: Any
    council_discriminators: Any
    council_losses: Any
    contrasts: Any

    def __init__(
        self,
        generator: Cfg = dict(type="CouncilGenerator"),
        discriminator: Cfg = dict(type="MultiScaleDiscriminator"),
        council_discriminator: Cfg = dict(type="CouncilDiscriminator"),
        num_members: int = 4,
        gan_loss: Cfg = dict(type="LeastSquaresGANLoss", weight=24.0, discriminator_weight=24.0),
        council_loss: Cfg | None = dict(type="CouncilLoss"),
        council_start: int = 10_000,
        focus_loss: Cfg | None = dict(type="FocusLoss"),
        focus_start: int = 50_000,
        alpha: float = 0.71,
        shared_noise: bool = True,
        discriminator_steps: int | None = 1,
        nce_loss: Cfg | None = None,
        head: Cfg = dict(type="PatchProjectionHead"),
        taps: Sequence[str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(generator, num_members, focus_loss=focus_loss, focus_start=focus_start, **kwargs)
        self.council_start, self.alpha, self.shared_noise = council_start, alpha, shared_noise
        self.discriminator_steps = num_members if discriminator_steps is None else discriminator_steps
        check_count("model.council_start", council_start, minimum=0)
        check_count("model.discriminator_steps", self.discriminator_steps)
        self.gan_loss = build_network(gan_loss, GANLoss)
        self.discriminators, self.contrasts = nn.ModuleList(), nn.ModuleList()
        self.council_discriminators, self.council_losses = nn.ModuleList(), nn.ModuleList()
        for member in self.generators:
            self.discriminators.append(build_network(discriminator, Discriminator, in_channels=self.target_channels))
            if nce_loss is not None:
                self.contrasts.append(PatchContrast(member, taps, head, nce_loss))
        # Built last, so that a seed gives the other networks the same weights with and without a council.
        for _ in self.generators if council_loss is not None and num_members > 1 else ():
            network = build_network(council_discriminator, Discriminator, in_channels=2 * self.target_channels)
            self.council_discriminators.append(network)
            self.council_losses.append(MODELS.build(council_loss, optional_kwargs=dict(num_colleagues=num_members - 1)))

    def optimized(self) -> dict[str, list[nn.Module]]:
        """Each member has its own optimizers, so that gradient clipping does not couple the members."""
        groups: dict[str, list[nn.Module]] = {}
        for i in filter(self.is_local_member, range(self.num_members)):
            groups[f"generator.{i}"] = [self.generators[i], *self.contrasts[i : i + 1]]
            groups[f"discriminator.{i}"] = [self.discriminators[i]]
            groups[f"council_discriminator.{i}"] = [*self.council_discriminators[i : i + 1]]
        return groups

    def get_discriminators(self, generator_index: int) -> list[nn.Module]:
        return [self.discriminators[generator_index]]

    def shard_members(self, rank: int, world_size: int) -> None:
        if world_size > self.num_members:
            raise UserError(f"spread_members cannot shard {self.num_members} members across {world_size} processes.")
        self.host_rank, self.member_hosts = rank, world_size

    def get_loss_start_iterations(self) -> dict[str, int]:
        starts = super().get_loss_start_iterations()
        return dict(council_start=self.council_start) | starts if self.council_losses else starts

    def step(self, source: Tensor, target: Tensor, optimizers: Optimizers, iteration: int) -> Losses:
        """Each logged loss is the mean over the members."""
        council_loss_active = bool(self.council_losses) and iteration >= self.council_start
        # No generator changes before the last phase, so each encodes the batch once.
        taps = self.contrasts[0].taps if self.contrasts else ()
        members = list(filter(self.is_local_member, range(self.num_members)))
        samplers = self._map_members(lambda i: self.generators[i].sampler(source, taps), members)
        logs: list[Losses] = []
        for _ in range(self.discriminator_steps):
            logs += self._train_discriminators(samplers, source, target, optimizers)
            if council_loss_active:
                logs += self._train_council_discriminators(samplers, source, optimizers)
        noises = self.draw_member_noises(source)

        def train_generator(i: int) -> Losses:
            translation = samplers[i](noises[i])
            self.record_tensors(i, output=translation.image, focus_mask=translation.masks)
            losses = self._compute_generator_losses(i, translation, source, council_loss_active, iteration)
            return descend(optimizers[f"generator.{i}"], **losses)

        logs += self._map_members(train_generator, members).values()
        names = dict.fromkeys(name for log in logs for name in log)
        return {name: torch.stack([log[name] for log in logs if name in log]).mean() for name in names}

    def draw_member_noises(self, source: Tensor) -> Noises:
        """Return new noise (N, noise_dim) for each member, for `source` (N, C, H, W)."""
        if self.shared_noise:
            return [self.generator.draw_noise(source)] * self.num_members
        return [member.draw_noise(source) for member in self.generators]

    def _map_members[Result](self, function: Callable[[int], Result], indices: Iterable[int]) -> dict[int, Result]:
        """Return `function(index)` by index. Loss terms and collectives are shared, so they need one stream."""
        indices = list(indices)
        map_fn: Any = map if self._term_bindings or is_distributed() else map_on_streams
        return dict(zip(indices, map_fn(function, indices), strict=True))

    @torch.no_grad()
    def _sample_outputs(self, samplers: Mapping[int, Sampler], noises: Noises) -> dict[int, Tensor]:
        return self._map_members(lambda i: samplers[i](noises[i]).image.detach(), samplers)

    def _train_discriminators(
        self, samplers: Mapping[int, Sampler], source: Tensor, target: Tensor, optimizers: Optimizers
    ) -> Iterable[Losses]:
        fakes = self._sample_outputs(samplers, self.draw_member_noises(source))

        def train_member(i: int) -> Losses:
            self.record_tensors(i, output=fakes[i])
            loss = self.gan_loss(*self.discriminators[i].score_both(fakes[i], target))
            return descend(optimizers[f"discriminator.{i}"], discriminator=loss)

        return self._map_members(train_member, fakes).values()

    def _train_council_discriminators(
        self, samplers: Mapping[int, Sampler], source: Tensor, optimizers: Optimizers
    ) -> Iterable[Losses]:
        noises = self.draw_member_noises(source)
        scaled_noise_outputs = self._sample_outputs(
            samplers, [None if noise is None else self.alpha * noise for noise in noises]
        )
        all_pairs = [_concat_with_source(output, source) for output in self._gather_outputs(scaled_noise_outputs)]
        outputs = self._sample_outputs(samplers, noises)

        def train_member(i: int) -> Losses:
            colleagues = torch.cat(all_pairs[:i] + all_pairs[i + 1 :])
            logits = self.council_discriminators[i].score_both(_concat_with_source(outputs[i], source), colleagues)
            return descend(
                optimizers[f"council_discriminator.{i}"], council_discriminator=self.council_losses[i](*logits)
            )

        return self._map_members(train_member, outputs).values()

    def _gather_outputs(self, outputs: Mapping[int, Tensor]) -> list[Tensor]:
        """Return every member's output, given the local `outputs`. Sharded members communicate nothing else."""
        if self.member_hosts == 1:
            return list(outputs.values())
        gathered = []
        for i in range(self.num_members):
            gathered.append(outputs.get(i, outputs[self.host_rank]).clone(memory_format=torch.contiguous_format))
            broadcast(gathered[i], i % self.member_hosts)
        return gathered

    def _compute_generator_losses(
        self, i: int, translation: Translation, source: Tensor, council_loss_active: bool, iteration: int
    ) -> Losses:
        with frozen(self.discriminators[i], *self.council_discriminators[i : i + 1]):
            gan = self.gan_loss.compute_unweighted_loss(self.discriminators[i](translation.image))
            losses = dict(gan=self.gan_loss.weight * gan)
            if self.council_losses:
                self.council_losses[i].record_gan_loss(gan)
            if council_loss_active:
                logits = self.council_discriminators[i](_concat_with_source(translation.image, source))
                losses["council"] = self.council_losses[i](logits)
        if self.contrasts:
            query_maps = self.generators[i].features(translation.image, self.contrasts[i].taps)
            losses["nce"] = self.contrasts[i](query_maps, translation.taps)
        return losses | self.compute_focus_loss(translation.masks, iteration)


def _concat_with_source(output: Tensor, source: Tensor) -> Tensor:
    """Return a council discriminator's input, in the same memory format whichever rank computed `output`."""
    pair = torch.cat([output, convert_channels(source, output.shape[1])], dim=1)
    return pair.contiguous(memory_format=torch.channels_last)
