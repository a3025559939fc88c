"""Penalties on the gradient of a discriminator with respect to its input."""

import torch
from torch import Tensor, nn

from i2i_zoo.errors import UserError, check_choice
from i2i_zoo.ops.precision import disable_autocast, upcast_to_float32
from i2i_zoo.registry import MODELS


class InputGradientPenalty(nn.Module):
    """The base class of losses on the gradient of a discriminator's score.

    Args:
        weight: Scales the loss.
        reduction: How a logit map becomes an image's score: "mean", as in the GAN losses, or "sum". The scores of
            several maps are added.
    """

    needs_double_backward = True
    term_section = "model.discriminator_losses"

    def __init__(self, weight: float = 1.0, reduction: str = "mean") -> None:
        super().__init__()
        check_choice("reduction", reduction, ("mean", "sum"))
        self.weight, self.reduction = weight, reduction

    def compute_input_gradients(self, discriminator: nn.Module, images: Tensor) -> Tensor:
        """Return the differentiable gradient of each score with respect to `images` (N, C, H, W), as (N, C * H * W)."""
        if images.shape[1] != (expected := getattr(discriminator, "in_channels", images.shape[1])):
            raise UserError(f"The discriminator has in_channels={expected}, but the input has {images.shape[1]}.")
        images = upcast_to_float32(images.detach()).requires_grad_()
        # These gradients have no loss scale, so they would underflow in float16.
        with disable_autocast(images):
            scores = [getattr(logits.flatten(1), self.reduction)(1).sum() for logits in discriminator(images)]
            (gradients,) = torch.autograd.grad(scores, images, create_graph=True)
        return gradients.flatten(1)


@MODELS.register_module()
class R1Penalty(InputGradientPenalty):
    """R1 (Mescheder et al., 2018, arXiv 1801.04406): half the squared gradient norm on real images.

    `weight` is the paper's gamma.
    """

    default_inputs = ("target",)

    def forward(self, real: Tensor, *, discriminator: nn.Module) -> Tensor:
        """Return the weighted scalar penalty, averaged over `real` (N, C, H, W)."""
        return self.weight / 2 * self.compute_input_gradients(discriminator, real).square().sum(1).mean()


@MODELS.register_module()
class GradientPenalty(InputGradientPenalty):
    """The penalty of WGAN-GP (Gulrajani et al., 2017, arXiv 1704.00028): (gradient norm - 1) squared.

    The gradient is taken at a random point between each real image and a fake one. The paper's `weight` is 10.
    """

    default_inputs = ("target", "output")

    def forward(self, real: Tensor, fake: Tensor, *, discriminator: nn.Module) -> Tensor:
        """Return the weighted scalar penalty, averaged over the pairs of `real` and `fake`, both (N, C, H, W)."""
        real, fake = upcast_to_float32(real), upcast_to_float32(fake)
        points = torch.lerp(fake, real, real.new_empty(len(real), 1, 1, 1).uniform_())
        return self.weight * (self.compute_input_gradients(discriminator, points).norm(dim=1) - 1).square().mean()
