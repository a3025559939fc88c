"""The registries, which are children of mmengine's, and their build function, which validates arguments."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from mmengine import registry as mmengine_registries
from mmengine.registry import Registry

from i2i_zoo.errors import UserError, check_count, format_suggestion
from i2i_zoo.utils.equivalents import COMPONENT_EQUIVALENTS, PARAMETER_EQUIVALENTS
from i2i_zoo.utils.limits import PARAMETER_LIMITS

SCOPE = "i2i_zoo"
Cfg = Mapping[str, Any]

# The accepted types and their description, by annotation. A misspelt `false` arrives as a string, which is truthy.
_SCALAR_TYPES: dict[Any, tuple[tuple[type, ...], str]] = {
    bool: ((bool,), "True or False"),
    int: ((int,), "an integer"),
    float: ((int, float), "a number"),
    str: ((str,), "a string"),
}
_SCALAR_TYPES |= {
    annotation | None: ((*types, type(None)), description) for annotation, (types, description) in _SCALAR_TYPES.items()
}
# mmengine leaves `_delete_` in a dict when the base config has nothing to delete.
_RESERVED_KEYS = "type", "_scope_", "_delete_"


class UnknownComponentError(UserError):
    """A config's `type` is not registered.

    Args:
        kind: The name of the registry.
        name: The value of `type`.
        registered_names: The names from which to suggest one.
    """

    def __init__(self, kind: str, name: object, registered_names: Iterable[str]) -> None:
        advice = COMPONENT_EQUIVALENTS.get(str(name).removeprefix("mmagic."))
        super().__init__(f"Unknown {kind} '{name}'. {advice or format_suggestion(name, registered_names)}")
        self.name = name


def get_component(registry: Registry, cfg: Cfg) -> Callable[..., Any]:
    """Return the class that `cfg["type"]` names in `registry`, with or without a scope, as in `mmcv.Resize`.

    Only registered names resolve. `Registry.get` imports any dotted name, so with it a config that is stored in a
    checkpoint could call `os.system`.
    """
    if not isinstance(cfg, Mapping) or "type" not in cfg:
        raise UserError(f"A component is written dict(type=..., ...), but {cfg!r} has no type.")
    name = cfg["type"]
    if callable(name):
        return name
    if cfg.get("_scope_") and "." not in str(name):
        name = f"{cfg['_scope_']}.{name}"
    registry.import_from_location()
    inherited = registry.parent.module_dict if registry.parent else {}
    if registry is MODELS:
        # mmcv's compound layers, such as ConvModule, pass their arguments to `Registry.get`.
        inherited = {key: cls for key, cls in inherited.items() if _get_package(cls) not in ("mmcv", "mmengine")}
    components = {**inherited, **registry.module_dict}
    if "." in str(name):
        components |= {f"{SCOPE}.{key}": cls for key, cls in registry.module_dict.items()}
        components |= {f"{_get_package(cls)}.{key}": cls for key, cls in inherited.items()}
    if not isinstance(name, str) or name not in components:
        raise UnknownComponentError(registry.name, name, components)
    return components[name]


def _get_package(component: Callable[..., Any]) -> str:
    return component.__module__.partition(".")[0]


def get_parameters(component: Callable[..., Any]) -> dict[str, inspect.Parameter] | None:
    """Return the keyword parameters of `component` by name, including those of base classes that get its `**kwargs`.

    Returns None if it accepts any keyword.
    """
    parameters: dict[str, inspect.Parameter] = {}
    positional_kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.VAR_POSITIONAL
    for owner in component.__mro__[:-1] if inspect.isclass(component) else [component]:
        if inspect.isclass(owner) and "__init__" not in vars(owner):
            continue
        signature = inspect.signature(owner.__init__ if inspect.isclass(owner) else owner)
        declared = [p for p in signature.parameters.values() if p.name != "self" and p.kind not in positional_kinds]
        # A subclass may supply an argument that its base requires, so only the first signature has required ones.
        supplied_names = {p.name for p in declared if parameters and p.default is p.empty}
        for p in declared:
            if p.kind is not p.VAR_KEYWORD:
                parameters.setdefault(p.name, p.replace(default=None) if p.name in supplied_names else p)
        if not any(p.kind is p.VAR_KEYWORD for p in declared):
            return parameters
    return None


def check_arguments(component: Callable[..., Any], arguments: Cfg, label: str | None = None) -> None:
    """Raise `UserError` if one of the keyword `arguments` is unknown, missing, of the wrong type or above its limit.

    Args:
        component: The class or function that would be called with `arguments`.
        arguments: Values by parameter name.
        label: The name of `component` in the message. None uses its own.
    """
    parameters = get_parameters(component)
    if parameters is None:
        return
    label = label or component.__name__
    for key, value in arguments.items():
        if key not in parameters:
            advice = PARAMETER_EQUIVALENTS.get(key) or format_suggestion(key, parameters)
            raise UserError(f"{label} has no parameter '{key}'. {advice}".strip())
        types, description = _SCALAR_TYPES.get(parameters[key].annotation, ((object,), ""))
        # Other libraries accept more than their annotations state.
        if not component.__module__.startswith(SCOPE):
            continue
        if not isinstance(value, types):
            raise UserError(f"{label}'s parameter '{key}' must be {description}, not {value!r}.")
        if key in PARAMETER_LIMITS and type(value) is int and value > 0:
            check_count(f"{label}'s {key}", value, maximum=PARAMETER_LIMITS[key])
    for key, parameter in parameters.items():
        if parameter.default is parameter.empty and key not in arguments:
            raise UserError(f"{label} requires the parameter '{key}'.")


def build_component(
    cfg: Cfg, registry: Registry, default_args: Cfg | None = None, optional_kwargs: Cfg | None = None
) -> Any:
    """Return the component that `cfg` describes. This is `build` of every registry.

    Args:
        cfg: The component's `type` and arguments. Any module also takes mmengine's `init_cfg`.
        registry: Where `type` is looked up.
        default_args: Arguments that `cfg` may override.
        optional_kwargs: Like `default_args`, but passed only if the component has a parameter of that name.
    """
    component = get_component(registry, cfg)
    parameters = get_parameters(component)
    arguments = {key: value for key, value in (optional_kwargs or {}).items() if key in (parameters or {})}
    arguments |= {**(default_args or {}), **{key: value for key, value in cfg.items() if key not in _RESERVED_KEYS}}
    is_init_cfg_unknown = registry is MODELS and parameters is not None and "init_cfg" not in parameters
    init_cfg = arguments.pop("init_cfg", None) if is_init_cfg_unknown else None
    check_arguments(component, arguments)
    if registry is TRANSFORMS and _get_package(component) == "mmcv":
        arguments = {key: _resolve_nested_transforms(key, value, optional_kwargs) for key, value in arguments.items()}
    instance = component(**arguments)
    if init_cfg is not None:
        from i2i_zoo.utils.init_cfg import apply_init_cfg

        apply_init_cfg(instance, init_cfg)
    return instance


def _resolve_nested_transforms(key: str, value: Any, optional_kwargs: Cfg | None) -> Any:
    """Resolve the names in the argument `key` of an mmcv transform, which would pass them to `Registry.get`.

    As in mmcv, a name without a scope is first looked up among mmcv's transforms.
    """
    if key == "resize_type":
        return _resolve_nested_transforms("", dict(type=value), None)["type"]
    if isinstance(value, list | tuple):
        return type(value)(_resolve_nested_transforms(key, item, optional_kwargs) for item in value)
    if not (isinstance(value, Mapping) and "type" in value):
        return value
    mmcv_class = None if "_scope_" in value else mmengine_registries.TRANSFORMS.module_dict.get(str(value["type"]))
    cfg = {**value, "type": mmcv_class or get_component(TRANSFORMS, value)}
    if key == "transforms":
        return build_component(cfg, TRANSFORMS, optional_kwargs=optional_kwargs)
    # The outer transform adds arguments to this config before it builds it.
    return {name: _resolve_nested_transforms(name, item, optional_kwargs) for name, item in cfg.items()}


def _create_registry(name: str, parent: Registry, location: str) -> Registry:
    return Registry(name, build_func=build_component, parent=parent, scope=SCOPE, locations=[location])


MODELS = _create_registry("component", mmengine_registries.MODELS, "i2i_zoo.models")
DATASETS = _create_registry("data set", mmengine_registries.DATASETS, "i2i_zoo.data")
TRANSFORMS = _create_registry("transform", mmengine_registries.TRANSFORMS, "i2i_zoo.data")
METRICS = _create_registry("metric", mmengine_registries.METRICS, "i2i_zoo.evaluation")
HOOKS = _create_registry("hook", mmengine_registries.HOOKS, "i2i_zoo.engine.hooks")
OPTIMIZERS = _create_registry("optimizer", mmengine_registries.OPTIMIZERS, "mmengine.optim")
PARAM_SCHEDULERS = _create_registry("scheduler", mmengine_registries.PARAM_SCHEDULERS, "i2i_zoo.engine.schedules")
VISUALIZERS = _create_registry("visualizer", mmengine_registries.VISUALIZERS, "mmengine.visualization")
VISBACKENDS = _create_registry("logging backend", mmengine_registries.VISBACKENDS, "mmengine.visualization")
