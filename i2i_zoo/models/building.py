"""Building a component and validating its base class and channels."""

from torch import nn

from i2i_zoo.errors import UserError
from i2i_zoo.registry import MODELS, Cfg


def build_network[Part: nn.Module](cfg: Cfg, role: type[Part], optional_kwargs: Cfg = {}, **channels: int) -> Part:
    """Build a generator, a discriminator or a GAN loss.

    Args:
        cfg: The component's config.
        role: The class that the component must subclass.
        optional_kwargs: Arguments that are passed only if the constructor names them and `cfg` does not.
        **channels: More such arguments, which the component must also expose as attributes of the same value.

    Returns:
        The component. A wrong base class or channel count raises `UserError`.
    """
    network = MODELS.build(cfg, optional_kwargs={**optional_kwargs, **channels})
    name = type(network).__name__
    if not isinstance(network, role):
        raise UserError(f"{name} cannot be the {role.__name__}: it must subclass i2i_zoo.models.{role.__name__}.")
    for attribute, expected in channels.items():
        if (actual := getattr(network, attribute, None)) != expected:
            raise UserError(f"{name} has {attribute}={actual}, but model.channels calls for {expected}.")
    return network
