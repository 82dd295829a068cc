"""A record as text, and the pretrained models that read it."""

from typing import Any

import numpy as np
import torch
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from ...errors import InputError
from ...models.ehr_events import Events
from ...models.ehr_positions import event_tokens, pool
from ...models.ehr_vocabulary import FIRST_CONCEPT_ID, STATISTICS, EhrVocabulary
from ..trainers.precision import has_bf16

LEAST, GREATEST = STATISTICS.index("least"), STATISTICS.index("greatest")


def serialize(events: Events, vocabulary: EhrVocabulary) -> str:
    """One line for each concept, where it last occurred: the static facts, then the latest first, under their days.

    A number comes with its level and, if it varied in that stay, its range.
    """
    starts, stops, statistics = pool(events)
    in_latest_stay = np.unique(events.concept[starts], return_index=True)[1]
    kept = in_latest_stay[np.argsort(np.nan_to_num(events.hours[stops[in_latest_stay] - 1], nan=-1), kind="stable")]
    latest, lines, heading = events[stops[kept] - 1], [], ""
    for index, token in enumerate(event_tokens(latest, vocabulary)):
        if heading != (heading := _heading(latest.hours[index], latest.day[index])):
            lines.append(heading)
        line = f"- {vocabulary.findings[token]}"
        if not np.isnan(value := latest.value[index]):
            unit = vocabulary.concepts[latest.concept[index] - FIRST_CONCEPT_ID].unit
            line += f": {_number(value)} {unit or ''}".rstrip()
            least, greatest = map(_number, statistics[kept[index], [LEAST, GREATEST]])
            line += "" if least == greatest else f" ({least} to {greatest})"
        lines.append(line)
    return "\n".join(lines)


def _heading(hours: float, day: int) -> str:
    return "Patient:" if np.isnan(hours) else {0: "Today:", 1: "Yesterday:"}.get(day, f"{day} days ago:")


def _number(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


def load_frozen(auto_class: Any, name: str, setting: str) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """The model that `setting` names, in bfloat16 where the hardware has it."""
    dtype, device_map = torch.bfloat16 if has_bf16() else torch.float32, "auto" if torch.cuda.is_available() else None
    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
        model = auto_class.from_pretrained(name, dtype=dtype, device_map=device_map)
    except (OSError, ValueError) as error:
        raise InputError(f"The model {name} of {setting} could not be loaded: {error}") from None
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return model.eval(), tokenizer


def context_length(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> int:
    return min(tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", tokenizer.model_max_length))
