"""Sampling GRPO's completions: each prompt is read once for its group, and a row that has ended costs nothing more."""

import math
from collections.abc import Sequence
from itertools import groupby

import torch
from transformers import DynamicCache

from ...models import GlocEhrForCausalLM
from ...models.modeling_ehr_memory import EhrMemory
from ...models.response_format import ResponseFormat

#: Dropping rows copies the cache, so it waits until this share of them has ended.
DROPPED_SHARE = 0.25


@torch.no_grad()
def sample_completions(
    model: GlocEhrForCausalLM,
    text: ResponseFormat,
    prompts: Sequence[list[int]],
    memory: EhrMemory,
    prompt_of: Sequence[int],
    max_tokens: int,
    temperature: float,
) -> list[list[int]]:
    """One completion, up to and with its end token, for each of `prompt_of`, which indexes prompts and records."""
    device, end = model.lm_head.weight.device, text.tokenizer.eos_token_id
    inputs, cache = text.pad(prompts, device), DynamicCache(config=model.config)
    states = model.model(**inputs, cache=cache, use_cache=True, ehr_memory=memory).last_hidden_state[:, -1]
    # Made once and cut for each step: the prompt's padding is hidden, and all that follows is seen.
    mask = torch.nn.functional.pad(torch.where(inputs["attention_mask"] > 0, 0, -1e9), (0, max_tokens))[:, None, None]

    completions: list[list[int]] = [[] for _ in prompt_of]
    rows, states = list(range(len(prompt_of))), states[list(prompt_of)]
    for step in range(max_tokens):
        logits = model.lm_head(states).float() / temperature
        logits[:, model.config.ehr_token_id] = -torch.inf
        tokens = _draw(logits)
        going = []
        for index, (row, token) in enumerate(zip(rows, tokens[:, 0].tolist(), strict=True)):
            if completions[row][-1:] != [end]:
                completions[row].append(token)
                if token != end:
                    going.append(index)
        if not going or step + 1 == max_tokens:
            break
        if step == 0 or len(going) <= (1 - DROPPED_SHARE) * len(rows):
            sources = [prompt_of[index] for index in going] if step == 0 else going
            cache.batch_select_indices(torch.tensor(sources, device=device))
            mask, tokens, rows = mask[sources], tokens[going], [rows[index] for index in going]
            read = _memory_of([prompt_of[row] for row in rows], memory)
        seen = {"full_attention": mask[..., : cache.get_seq_length() + 1]}
        states = model.model(tokens, seen, cache=cache, use_cache=True, ehr_memory=read).last_hidden_state[:, -1]
    return completions


def _memory_of(records: list[int], memory: EhrMemory) -> EhrMemory:
    """The memory for rows of these records. Runs of rows that share one read a single copy of it."""
    return memory[records[:: math.gcd(*(len(list(run)) for _, run in groupby(records)))]]


def _draw(logits: torch.Tensor) -> torch.Tensor:
    """`(rows, 1)` tokens, with one random number a row, where `multinomial` takes one a logit."""
    totals = logits.softmax(-1).cumsum(-1, dtype=torch.float64)
    return torch.searchsorted(totals, (1 - torch.rand_like(totals[:, -1:])) * totals[:, -1:])
