"""The log-odds of Yes against No at the answer tag, and how they depend on each finding."""

from collections.abc import Sequence

import torch
from transformers import PreTrainedModel

from .modeling_ehr_memory import EhrMemory
from .record_sharing import POSITIONS_A_PASS, start_reading
from .response_format import NO, YES, ResponseFormat


def answer_log_odds(
    model: PreTrainedModel, text: ResponseFormat, prefixes: Sequence[list[int]], memory: EhrMemory | None
) -> torch.Tensor:
    """`(rows,)`: the mean token log-likelihood of Yes less that of No, after prefixes that end in the answer tag."""
    log_probs: dict[tuple[int, ...], torch.Tensor] = {}
    scores = []
    for word in (text.encode(YES), text.encode(NO)):
        # Answers of one token each, as in most tokenizers, share a pass.
        if (lead := word[:-1]) not in log_probs:
            inputs = start_reading(model, text, [[*prefix, *lead] for prefix in prefixes], memory)
            logits = model(**inputs, logits_to_keep=len(word), use_cache=False).logits
            log_probs[lead] = logits.float().log_softmax(-1)
        scores.append(log_probs[lead][:, range(len(word)), word].mean(-1))
    return scores[0] - scores[1]


@torch.no_grad()
def log_odds_without(
    model: PreTrainedModel,
    text: ResponseFormat,
    prompts: Sequence[list[int]],
    ehr_inputs: dict[str, torch.Tensor],
    removals: Sequence[Sequence[list[int]]],
) -> list[list[float]]:
    """For each record, the direct log-odds with each of its lists of positions removed in turn."""
    jobs = [(record, positions) for record, lists in enumerate(removals) for positions in lists]
    size = max(1, POSITIONS_A_PASS // max(ehr_inputs["ehr_attention_mask"].shape[1], len(prompts[0])))
    results: list[list[float]] = [[] for _ in removals]
    for start in range(0, len(jobs), size):
        batch = jobs[start : start + size]
        records = [record for record, _ in batch]
        inputs = {name: tensor[records] for name, tensor in ehr_inputs.items()}
        rows = [row for row, (_, positions) in enumerate(batch) for _ in positions]
        inputs["ehr_attention_mask"][rows, [p for _, positions in batch for p in positions]] = False
        prefixes = [prompts[record] + text.chain() for record in records]
        log_odds = answer_log_odds(model, text, prefixes, model.base_model.encode_records(**inputs))
        for record, value in zip(records, log_odds.tolist(), strict=True):
            results[record].append(value)
    return results
