"""Work that the questions on one record share: its encoding, and the prompt up to the end of its memory."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel

from .ehr_positions import Positions, asked_inputs, pad_positions
from .modeling_ehr_memory import EhrMemory
from .response_format import ResponseFormat

#: The encoder reads records of like length together: at most this many positions, of which this many are padding.
POSITIONS_A_PASS, PADDING_A_PASS = 16384, 1024


def encode_once(model: PreTrainedModel, batch: Sequence[Positions]) -> EhrMemory:
    """The memory of each row. Rows whose positions have the same `inputs` are one record."""
    records = sorted({id(row.inputs): replace(row, direction=0) for row in batch}.values(), key=len, reverse=True)
    number_of = {id(record.inputs): number for number, record in enumerate(records)}
    inputs, start = pad_positions(records, model.device), 0
    states = torch.zeros(*inputs["ehr_input_ids"].shape, model.config.ehr_hidden_size, device=model.device)
    while start < len(records):
        stop, width, padding = start + 1, len(records[start]), 0
        while stop < len(records) and (stop + 1 - start) * width <= POSITIONS_A_PASS:
            if (padding := padding + width - len(records[stop])) > PADDING_A_PASS:
                break
            stop += 1
        part = {name: tensor[start:stop, :width] for name, tensor in inputs.items()}
        states[start:stop, :width], start = model.base_model.ehr_encoder(**part), stop
    record_ids = torch.tensor([number_of[id(row.inputs)] for row in batch], device=model.device)
    inputs |= asked_inputs(batch, model.device)
    return model.base_model.encode_records(ehr_record_ids=record_ids, ehr_states=states.to(model.dtype), **inputs)


def start_reading(
    model: PreTrainedModel, text: ResponseFormat, rows: Sequence[list[int]], memory: EhrMemory | None
) -> dict[str, Any]:
    """The inputs of the forward pass that ends in each row's last token.

    Where rows share a record and open alike, that opening has been read once a record, and lies in `cache`.
    """
    device = model.lm_head.weight.device
    if memory is None or len(memory.record_ids) != len(rows) or not (shared := _opening(text, rows, memory)):
        return {**text.pad(rows, device), "ehr_memory": memory}
    _, record_of = memory.record_ids.unique(return_inverse=True)
    firsts = record_of.new_empty(int(record_of.max()) + 1).scatter_(
        0, record_of, torch.arange(len(rows), device=device)
    )
    once, cache = memory[firsts], DynamicCache(config=model.config)
    opening = torch.tensor(rows[0][: shared + 1], device=device)
    model.base_model(opening[:-1].expand(len(firsts), -1), cache=cache, use_cache=True, ehr_memory=once)
    cache.batch_select_indices(record_of)

    # The padding comes after the token that follows the memory, which carries the test that was asked about.
    rest = text.pad([row[shared + 1 :] for row in rows], device)
    opening = torch.tensor([row[: shared + 1] for row in rows], device=device)
    mask = torch.cat([torch.ones_like(opening), rest["attention_mask"]], dim=1)
    embeddings = model.base_model.embed_prompts(torch.cat([opening, rest["input_ids"]], dim=1), memory)
    return {
        "inputs_embeds": embeddings[:, shared:],
        "attention_mask": mask,
        "position_ids": (mask.cumsum(1) - 1)[:, shared:],
        "cache": cache,
        "ehr_memory": once[record_of],
    }


def _opening(text: ResponseFormat, rows: Sequence[list[int]], memory: EhrMemory) -> int:
    """How many tokens, to the end of the memory, all rows have in common. 0 with no record to share, or in training."""
    opening = [*text.before, *text.placeholder]
    is_shared = not torch.is_grad_enabled() and len(memory.record_ids.unique()) < len(rows)
    return len(opening) * (
        is_shared and all(row[: len(opening)] == opening and row[len(opening) + 1 :] for row in rows)
    )
