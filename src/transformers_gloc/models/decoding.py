"""The decoding loop, for the pipeline's chains and for GRPO's completions."""

import math
from collections.abc import Callable, Collection, Generator, Sequence
from itertools import count, groupby

import torch
from transformers import PreTrainedModel

from .modeling_ehr_layers import MASKED
from .modeling_ehr_memory import EhrMemory
from .record_sharing import prefill
from .response_format import ResponseFormat

#: Writes one row. It yields the tokens allowed next, or None for any, is sent the one chosen, and returns at the end.
Grammar = Generator[Collection[int] | None, int, None]
#: Gives `(rows,)` tokens from `(rows, vocab_size)` logits and the index of each row's grammar.
Chooser = Callable[[torch.Tensor, list[int]], torch.Tensor]
#: Dropping rows copies the cache, so it waits until this share of them has ended.
DROPPED_SHARE = 0.25


def greedy(logits: torch.Tensor, _: list[int]) -> torch.Tensor:
    return logits.argmax(-1)


def sample(logits: torch.Tensor, uniforms: torch.Tensor) -> torch.Tensor:
    """`(rows,)` tokens, from one random number in [0, 1) a row, where `multinomial` draws one for each logit."""
    totals = logits.softmax(-1).cumsum(-1, dtype=torch.float64)
    return torch.searchsorted(totals, (1 - uniforms.to(totals)[:, None]) * totals[:, -1:])[:, 0]


@torch.no_grad()
def decode(
    model: PreTrainedModel,
    text: ResponseFormat,
    prompts: Sequence[list[int]],
    memory: EhrMemory,
    grammars: Sequence[Grammar],
    choose: Chooser = greedy,
    prompt_of: Sequence[int] | None = None,
) -> torch.Tensor:
    """Run each grammar to its end. Grammar `n` continues prompt `prompt_of[n]`, by default prompt `n`.

    Unlike `generate`, this reads a prompt once for all its rows, and drops the rows that have ended.

    Returns:
        `(grammars, hidden_size)`, the final hidden state from which each grammar's last token was chosen.
    """
    prompt_of, read = list(prompt_of or range(len(prompts))), prefill(model, text, prompts, memory, use_cache=True)
    assert read.cache is not None and read.memory is not None
    mask = torch.where(read.mask > 0, 0, MASKED).to(read.states.dtype)[:, None, None]
    lengths, states, rows = read.mask.sum(1, keepdim=True), read.states[prompt_of, -1], list(range(len(grammars)))
    allowed = {row: next(grammar) for row, grammar in enumerate(grammars)}
    last_states = torch.empty_like(states)
    for step in count():
        logits = _restrict(model.lm_head(states).float(), [allowed.get(row) for row in rows])
        logits[:, model.config.ehr_token_id] = -torch.inf
        tokens = choose(logits, rows)
        for index, (row, token) in enumerate(zip(rows, tokens.tolist(), strict=True)):
            if row in allowed:
                try:
                    allowed[row] = grammars[row].send(token)
                except StopIteration:
                    last_states[row] = states[index]
                    del allowed[row]
        if not allowed:
            break
        if step == 0 or len(allowed) <= (1 - DROPPED_SHARE) * len(rows):
            going = [index for index, row in enumerate(rows) if row in allowed]
            sources = torch.tensor([prompt_of[row] for row in going] if step == 0 else going, device=mask.device)
            read.cache.batch_select_indices(sources)
            mask, lengths, tokens, rows = mask[sources], lengths[sources], tokens[going], list(allowed)
            memory = _memory_of([prompt_of[row] for row in rows], read.memory)
        mask = torch.nn.functional.pad(mask, (0, 1))
        inputs = tokens[:, None], {"full_attention": mask}, lengths + step
        states = model.base_model(*inputs, cache=read.cache, use_cache=True, ehr_memory=memory).last_hidden_state[:, 0]
    return last_states


def _memory_of(records: list[int], memory: EhrMemory) -> EhrMemory:
    """The memory for rows of these records. Consecutive rows of one record read a single copy of it."""
    return memory[records[:: math.gcd(*(len(list(run)) for _, run in groupby(records)))]]


def _restrict(logits: torch.Tensor, allowed: list[Collection[int] | None]) -> torch.Tensor:
    if not (held := {row: tokens for row, tokens in enumerate(allowed) if tokens is not None}):
        return logits
    index = torch.tensor([[row for row in held for _ in held[row]], [token for row in held for token in held[row]]])
    kept = logits[index[0], index[1]]
    logits[list(held)] = -torch.inf
    logits[index[0], index[1]] = kept
    return logits
