"""Work that the questions on one record share: its encoding, and the prompt up to the end of its memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache, PreTrainedModel

from .ehr_positions import Positions, asked_inputs, group_by_length, pad_positions
from .modeling_ehr_memory import EhrMemory
from .response_format import ResponseFormat

#: The encoder reads records of like length together: at most this many positions, of which this many are padding.
POSITIONS_A_PASS, PADDING_A_PASS = 16384, 1024


def encode_by_length(model: PreTrainedModel, records: Sequence[Positions]) -> tuple[torch.Tensor, dict[str, Any]]:
    """The encoder's `(records, positions, ehr_hidden_size)` states, and the padded `ehr_*` tensors that it read."""
    inputs, lengths = pad_positions(list(records), model.device), np.array(list(map(len, records)))
    states = torch.zeros(*inputs["ehr_input_ids"].shape, model.config.ehr_hidden_size, device=model.device)
    for group in group_by_length(lengths, POSITIONS_A_PASS, PADDING_A_PASS):
        rows, width = torch.from_numpy(group).to(model.device), int(lengths[group[0]])
        part = {name: tensor[rows, :width] for name, tensor in inputs.items()}
        states[rows, :width] = model.base_model.ehr_encoder(**part).to(states.dtype)
    return states.to(model.dtype), inputs


def encode_once(model: PreTrainedModel, batch: Sequence[Positions]) -> EhrMemory:
    """The memory of each row. Rows whose positions have the same `inputs` are one record."""
    records = {id(row.inputs): replace(row, direction=0) if row.direction else row for row in batch}
    states, inputs = encode_by_length(model, list(records.values()))
    if len(records) < len(batch):
        number_of = {key: number for number, key in enumerate(records)}
        inputs["ehr_record_ids"] = torch.tensor([number_of[id(row.inputs)] for row in batch], device=model.device)
    return model.base_model.encode_records(ehr_states=states, **inputs, **asked_inputs(batch, model.device))


@dataclass
class Prefill:
    """Rows of tokens that the decoder has read.

    Attributes:
        states: `(rows, tokens, hidden_size)`, the final hidden states. Each row's last token is in the last column.
        mask: `(rows, tokens in the cache)`, 0 at padding.
        cache, memory: What the next token of each row attends to.
    """

    states: torch.Tensor
    mask: torch.Tensor
    cache: DynamicCache | None
    memory: EhrMemory | None


def prefill(
    model: PreTrainedModel,
    text: ResponseFormat,
    rows: Sequence[list[int]],
    memory: EhrMemory | None,
    use_cache: bool = False,
) -> Prefill:
    """Run the decoder over `rows`. A prefix that the rows of one record have in common is computed once."""
    device, shared = model.lm_head.weight.device, _shared_prefix_length(text, rows, memory)
    cache = DynamicCache(config=model.config) if use_cache or shared else None
    if memory is None or not shared:
        inputs = text.pad(rows, device)
        mask = inputs.pop("attention_mask")
    else:
        _, record_of = memory.record_ids.unique(return_inverse=True)
        firsts = record_of.new_empty(int(record_of.max()) + 1)
        once = memory[firsts.scatter_(0, record_of, torch.arange(len(rows), device=device))]
        # The padding comes after the token that follows the memory, which carries the test that was asked about.
        prefixes = torch.tensor([row[: shared + 1] for row in rows], device=device)
        model.base_model(prefixes[:1, :-1].expand(len(firsts), -1), cache=cache, use_cache=True, ehr_memory=once)
        cache.batch_select_indices(record_of)  # type: ignore[union-attr]
        rest = text.pad([row[shared + 1 :] for row in rows], device)
        mask = torch.cat([torch.ones_like(prefixes), rest["attention_mask"]], dim=1)
        embeddings = model.base_model.embed_prompts(torch.cat([prefixes, rest["input_ids"]], dim=1), memory)
        inputs, memory = {"inputs_embeds": embeddings[:, shared:]}, once[record_of]
    inputs |= {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)[:, shared:]}
    outputs = model.base_model(**inputs, cache=cache, use_cache=cache is not None, ehr_memory=memory)
    return Prefill(outputs.last_hidden_state, mask, cache, memory)


def _shared_prefix_length(text: ResponseFormat, rows: Sequence[list[int]], memory: EhrMemory | None) -> int:
    """The tokens up to the end of the memory. It is 0 where no rows share a record, and where a gradient is needed."""
    if memory is None or torch.is_grad_enabled() or not len(memory.record_ids.unique()) < len(memory.record_ids):
        return 0
    prefix = [*text.before, *text.placeholder]
    is_common = all(row[: len(prefix)] == prefix and row[len(prefix) + 1 :] for row in rows)
    return len(prefix) if is_common and len(memory.record_ids) == len(rows) else 0
