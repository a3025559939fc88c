"""Building the metrics that report a list of score names."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from i2i_zoo.errors import UserError, format_suggestion
from i2i_zoo.evaluation.base import Metric
from i2i_zoo.evaluation.frechet import BACKBONE_SCORES, INCEPTION_SCORES
from i2i_zoo.evaluation.similarity import PairMetric
from i2i_zoo.registry import METRICS, get_component, get_parameters

# The scores that each argument of `score_directory` adds by default.
DEFAULT_SCORES: dict[str, Sequence[str]] = dict(
    real=(*INCEPTION_SCORES, "swd"),
    source=("structure", "edge_correlation"),
    truth=("psnr", "ssim", "lpips"),
)
_PAIR_CONFIGS = dict(
    psnr=dict(type="PSNR"),
    ssim=dict(type="SSIM"),
    lpips=dict(type="LPIPS"),
    lpips_vgg=dict(type="LPIPS", backbone="vgg"),
)


def build_metrics(names: Sequence[str], options: Mapping[str, Any], available: Collection[str]) -> list[Metric]:
    """Return the metrics that report the scores `names`. Scores on one network's features share a metric.

    Args:
        names: As they are reported.
        options: Arguments of the metrics, by `NAME.PARAMETER`.
        available: The images that there are besides the outputs: any of "real", "source" and "truth".
    """
    configs: dict[str, dict[str, Any]] = {}
    keys_by_name = {}
    for name in dict.fromkeys(names):
        cfg, kind = _create_config(name, "truth" in available)
        keys_by_name[name] = key = repr(cfg)
        if kind:
            configs.setdefault(key, cfg | dict(scores=[]))["scores"].append(kind)
        else:
            configs.setdefault(key, cfg)
    for option, value in options.items():
        name, _, parameter = option.rpartition(".")
        if name not in keys_by_name:
            raise UserError(f"The option '{option}' must be NAME.PARAMETER, with a NAME among: {', '.join(names)}.")
        configs[keys_by_name[name]][parameter] = value
    first_names = {key: name for name, key in reversed(keys_by_name.items())}
    # Every requirement is checked before any weights are downloaded.
    for key, cfg in configs.items():
        _check_available(first_names[key], cfg, available)
    return [_build_metric(first_names[key], cfg) for key, cfg in configs.items()]


def _create_config(name: str, has_truth: bool) -> tuple[dict[str, Any], str | None]:
    """Return the config of the metric that reports `name`, and the entry of its parameter `scores`, if it has one."""
    if name in INCEPTION_SCORES:
        return dict(type="InceptionDistance"), name
    if (stem := name.removesuffix("_source")) in _PAIR_CONFIGS:
        return _PAIR_CONFIGS[stem] | dict(against="truth" if has_truth and stem == name else "source"), None
    if name == "mae":
        return dict(type="PairedError", include_input=False), None
    # A metric with fixed names, such as a user's.
    types = {each: key for key, cls in reversed(METRICS.module_dict.items()) for each in getattr(cls, "names", ())}
    if name in types:
        return dict(type=types[name]), None
    if match := re.fullmatch(f"({'|'.join(BACKBONE_SCORES)})_(.+)", name):
        return dict(type="BackboneDistance", backbone=match[2]), match[1]
    known = [*INCEPTION_SCORES, *_PAIR_CONFIGS, *types, *(f"{kind}_BACKBONE" for kind in BACKBONE_SCORES)]
    raise UserError(f"Unknown metric '{name}'. {format_suggestion(name, known)}")


def _check_available(name: str, cfg: Mapping[str, Any], available: Collection[str]) -> None:
    cls: Any = get_component(METRICS, cfg)
    if not issubclass(cls, Metric):
        raise UserError(f"{cls.__name__} must subclass i2i_zoo.evaluation.Metric.")
    if issubclass(cls, PairMetric):
        required = {cfg.get("against", "truth"): True}
    else:
        needs_source = cls.needs_source and cfg.get("include_input", True)
        required = dict(real=cls.needs_real, source=needs_source, truth=cls.needs_truth)
    for key, is_required in required.items():
        if is_required and key not in available:
            raise UserError(f"The metric '{name}' needs {'--truth or ' * (name in _PAIR_CONFIGS)}--{key}.")


def _build_metric(name: str, cfg: Mapping[str, Any]) -> Metric:
    try:
        metric = METRICS.build(cfg)
    except UserError as error:
        # The lines after the first are advice about the keys of a training config.
        cause, _, advice = str(error).partition("\n")
        if not advice or "weights" not in (get_parameters(get_component(METRICS, cfg)) or {}):
            raise
        raise UserError(
            f"{cause}\nName a local copy with --cfg-options {name}.weights=FILE, or choose other --metrics. swd, psnr, "
            "ssim and edge_correlation need no weights, and frechet_inception_v3.tv_in1k is on the Hugging Face hub."
        ) from None
    if name in _PAIR_CONFIGS and cfg.get("against") == "source":
        # Without true translations, the plain name is the score against the inputs.
        metric.names = tuple(each.removesuffix("_source") for each in metric.names)
    return metric
