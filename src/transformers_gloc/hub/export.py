"""The files of a release. None is copied: the checkpoint is loaded, which checks it, and saved anew.

So nothing else that lies in its folder, or behind a link there, can leave, and the code is that of this package.
"""

import json
import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, ProcessorMixin

from .. import models
from ..errors import InputError
from ..inference.adaptation import load_description_backbone
from ..models.description_backbone import BACKBONE_FOLDER
from .card import Access, licence_notice, model_card
from .checkpoint import Checkpoint, without_path
from .format_1 import replace_names, replace_titles, share_numbers

_WEIGHTS = r"config\.json|model(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index\.json"
#: All that may leave. A Python file is one that transformers took from `models/`.
ALLOWED = re.compile(
    rf"({BACKBONE_FOLDER}/)?({_WEIGHTS})|(generation_config|processor_config|tokenizer|tokenizer_config)\.json"
    r"|ehr_(vocabulary|forecasts)\.safetensors|chat_template\.jinja|\w+\.py|README\.md|LICENSE\.txt"
)
_CLASSES = ("GlocEhrForCausalLM", "HBertModel", "HBertForPreTraining", "HBertForPhenotyping")


def export(checkpoint: Checkpoint, folder: Path, access: Access) -> None:
    """Write the release into the empty `folder`."""
    if checkpoint.lists_rare_codes and not checkpoint.is_open:
        raise InputError(
            "This model lists codes that very few patients have, which can identify them, and its data is not open. "
            "Train it with the default `min_patients`."
        )
    model, processor = _load(checkpoint)
    checkpoint = _made_impersonal(checkpoint, model, processor)
    if not checkpoint.is_hbert:
        if checkpoint.hub_backbone is None:
            load_description_backbone(model).save_pretrained(folder / BACKBONE_FOLDER)
            model.config.description_backbone = None
        model.description_backbone_folder = None  # Saving would copy its files as they are.
    model.config.data_terms = processor.data_terms = checkpoint.terms
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    (folder / "README.md").write_text(model_card(checkpoint, access), encoding="utf-8")
    (folder / "LICENSE.txt").write_text(licence_notice(checkpoint), encoding="utf-8")
    for name, file in files_of(folder).items():
        if not ALLOWED.fullmatch(name):
            file.unlink()
        elif name.endswith("config.json") and name != "processor_config.json":  # That one has fixed fields.
            settings = _without_paths(json.loads(file.read_bytes()))
            file.write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
    type(processor).from_pretrained(folder)  # Fails if its tokenizer needs a file that may not leave.


def _made_impersonal(checkpoint: Checkpoint, model: Any, processor: Any) -> Checkpoint:
    """Take out of `model` and `processor` what format 1 may hold of one patient, and describe the result."""
    if not checkpoint.has_checked_names:
        renamed = replace_titles(processor) if checkpoint.is_hbert else replace_names(model, processor)
        if renamed:
            logging.getLogger(__name__).warning(
                "This model is of a version in which one patient's row could name a code, so the release names %d "
                "codes by the codes themselves. To keep their descriptions, train it again from its source.",
                renamed,
            )
    if checkpoint.min_patients is None:
        share_numbers(processor)
    return replace(checkpoint, processor=processor.to_dict())


def files_of(folder: Path) -> dict[str, Path]:
    return {file.relative_to(folder).as_posix(): file for file in sorted(folder.rglob("*")) if file.is_file()}


def _load(checkpoint: Checkpoint) -> tuple[PreTrainedModel, ProcessorMixin]:
    saved_class = (checkpoint.config.get("architectures") or [None])[0]
    if saved_class not in _CLASSES:
        raise InputError(f"{checkpoint.folder} is damaged: its config names none of {', '.join(_CLASSES)}.")
    processor_class = models.HBertProcessor if checkpoint.is_hbert else models.GlocEhrProcessor
    try:
        processor = processor_class.from_pretrained(checkpoint.folder)
        return getattr(models, saved_class).from_pretrained(checkpoint.folder), processor
    except (OSError, ValueError) as error:
        raise InputError(f"{checkpoint.folder} cannot be loaded. {error}") from None


def _without_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_paths(item) for key, item in value.items() if not key.endswith("name_or_path")}
    if isinstance(value, list):
        return list(map(_without_paths, value))
    return without_path(value) if isinstance(value, str) else value
