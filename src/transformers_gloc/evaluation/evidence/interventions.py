"""Whether the answer rests on what was cited: delete it from the record, or hide it from the local memory."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

import numpy as np
import torch

from ...models import EhrQuestionAnsweringPipeline
from ...models.answer_scoring import answer_log_odds
from ...models.answering import Query, Reply
from ...models.ehr_positions import pad_positions
from ...models.grounded_decoding import write_chains
from .support import Counts, bullets_of


def concepts_of(query: Query) -> dict[str, int]:
    """The concept of each finding, whatever its level."""
    concepts = query.positions.inputs["ehr_concept_ids"]
    return {finding: int(concepts[positions[0]]) for finding, positions in query.findings.items()}


def count_deletions(
    ask: EhrQuestionAnsweringPipeline, replies: Sequence[Reply], popularity: Counter[int], random: np.random.Generator
) -> list[Counts]:
    """How far the direct log-odds move when the events of some findings are deleted from the record.

    The cited findings are compared with as many uncited ones, and with as many from the top of one fixed list: the
    concepts that are cited most often. A case with too few uncited findings deletes that many of its first bullets.
    """
    queries = []
    for reply in replies:
        query, cited, case = reply.query, bullets_of(reply), ask.answerer.evidence_case(reply)
        concepts, uncited = concepts_of(query), [finding for finding in query.findings if finding not in cited]
        size = min(len(cited), len(uncited))
        fixed = sorted(query.findings, key=lambda finding: -popularity[concepts[finding]])
        choices: list[list[str]] = [[], cited[:size], random.permutation(uncited)[:size].tolist(), fixed[:size]]
        queries += [replace(query, positions=case.positions_without(*names) or query.positions) for names in choices]
    log_odds = np.reshape(ask.log_odds(queries, "direct"), (len(replies), 4))
    return [
        {
            "deletion_shift_cited": (cited, 1),
            "deletion_cited_over_uncited": (cited, uncited),
            "deletion_cited_over_fixed_list": (cited, fixed),
        }
        for cited, uncited, fixed in np.abs(log_odds[:, 1:] - log_odds[:, :1]).tolist()
    ]


@torch.no_grad()
def count_slot_masking(ask: EhrQuestionAnsweringPipeline, replies: Sequence[Reply]) -> list[Counts]:
    """The paper's intervention: mask the local slots of the cited findings, and write the chain again, freely.

    The control masks as many uncited slots of like rarity. `replies` are greedy and free.
    """
    model, text, frequencies = ask.model, ask.processor.format, ask.processor.vocabulary.frequencies
    prompts = [reply.query.prompt for reply in replies]
    memory = model.base_model.encode_records(**pad_positions([r.query.positions for r in replies], model.device))
    masks = {"cited": memory.local_mask.clone(), "control": memory.local_mask.clone()}
    targets = []
    for row, reply in enumerate(replies):
        slot_of = {
            p: slot for slot, p in enumerate(memory.local_positions[row].tolist()) if memory.local_mask[row, slot]
        }
        places = [reply.query.findings.get(match or "", []) for match in reply.matches]
        cited = {position for positions in places for position in positions} & slot_of.keys()
        spare, rarity = sorted(slot_of.keys() - cited), frequencies[reply.query.positions.token_ids]
        masked = sorted(cited)[: len(spare)]
        for position in masked:
            spare.remove(twin := min(spare, key=lambda other: abs(rarity[other] - rarity[position])))
            masks["cited"][row, slot_of[position]] = masks["control"][row, slot_of[twin]] = False
        targets.append({b for b, found in zip(bullets_of(reply), places, strict=True) if set(found) & set(masked)})

    kept, shifts = {}, {}
    for arm, mask in masks.items():
        hidden = replace(memory, local_mask=mask)
        chains = write_chains(model, text, prompts, hidden, None)
        kept[arm] = [len(target & set(chain.bullets)) for target, chain in zip(targets, chains, strict=True)]
        shifts[arm] = [abs(chain.log_odds - reply.log_odds) for chain, reply in zip(chains, replies, strict=True)]
    return [
        {
            **{f"slot_persistence_{arm}": (kept[arm][row], len(target)) for arm in masks},
            **{f"slot_shift_{arm}": (shifts[arm][row], bool(target)) for arm in masks},
            "slot_shift_cited_minus_control": (shifts["cited"][row] - shifts["control"][row], bool(target)),
        }
        for row, target in enumerate(targets)
    ]


@torch.no_grad()
def bullets_only_log_odds(ask: EhrQuestionAnsweringPipeline, replies: Sequence[Reply]) -> list[float]:
    """The answer from the question and the bullets alone, with no record."""
    text = ask.processor.format
    prefixes = [text.prompt(reply.query.task.question, False) + text.chain(bullets_of(reply)) for reply in replies]
    return answer_log_odds(ask.model, text, prefixes, None).tolist()


def probes(ask: EhrQuestionAnsweringPipeline) -> dict[str, AbstractContextManager]:
    """The model with a route closed or with another local budget, by system name. Each is entered once."""
    size = ask.model.config.local_memory_size
    closed = {f"{route}_route_off": ask.model.base_model.without_routes(route) for route in ("global", "local")}
    budgets = sorted({max(1, size // 4), max(1, size // 2), 2 * size} - {size})
    return closed | {f"local_budget_{budget}": _local_budget(ask, budget) for budget in budgets}


@contextmanager
def _local_budget(ask: EhrQuestionAnsweringPipeline, size: int) -> Iterator[None]:
    before, ask.model.config.local_memory_size = ask.model.config.local_memory_size, size
    try:
        yield
    finally:
        ask.model.config.local_memory_size = before
