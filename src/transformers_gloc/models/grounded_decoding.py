"""Writing a chain of evidence and reasoning, freely or held to the findings of the record."""

import math
import random
from collections.abc import Collection, Generator, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from transformers import (
    LogitsProcessorList,
    PreTrainedModel,
    TemperatureLogitsWarper,
    TopPLogitsWarper,
)

from .answer_scoring import answer_log_odds, yes_no_log_odds
from .decoding import Chooser, Grammar, decode, greedy, sample
from .modeling_ehr_memory import EhrMemory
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
MAX_CHAIN_TOKENS, TOP_K = 1536, 20


@dataclass
class Chain:
    """A response up to and with its answer tag, and the log-odds of Yes there."""

    ids: list[int] = field(default_factory=list)
    bullets: list[str] = field(default_factory=list)
    reasoning: str = ""
    reached_answer: bool = True
    log_odds: float = math.nan


@torch.no_grad()
def write_chains(
    model: PreTrainedModel,
    text: ResponseFormat,
    prompts: Sequence[list[int]],
    memory: EhrMemory,
    findings: Sequence[Iterable[str]] | None,
    max_tokens: int | None = None,
    seeds: Sequence[Hashable] | None = None,
) -> list[Chain]:
    """One chain a prompt, grounded in its `findings` unless they are None, and greedy unless it has a seed."""
    max_tokens = max(1, max_tokens or model.generation_config.max_new_tokens or MAX_CHAIN_TOKENS)
    chains = [Chain() for _ in prompts]
    grammars = [
        _free(chain, text, max_tokens) if findings is None else _grounded(chain, text, findings[row], max_tokens)
        for row, chain in enumerate(chains)
    ]
    read: list[list[int]] = [[] for _ in prompts]
    to_answers = [_to_answer(*each, text) for each in zip(grammars, chains, read, strict=True)]
    states = decode(model, text, prompts, memory, to_answers, greedy if seeds is None else _paper_sampler(seeds))
    log_odds, again = [math.nan] * len(chains), list(range(len(chains)))
    if len(text.encode(YES)) == len(text.encode(NO)) == 1:
        log_odds = yes_no_log_odds(model, text, lambda _: states[:, None]).tolist()
        again = [row for row in again if read[row] != chains[row].ids]
    if again:
        rescored = answer_log_odds(model, text, [prompts[row] + chains[row].ids for row in again], memory[again])
        for row, value in zip(again, rescored.tolist(), strict=True):
            log_odds[row] = value
    for chain, value in zip(chains, log_odds, strict=True):
        chain.log_odds = value
    return chains


def _to_answer(grammar: Grammar, chain: Chain, read: list[int], text: ResponseFormat) -> Grammar:
    """Go on through a closing answer tag, so that the last state is the answer's. `read` gets the tokens fed in."""
    with suppress(StopIteration):
        allowed = next(grammar)
        while True:
            read.append((yield allowed))
            allowed = grammar.send(read[-1])
    if chain.ids[: len(read)] == read:
        for token in chain.ids[len(read) :]:
            read.append((yield {token}))
        yield None


def _paper_sampler(seeds: Sequence[Hashable]) -> Chooser:
    """Each row has its own generator, so neither its batch nor another thread changes what it draws."""
    warp = LogitsProcessorList([TemperatureLogitsWarper(0.8), TopPLogitsWarper(0.95)])
    generators = [random.Random(repr(seed)) for seed in seeds]

    def choose(logits: torch.Tensor, rows: list[int]) -> torch.Tensor:
        uniforms = torch.tensor([generators[row].random() for row in rows], dtype=torch.float64)
        # Top-p sorts its logits, so the top k are taken out first.
        tokens = logits.topk(min(TOP_K, logits.shape[1])).indices.sort().values
        return tokens.gather(1, sample(warp(None, logits.gather(1, tokens)), uniforms)[:, None])[:, 0]

    return choose


def _grounded(chain: Chain, text: ResponseFormat, findings: Iterable[str], max_tokens: int) -> Grammar:
    """Bullets are findings, none twice; then free reasoning; then the answer tag, whatever the budget."""
    yield from _one_of(chain, [text.encode(EVIDENCE_OPEN)])
    uncited = {text.bullet(finding): finding for finding in findings}
    close = {text.encode(REASONING_OPEN): ""}
    while True:
        must_close = not uncited or len(chain.bullets) >= MAX_BULLETS or len(chain.ids) >= max_tokens
        options = close if must_close else uncited if len(chain.bullets) < MIN_BULLETS else uncited | close
        if (chosen := (yield from _one_of(chain, options))) in close:
            break
        chain.bullets.append(uncited.pop(chosen))
    start = len(chain.ids)
    yield from _any_text(chain, text, max_tokens, REASONING_CLOSE, ANSWER_OPEN)
    chain.reasoning = parse_response("<reasoning>" + text.tokenizer.decode(chain.ids[start:])).reasoning
    chain.ids = text.closed_chain(chain.ids)


def _free(chain: Chain, text: ResponseFormat, max_tokens: int) -> Grammar:
    """Any text, until the answer tag. A chain that ends without the tag is closed with it."""
    yield from _any_text(chain, text, max_tokens, ANSWER_OPEN)
    chain.reached_answer = _ends(chain.ids, text, ANSWER_OPEN)
    chain.ids = text.closed_chain(chain.ids)
    response = parse_response(text.tokenizer.decode(chain.ids))
    chain.bullets, chain.reasoning = response.bullets, response.reasoning


def _any_text(chain: Chain, text: ResponseFormat, max_tokens: int, *endings: str) -> Grammar:
    while len(chain.ids) < max_tokens and not _ends(chain.ids, text, *endings):
        if (token := (yield None)) == text.tokenizer.eos_token_id:
            return
        chain.ids.append(token)


def _one_of(chain: Chain, options: Collection[tuple[int, ...]]) -> Generator[Collection[int], int, tuple[int, ...]]:
    depth = 0
    while all(len(option) > depth for option in options):
        chain.ids.append(token := (yield {option[depth] for option in options}))
        options = [option for option in options if option[depth] == token]
        depth += 1
    return min(options, key=len)


def _ends(ids: list[int], text: ResponseFormat, *pieces: str) -> bool:
    return any(tuple(ids[-len(piece) :]) == piece for piece in map(text.encode, pieces))
