"""Stepping a method that is built from a model config alone, and a user's own method."""

import torch

from i2i_zoo.checkpoint.restoring import build_method
from i2i_zoo.engine.optim import SyncedOptimWrapper
from i2i_zoo.models import Method, descend, frozen
from i2i_zoo.registry import MODELS, get_parameters
from tests.helpers import make_random_images, perturb_weights
from tests.methods.components import create_small_config


@MODELS.register_module(force=True)
class UserMethod(Method):
    """Written as docs/how-to/method.md shows, with no knowledge of loss terms."""

    def __init__(
        self,
        generator=dict(type="ResNetGenerator"),
        discriminator=dict(type="PatchGANDiscriminator"),
        gan_loss=dict(type="HingeGANLoss"),
        **common,
    ):
        super().__init__(generator, **common)
        self.discriminator = MODELS.build(discriminator, default_args=dict(in_channels=self.target_channels))
        self.gan_loss = MODELS.build(gan_loss)

    def optimized(self):
        return dict(generator=[self.generator], discriminator=[self.discriminator])

    def step(self, source, target, optimizers, iteration):
        fake = self.generator(source)

        logits = self.discriminator.score_both(fake.detach(), target)
        losses = descend(optimizers["discriminator"], discriminator=self.gan_loss(*logits))

        with frozen(self.discriminator):
            gan = self.gan_loss(self.discriminator(fake))
        return losses | descend(optimizers["generator"], gan=gan)


class ModelHarness:
    """The method `name`, narrow and in float64, with `arguments`. It keeps each parameter's latest gradient.

    With the default `lr` of 0 the weights stay constant, so that gradients can be recomputed after a step.
    """

    def __init__(self, name, lr=0.0, **arguments):
        parameters = get_parameters(MODELS.module_dict[name])
        defaults = dict(num_members=2, council_start=0, focus_start=0, generator_interval=1)
        cfg = create_small_config(name) | {key: value for key, value in defaults.items() if key in parameters}
        torch.manual_seed(0)
        self.model = build_method(cfg | arguments).double()
        self.optimizers, self.gradients = {}, {}
        for key, modules in self.model.get_optimizer_groups().items():
            if trainable := [p for module in modules for p in module.parameters() if p.requires_grad]:
                self.optimizers[key] = SyncedOptimWrapper(torch.optim.Adam(trainable, lr))
        for child in self.model.children():
            # Seeded for each child, so that a term does not change the weights of the networks.
            torch.manual_seed(1)
            perturb_weights(child, 0.1)
        for key, parameter in self.model.named_parameters():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(
                    lambda p, key=key: self.gradients.update({key: p.grad.clone()})
                )
        torch.manual_seed(2)
        channels = dict(source=self.model.source_channels, target=self.model.target_channels)
        self.batch = {key: make_random_images(2, count, 16, 24) for key, count in channels.items()}

    def run_step(self, iteration=0, seed=0):
        torch.manual_seed(seed)
        return self.model.run_step(self.batch, self.optimizers, iteration)
