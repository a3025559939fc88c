"""The model card of a checkpoint, for the Hugging Face hub. It contains no image and no absolute path."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from i2i_zoo import __version__
from i2i_zoo.analysis.comparison import create_comparison_table
from i2i_zoo.analysis.results import Result
from i2i_zoo.analysis.runs import Run
from i2i_zoo.analysis.settings import describe_setting, extract_settings
from i2i_zoo.checkpoint.format import BEST, Checkpoint, list_numbered_checkpoints
from i2i_zoo.checkpoint.hub import URL_PREFIX
from i2i_zoo.checkpoint.preprocessing import describe_scale
from i2i_zoo.data.provenance import encode_provenance
from i2i_zoo.evaluation.reports import format_markdown_table
from i2i_zoo.registry import MODELS

_USAGE = """## Use

```bash
i2i-zoo translate {url} photos/ translated/
```

```python
from i2i_zoo import Translator

Translator.from_checkpoint("{url}")("photo.jpg").save("translated.png")
```"""
_LIMITS = """## Limits

The model can add, remove or change details of an image. It has seen only its training data, so check its
outputs on yours."""


def find_checkpoint_results(path: Path, meta: Mapping[str, Any]) -> list[Result]:
    """Return the validation and the tests of the checkpoint `path`, whose `meta` is given, from its work directory."""
    if "config" not in meta or path not in (*list_numbered_checkpoints(path.parent), path.with_name(BEST)):
        return []
    # A step identifies the weights: best.pth equals the numbered checkpoint of its step.
    results = [each for each in Run(path.parent, "").list_results() if each.step == meta["iter"]]
    return list({(each.kind == "test", each.protocol): each for each in results}.values())


def create_model_card(
    repository_id: str,
    exported: Checkpoint,
    source_meta: Mapping[str, Any],
    results: Sequence[Result],
    license_id: str | None,
) -> str:
    """Return the text of README.md.

    Args:
        repository_id: OWNER/NAME, already validated.
        exported: The checkpoint that is uploaded.
        source_meta: The `meta` of the checkpoint that it was exported from, which may have the training config.
        results: The scores of these weights.
        license_id: The hub's identifier of the license, if any.
    """
    meta, config = exported["meta"], source_meta.get("config", {})
    blueprint, images = meta["blueprint"], meta["images"]
    has_many_domains, data_root = len(blueprint.get("domains", ())) > 2, config.get("data_root", ".")
    facts = {
        "Method": config.get("model", {}).get("type"),
        "Generator": blueprint["generator"]["type"],
        "Stored weights": f"{sum(tensor.numel() for tensor in exported['state_dict'].values()):,}",
        "Council members": blueprint["num_members"] if blueprint["num_members"] > 1 else None,
        "Directions": "into any domain, with --to" if has_many_domains else ", ".join(blueprint["directions"]),
        "Domains": ", ".join(blueprint["domains"]) if "domains" in blueprint else None,
        "Channels": "{} in, {} out".format(*blueprint["channels"]),
        "Inputs": describe_scale(images["resize"], images["size"]),
        "Config": source_meta.get("config_name"),
        "Training data": None if data_root == "." else describe_setting(data_root),
        "Training steps": meta["iter"],
        "Seed": source_meta.get("seed"),
    }
    card_data = ModelCardData(library_name="i2i_zoo", pipeline_tag="image-to-image", license=license_id, tags=["gan"])
    sections = [
        f"---\n{card_data.to_yaml()}\n---",
        f"# `{repository_id.partition('/')[2]}`",
        f"An image-to-image translation model for i2i_zoo {__version__}.",
        _format_pairs("Property", facts),
        _USAGE.format(url=URL_PREFIX + repository_id),
    ]
    if _has_custom_component(blueprint):
        sections.append("It has custom components. Their code is not in this repository, and must be imported first.")
    if results:
        table = create_comparison_table([], [("this model", result) for result in results], ["reference"])
        sections += ["## Scores", table.format_markdown()]
    if config:
        settings = {key: describe_setting(value) for key, value in extract_settings(config).items()}
        sections += ["## Training settings", _format_pairs("Key", settings)]
    return "\n\n".join([*sections, _LIMITS, f"<!-- {encode_provenance(meta['input_digest'])} -->\n"])


def _format_pairs(heading: str, values: Mapping[str, Any]) -> str:
    return format_markdown_table(
        [{heading: key, "Value": str(value)} for key, value in values.items() if value is not None]
    )


def _has_custom_component(blueprint: Mapping[str, Any]) -> bool:
    names = [value for key, value in extract_settings(dict(blueprint)).items() if key.endswith(".type")]
    classes = [MODELS.module_dict[name] for name in names if name in MODELS.module_dict]
    return any(not cls.__module__.startswith(("i2i_zoo.", "torch.")) for cls in classes)
