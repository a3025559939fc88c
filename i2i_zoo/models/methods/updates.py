"""The functions with which a training step updates its networks."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from mmengine.optim import OptimWrapper
from torch import Tensor, nn

Optimizers = Mapping[str, OptimWrapper]
Losses = dict[str, Tensor]


@contextmanager
def frozen(*networks: nn.Module) -> Iterator[None]:
    """Within this context, gradients propagate through `networks`, but none is computed for their parameters."""
    trainable = [parameter for network in networks for parameter in network.parameters() if parameter.requires_grad]
    for parameter in trainable:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)


def descend(optimizer: OptimWrapper, **losses: Tensor) -> Losses:
    """Backpropagate the sum of the scalar `losses` and step `optimizer`. Returns the losses detached, for the log."""
    optimizer.update_params(sum(losses.values()))
    return {name: loss.detach() for name, loss in losses.items()}


def settle(optimizer: OptimWrapper, **losses: Tensor) -> Losses:
    """Backpropagate the sum of the scalar `losses`, which frees their graph, without stepping `optimizer`.

    The gradients accumulate until the next `descend`. Returns the losses detached.
    """
    optimizer.add_gradient(sum(losses.values()))
    return {name: loss.detach() for name, loss in losses.items()}
