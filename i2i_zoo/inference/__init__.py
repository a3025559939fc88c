"""Using trained generators."""

from i2i_zoo.inference.factory import create_model, list_models
from i2i_zoo.inference.translator import Translator

__all__ = ["Translator", "create_model", "list_models"]
