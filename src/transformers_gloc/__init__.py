"""GLoC-EHR for Hugging Face. Its classes are imported on first use, so the command line starts without torch."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"
__all__ = ["EhrQuestionAnsweringPipeline", "GlocEhrConfig", "GlocEhrForCausalLM", "GlocEhrModel", "GlocEhrProcessor"]
__all__ += ["HBertConfig", "HBertForPhenotyping", "HBertForPreTraining", "HBertModel", "HBertProcessor"]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(import_module(".models", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
