"""GLoC-EHR for Hugging Face: calibrated clinical predictions, with evidence cited from the record.

Every name is imported on first use, so importing the package does not load torch.
"""

from importlib import import_module
from typing import Any

__version__ = "0.2.0"
_EXPORTS = {
    "api": ["Run", "train"],
    "data": ["PreparedDataset", "prepare"],
    "errors": ["InputError"],
    "models": [
        *("EhrQuestionAnsweringPipeline", "GlocEhrConfig", "GlocEhrForCausalLM", "GlocEhrModel", "GlocEhrProcessor"),
        *("HBertConfig", "HBertForPhenotyping", "HBertForPreTraining", "HBertModel", "HBertProcessor"),
    ],
    "training.trainers": [
        *("GlocEhrSFTCollator", "GlocEhrSFTConfig", "GlocEhrSFTTrainer"),
        *("GlocEhrGRPOCollator", "GlocEhrGRPOConfig", "GlocEhrGRPOTrainer"),
        *("correctness_reward", "evidence_reward", "format_reward", "gloc_ehr_reward"),
    ],
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULE_OF[name]}", __name__), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
