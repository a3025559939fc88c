"""The council loss, from Council-GAN (Nizan and Tal, 2020, arXiv 1911.10538), equation 2."""

from collections.abc import Sequence

from torch import Tensor, nn

from i2i_zoo.errors import check_count
from i2i_zoo.models.building import build_network
from i2i_zoo.models.losses.gan import GANLoss
from i2i_zoo.models.training_buffers import RecentMean
from i2i_zoo.registry import MODELS, Cfg


@MODELS.register_module()
class CouncilLoss(nn.Module):
    """One member's GAN loss, with the other members' outputs as the real images and its own as the fakes.

    Args:
        num_colleagues: The number of other members. CouncilGAN supplies it.
        weight: Scales both the generator's and the council discriminator's loss.
        form: The GAN loss whose costs apply. Its own weights do not.
        sum_colleagues: Sum over the other members, as the paper does. False averages, as the released code does.
        match_window: Scale the generator's loss to its ordinary GAN loss, by the ratio of their means over this many
            steps, as the released code does. None disables the scaling, as in the paper.
    """

    def __init__(
        self,
        num_colleagues: int = 3,
        weight: float = 4.0,
        form: Cfg = dict(type="LeastSquaresGANLoss"),
        sum_colleagues: bool = False,
        match_window: int | None = 100,
    ) -> None:
        super().__init__()
        self.weight = weight * (num_colleagues if sum_colleagues else 1)
        self.form = build_network(form, GANLoss)
        if match_window is not None:
            check_count("CouncilLoss's match_window", match_window)
        self.recent_gan, self.recent_own = (RecentMean(match_window) if match_window else None for _ in range(2))

    def forward(self, own: Sequence[Tensor], colleagues: Sequence[Tensor] | None = None) -> Tensor:
        """Return the generator's scalar loss for the logit maps `own` or, given `colleagues`, the discriminator's.

        `colleagues` holds the logit maps of all the other members' outputs, as one batch.
        """
        loss = self.form.compute_unweighted_loss(own, colleagues)
        if colleagues is None and self.recent_gan is not None and self.recent_own is not None:
            # A hinge loss can be negative or zero, which must not reverse the gradient or make it infinite.
            loss = loss * self.recent_gan.values.mean() / self.recent_own(loss.abs()).clamp(min=1e-8)
        return self.weight * loss

    def record_gan_loss(self, gan_loss: Tensor) -> None:
        """Record the member's unweighted scalar `gan_loss` of this step, also before `council_start`."""
        if self.recent_gan is not None:
            self.recent_gan(gan_loss.abs())
