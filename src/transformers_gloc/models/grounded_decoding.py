"""Writing a chain of evidence and reasoning, freely or held to the findings of the record."""

import math
from collections.abc import Collection, Generator, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import DynamicCache, LogitsProcessorList, PreTrainedModel

from .answer_scoring import answer_log_odds
from .modeling_ehr_memory import EhrMemory
from .record_sharing import start_reading
from .response_format import (
    ANSWER_OPEN,
    EVIDENCE_OPEN,
    NO,
    REASONING_CLOSE,
    REASONING_OPEN,
    YES,
    ResponseFormat,
    parse_response,
)

MIN_BULLETS, MAX_BULLETS = 4, 12

#: Yields the tokens allowed next, or None for any, and is sent the one chosen. It returns at the end of the chain.
Grammar = Generator[Collection[int] | None, int, None]


@dataclass
class Chain:
    """A response up to and with its answer tag, and the log-odds of Yes there."""

    ids: list[int] = field(default_factory=list)
    bullets: list[str] = field(default_factory=list)
    reasoning: str = ""
    reached_answer: bool = True
    log_odds: float = math.nan


def grounded(chain: Chain, text: ResponseFormat, findings: Iterable[str], max_tokens: int) -> Grammar:
    """Bullets are findings, none twice; then free reasoning; then the answer tag, whatever the budget."""
    yield from _one_of({text.encode(EVIDENCE_OPEN): ""})
    uncited = {text.bullet(finding): finding for finding in findings}
    close = {text.encode(REASONING_OPEN): ""}
    while True:
        must_close = not uncited or len(chain.bullets) >= MAX_BULLETS or len(chain.ids) >= max_tokens
        options = close if must_close else uncited if len(chain.bullets) < MIN_BULLETS else uncited | close
        if (chosen := (yield from _one_of(options))) in close:
            break
        chain.bullets.append(uncited.pop(chosen))

    start = len(chain.ids)
    while len(chain.ids) < max_tokens and not _ends(chain.ids[start:], text, REASONING_CLOSE, ANSWER_OPEN):
        if (yield None) == text.tokenizer.eos_token_id:
            chain.ids.pop()
            break
    chain.reasoning = parse_response("<reasoning>" + text.tokenizer.decode(chain.ids[start:])).reasoning
    chain.ids = text.closed_chain(chain.ids)


def free(chain: Chain, text: ResponseFormat, max_tokens: int) -> Grammar:
    """Any text, until the answer tag. A chain that ends without the tag is closed with it."""
    while len(chain.ids) < max_tokens and not _ends(chain.ids, text, ANSWER_OPEN):
        if (yield None) == text.tokenizer.eos_token_id:
            break
    chain.reached_answer = _ends(chain.ids, text, ANSWER_OPEN)
    chain.ids = text.closed_chain(chain.ids)
    response = parse_response(text.tokenizer.decode(chain.ids))
    chain.bullets, chain.reasoning = response.bullets, response.reasoning


def _one_of(options: Collection[tuple[int, ...]]) -> Generator[Collection[int], int, tuple[int, ...]]:
    depth = 0
    while all(len(option) > depth for option in options):
        token = yield {option[depth] for option in options}
        options = [option for option in options if option[depth] == token]
        depth += 1
    return min(options, key=len)


def _ends(ids: list[int], text: ResponseFormat, *pieces: str) -> bool:
    return any(tuple(ids[-len(piece) :]) == piece for piece in map(text.encode, pieces))


@torch.no_grad()
def write_chains(
    model: PreTrainedModel,
    text: ResponseFormat,
    prompts: Sequence[list[int]],
    memory: EhrMemory,
    findings: Sequence[Iterable[str]] | None,
    max_tokens: int,
    sampler: LogitsProcessorList | None = None,
) -> list[Chain]:
    """One chain a prompt, grounded in its `findings` unless they are None, and greedy unless there is a `sampler`.

    Unlike `generate`, this stops each row at its answer tag and drops it from the batch.
    """
    chains = [Chain() for _ in prompts]
    grammars = [
        free(chain, text, max_tokens) if findings is None else grounded(chain, text, findings[row], max_tokens)
        for row, chain in enumerate(chains)
    ]
    writers = [_written(chain, grammar) for chain, grammar in zip(chains, grammars, strict=True)]
    active = [(chain, writer, next(writer)) for chain, writer in zip(chains, writers, strict=True)]
    inputs = {"cache": DynamicCache(config=model.config)} | start_reading(model, text, prompts, memory)
    cache, mask, going_memory = inputs["cache"], inputs["attention_mask"], inputs["ehr_memory"]
    inputs.setdefault("position_ids", (mask.cumsum(1) - 1).clamp(min=0))
    (yes, *more), (no, *others) = text.encode(YES), text.encode(NO)
    while active:
        logits = model(**inputs, use_cache=True, logits_to_keep=1).logits[:, -1].float()
        log_odds = (logits[:, yes] - logits[:, no]).tolist()
        scores = _restrict(logits, [allowed for _, _, allowed in active])
        scores[:, model.config.ehr_token_id] = -torch.inf
        tokens = scores.argmax(-1) if sampler is None else sampler(None, scores).softmax(-1).multinomial(1)[:, 0]
        going, fed = {}, []
        for row, ((chain, writer, _), token) in enumerate(zip(active, tokens.tolist(), strict=True)):
            try:
                fed.append(writer.send(token))
                going[row] = (chain, writer, next(writer))
            except StopIteration as end:
                chain.log_odds = log_odds[row] if end.value and not (more or others) else math.nan
        if len(going) < len(active):
            rows = torch.tensor(list(going), dtype=torch.long, device=model.device)
            cache.batch_select_indices(rows)
            mask, going_memory = mask[rows], going_memory[rows]
        active = list(going.values())
        position_ids, mask = mask.sum(1, keepdim=True), torch.nn.functional.pad(mask, (0, 1), value=1)
        inputs = {"input_ids": mask.new_tensor(fed)[:, None], "attention_mask": mask, "position_ids": position_ids}
        inputs |= {"cache": cache, "ehr_memory": going_memory}
    # An answer of several tokens, or a chain that was cut back, cannot be read from the cache.
    if unread := [row for row, chain in enumerate(chains) if math.isnan(chain.log_odds)]:
        values = answer_log_odds(model, text, [prompts[row] + chains[row].ids for row in unread], memory[unread])
        for row, value in zip(unread, values.tolist(), strict=True):
            chains[row].log_odds = value
    return chains


def _written(chain: Chain, grammar: Grammar) -> Generator[Any, Any, bool]:
    """Yields in turn the tokens allowed and, sent the one chosen, the token that the model is to read.

    After the grammar come the tokens that close the chain. It returns whether the model has read just that chain.
    """
    read, allowed = [], next(grammar)
    while True:
        chain.ids.append(token := (yield allowed))
        try:
            allowed = grammar.send(token)
        except StopIteration:
            break
        read.append(token)
        yield token
    if chain.ids[: len(read)] != read:
        return False
    for token in chain.ids[len(read) :]:
        yield token
        yield None
    return True


def _restrict(scores: torch.Tensor, allowed: list[Collection[int] | None]) -> torch.Tensor:
    held = {row: tokens for row, tokens in enumerate(allowed) if tokens is not None}
    if not held:
        return scores
    index = torch.tensor([[row for row in held for _ in held[row]], [token for row in held for token in held[row]]])
    kept = scores[index[0], index[1]]
    scores[list(held)] = -torch.inf
    scores[index[0], index[1]] = kept
    return scores
