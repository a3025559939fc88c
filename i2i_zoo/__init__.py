"""A component zoo for unpaired image-to-image translation."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from i2i_zoo.inference import Translator, create_model, list_models

__version__ = "0.1.0.dev0"
__all__ = ["Translator", "__version__", "create_model", "list_models"]


def __getattr__(name: str) -> Any:
    # Imported on first use, because importing torch would add seconds to `i2i-zoo --help`.
    if name in __all__:
        return getattr(importlib.import_module("i2i_zoo.inference"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
