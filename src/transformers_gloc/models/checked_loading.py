"""Loading that refuses a newer or damaged checkpoint. Left alone, transformers fills a gap with random weights."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers.utils import CONFIG_NAME, PROCESSOR_NAME, cached_file

FORMAT_VERSION = 2
HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


def require_known_format(version: int) -> None:
    """Refuse a checkpoint that a later version of this code wrote."""
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This checkpoint has format version {version}, and this code reads up to {FORMAT_VERSION}. "
            "Upgrade transformers_gloc."
        )


@contextmanager
def _reading(name: str | os.PathLike, keywords: Iterable[str]) -> Iterator[None]:
    """Report a failure as damage to the checkpoint, unless it names one of the caller's own `keywords`."""
    try:
        yield
    except (SafetensorError, StrictDataclassError, json.JSONDecodeError, UnicodeError, KeyError, TypeError) as error:
        if isinstance(error, (TypeError, StrictDataclassError)) and any(f"'{word}'" in str(error) for word in keywords):
            raise
        raise OSError(f"The checkpoint {name} is damaged ({type(error).__name__}: {error}).") from error


class CheckedModel:
    """Makes `from_pretrained` raise an `OSError` if the weights and the config disagree.

    Only a head may be new or left over, and only in another class than the one that the checkpoint was saved from.
    """

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        name, options = pretrained_model_name_or_path, {"output_loading_info": True, "ignore_mismatched_sizes": True}
        with _reading(name, kwargs):
            model, report = super().from_pretrained(name, *args, **kwargs | options)  # type: ignore[misc]
        is_saved_class = cls.__name__ in (model.config.architectures or ())
        body = {child for child, _ in model.base_model.named_children()}

        def matters(key: str) -> bool:
            return is_saved_class or key.removeprefix(f"{model.base_model_prefix}.").partition(".")[0] in body

        misshapen = [] if kwargs.get("ignore_mismatched_sizes") else [key for key, *_ in report["mismatched_keys"]]
        faults = {
            "its weights lack": list(filter(matters, report["missing_keys"])),
            "its config has no place for": list(filter(matters, report["unexpected_keys"])),
            "its config gives another shape to": misshapen,
        }
        for fault, keys in faults.items():
            if keys:
                raise OSError(f"The checkpoint {name} is damaged, or mixes the files of two: {fault} {min(keys)}.")
        return (model, report) if kwargs.get("output_loading_info") else model


class CheckedProcessor:
    """Makes `from_pretrained` raise an `OSError` if a processor lacks its settings, or does not fit its model."""

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike, *args: Any, **kwargs: Any) -> Any:
        name = pretrained_model_name_or_path
        options = {option: kwargs[option] for option in HUB_OPTIONS if option in kwargs}
        cached_file(name, PROCESSOR_NAME, **options)
        config_file = None
        with suppress(OSError):  # A processor may be saved without its model.
            config_file = cached_file(name, CONFIG_NAME, **options)
        with _reading(name, kwargs):
            config = dict(json.loads(Path(config_file).read_bytes())) if config_file else {}
            require_known_format(config.get("format_version", FORMAT_VERSION))
            processor = super().from_pretrained(name, *args, **kwargs)  # type: ignore[misc]
        needed = processor.model_settings()
        if hasattr(processor, "tokenizer"):  # A model may have spare rows.
            needed["vocab_size"] = max(len(processor.tokenizer), config.get("vocab_size", 0))
        for field, value in needed.items():
            if config.get(field, value) != value:
                raise OSError(
                    f"The checkpoint {name} is damaged, or mixes the files of two: its processor needs "
                    f"{field} = {value}, and its model has {config[field]}."
                )
        return processor
