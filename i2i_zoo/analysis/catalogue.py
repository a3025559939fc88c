"""The registered components, grouped by role, for `i2i-zoo list` and the manual."""

import inspect
import re
from typing import Any

from i2i_zoo import models, registry

_HEADING_BASES = dict(methods=models.Method, generators=models.Generator, discriminators=models.Discriminator)
_HEADING_SUFFIXES = dict(losses=("Loss", "Penalty"), heads=("Head",), encoders=("Encoder",), blocks=("",))
_OTHER_REGISTRIES = dict(
    datasets=registry.DATASETS,
    transforms=registry.TRANSFORMS,
    metrics=registry.METRICS,
    schedulers=registry.PARAM_SCHEDULERS,
    hooks=registry.HOOKS,
)


def list_components() -> dict[str, dict[str, Any]]:
    """Return every registered component by heading, and then by name in alphabetical order."""
    groups: dict[str, dict[str, Any]] = {heading: {} for heading in [*_HEADING_BASES, *_HEADING_SUFFIXES]}
    for name, component in registry.MODELS.module_dict.items():
        groups[_get_heading(name, component)][name] = component
    for heading, each in _OTHER_REGISTRIES.items():
        each.import_from_location()
        groups[heading] = each.module_dict
    return {heading: dict(sorted(group.items())) for heading, group in groups.items()}


def _get_heading(name: str, component: Any) -> str:
    headings = [heading for heading, base in _HEADING_BASES.items() if base in getattr(component, "__mro__", ())]
    return [*headings, *(heading for heading, suffixes in _HEADING_SUFFIXES.items() if name.endswith(suffixes))][0]


def get_description(component: Any) -> str:
    """Return the docstring of `component`, and the `Args:` entries of the parameters that it passes to its bases."""
    bases = [base for base in getattr(component, "__mro__", ())[1:] if base.__module__.startswith(registry.SCOPE)]
    parameters, text = registry.get_parameters(component) or {}, _get_docstring(component)
    undocumented = parameters.keys() - {name for names, _ in _parse_arguments(text) for name in names}
    for base in bases:
        entries = [(names, entry) for names, entry in _parse_arguments(_get_docstring(base)) if names & undocumented]
        if entries:
            text += f"\n\nFrom {base.__name__}:\n" + "\n".join(entry for _, entry in entries)
            undocumented -= {name for names, _ in entries for name in names}
    return text


def _parse_arguments(docstring: str) -> list[tuple[set[str], str]]:
    """Return each entry of the `Args:` section of `docstring`: the parameters that it names, and its text."""
    section = docstring.partition("Args:\n")[2].partition("\n\n")[0]
    return [(set(re.findall(r"\w+", entry.partition(":")[0])), entry) for entry in re.split(r"\n(?=    \S)", section)]


def get_summary(component: Any) -> str:
    """Return the first line of the docstring of `component`."""
    return _get_docstring(component).partition("\n")[0]


def _get_docstring(component: Any) -> str:
    return inspect.cleandoc(component.__doc__ or "")


def format_parameters(component: Any) -> list[str]:
    """Return each constructor parameter of `component` as `name=default`, or as `name` if it has no default."""
    parameters = registry.get_parameters(component) or {}
    return [key if each.default is each.empty else f"{key}={each.default!r}" for key, each in parameters.items()]
