"""The registered components, in configurations small enough for tests."""

from i2i_zoo.models import Discriminator, GANLoss, Generator, Method
from i2i_zoo.registry import MODELS, get_parameters
from tests.helpers import SMALL_BACKBONE

_SMALL_ARGUMENTS = dict(width=4, num_blocks=1, num_layers=2, backbone=SMALL_BACKBONE)


def list_components(predicate):
    """The names of the package's own registered classes that satisfy `predicate`, without those of other tests."""
    return sorted(
        name
        for name, component in MODELS.module_dict.items()
        if component.__module__.startswith("i2i_zoo.") and isinstance(component, type) and predicate(component)
    )


def list_subclasses(base):
    return list_components(lambda component: issubclass(component, base))


def create_small_config(name):
    """A config of the component `name` with narrow networks, also in its default subcomponents."""
    component, cfg = MODELS.module_dict[name], dict(type=name)
    parameters = get_parameters(component) | (get_parameters(getattr(component, "term_adapter", component)) or {})
    for key, parameter in parameters.items():
        if key in _SMALL_ARGUMENTS:
            cfg[key] = _SMALL_ARGUMENTS[key]
        elif key.endswith(("generator", "discriminator", "style_encoder")) and isinstance(parameter.default, dict):
            cfg[key] = parameter.default | create_small_config(parameter.default["type"])
        elif key == "discriminators":
            cfg[key] = [create_small_config(each["type"]) for each in parameter.default]
    return cfg


# The segmenter and its method take label maps. tests/evaluation trains them.
METHOD_NAMES = [name for name in list_subclasses(Method) if name != "Segmentation"]
GENERATOR_NAMES = [name for name in list_subclasses(Generator) if name != "DRNSegmenter"]
DISCRIMINATOR_NAMES = list_subclasses(Discriminator)
GAN_LOSS_NAMES = list_subclasses(GANLoss)
TERM_NAMES = list_components(lambda component: hasattr(component, "default_inputs"))


def get_term_section(name):
    """The key of `model` under which the term `name` belongs."""
    return getattr(MODELS.module_dict[name], "term_section", "model.losses").removeprefix("model.")
