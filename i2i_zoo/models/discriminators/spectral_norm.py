"""Spectral normalization (Miyato et al., 2018, arXiv 1802.05957)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from i2i_zoo.ops.compile_state import is_compiling_for_speed
from i2i_zoo.ops.precision import disable_autocast

_INITIAL_ITERATION_COUNT = 30
_EPSILON = 1e-12


@torch.library.custom_op("i2i_zoo::copy_buffer", mutates_args=())
def _copy_buffer(buffer: Tensor) -> Tensor:
    """A copy that the compiler cannot elide. Otherwise it saves `buffer` for the backward pass, and then updates it."""
    return buffer.clone()


_copy_buffer.register_fake(lambda buffer: torch.empty_like(buffer))


class SpectralNorm(nn.Module):
    """A parametrization that divides a weight by its largest singular value, estimated by power iteration.

    It differs from `torch.nn.utils.parametrizations.spectral_norm` in three ways. The estimate is computed outside
    autocast. A frozen weight does not update `left_vector`. The stored weight starts with a spectral norm of 1, because
    one Adam step would otherwise overwrite a weight as small as CUT's initialization makes it.

    Args:
        weight: The weight to normalize, (out_channels, in_channels, ...).
        is_transposed: Whether the first two axes of `weight` are swapped, as in a transposed convolution.
        rescale: False keeps the scale of the stored weight, as PyTorch does.

    Attributes:
        left_vector: The estimate of the first left singular vector, (out_channels,). Checkpoints store it.
    """

    left_vector: Tensor

    def __init__(self, weight: Tensor, is_transposed: bool = False, rescale: bool = True) -> None:
        super().__init__()
        self.is_transposed, self.rescale = is_transposed, rescale
        # A private RNG, so that a seed gives all other networks the same weights with and without spectral norm.
        vector = torch.randn(len(self._reshape_to_matrix(weight)), generator=torch.Generator().manual_seed(0))
        self.register_buffer("left_vector", F.normalize(vector, dim=0).to(weight))

    def forward(self, weight: Tensor) -> Tensor:
        """Return `weight` divided by its spectral norm, in the same shape and memory format."""
        return weight / self._estimate_norm(weight, update_vector=self.training and weight.requires_grad)

    def right_inverse(self, weight: Tensor) -> Tensor:
        """Return the tensor to store for a newly assigned `weight`, and fit `left_vector` to it."""
        for _ in range(_INITIAL_ITERATION_COUNT):
            norm = self._estimate_norm(weight, update_vector=True)
        return weight / norm if self.rescale else weight

    def _estimate_norm(self, weight: Tensor, update_vector: bool) -> Tensor:
        """Run one power iteration from `left_vector`, and return the differentiable estimate."""
        with disable_autocast(weight):
            matrix = self._reshape_to_matrix(weight)
            left_vector = _copy_buffer(self.left_vector) if is_compiling_for_speed() else self.left_vector
            right_vector = F.normalize(torch.mv(matrix.detach().T, left_vector), dim=0, eps=_EPSILON)
            product = torch.mv(matrix, right_vector)
            norm = torch.linalg.vector_norm(product)
            if update_vector:
                # A zero or NaN vector would never recover, so such a weight keeps the previous estimate.
                self.left_vector.copy_(torch.where(norm > 0, product / norm, left_vector).detach())
            return norm.clamp(min=_EPSILON)

    def _reshape_to_matrix(self, weight: Tensor) -> Tensor:
        # Column order does not affect singular values, and this order is a view of a channels-last weight.
        return (weight.transpose(0, 1) if self.is_transposed else weight).movedim(1, -1).flatten(1)


def apply_spectral_norm(network: nn.Module, rescale: bool = True) -> None:
    """Normalize the weight of each trainable convolution and linear layer of `network`, in place.

    Frozen layers, such as those of a FrozenBackbone, and layers that already have a parametrization are skipped.
    With `rescale`, each stored weight is scaled to a spectral norm of 1.
    """
    for layer in list(network.modules()):
        if not isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
            continue
        if not parametrize.is_parametrized(layer, "weight") and layer.weight.requires_grad:
            normalization = SpectralNorm(layer.weight.detach(), isinstance(layer, nn.ConvTranspose2d), rescale)
            parametrize.register_parametrization(layer, "weight", normalization)
