"""The teacher that needs no LLM and no label: it cites the findings whose removal most moves the direct answer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from ...models import GlocEhrForCausalLM, GlocEhrProcessor
from ...models.answer_scoring import answer_log_odds, log_odds_without
from ...models.ehr_positions import Positions, pad_positions

SHORTLIST = 12
REASONED_FINDINGS = 3
TOWARD = {True: "Pointing to Yes:", False: "Pointing to No:"}
#: The fixed words of a reasoning, which a tokenizer trained on the spot keeps whole.
PHRASES = [*TOWARD.values(), f" {TOWARD[False]}"]


@dataclass
class Attribution:
    """The direct log-odds, and how far each shortlisted finding moves them, the largest effect first."""

    log_odds: float
    effects: dict[str, float]


def attribute(
    model: GlocEhrForCausalLM, processor: GlocEhrProcessor, batch: Sequence[Positions], prompts: Sequence[list[int]]
) -> Iterator[Attribution]:
    """Shortlist findings by gradient, then remove each from the record and ask again."""
    text, ehr_inputs = processor.format, pad_positions(list(batch), model.device)
    encoded = []

    def keep_states(_: torch.nn.Module, __: tuple, states: torch.Tensor) -> torch.Tensor:
        encoded.append(states.detach().requires_grad_())
        return encoded[0]

    with torch.enable_grad(), model.model.ehr_encoder.register_forward_hook(keep_states):
        memory = model.model.encode_records(**ehr_inputs)
        log_odds = answer_log_odds(model, text, [prompt + text.chain() for prompt in prompts], memory)
        (gradient,) = torch.autograd.grad(log_odds.sum(), encoded)
    # Attention averages, so to first order removing a position is like moving it to the mean of the record.
    states, mask = encoded[0].detach(), ehr_inputs["ehr_attention_mask"][..., None]
    mean = (states * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True)
    estimates = (gradient * (states - mean)).sum(-1).tolist()

    shortlists = []
    for positions, estimate in zip(batch, estimates, strict=True):
        findings = positions.findings(processor.vocabulary).items()
        shortlists.append(dict(sorted(findings, key=lambda item: -abs(sum(estimate[p] for p in item[1])))[:SHORTLIST]))
    removed = log_odds_without(model, text, prompts, ehr_inputs, [list(found.values()) for found in shortlists])
    for whole, shortlist, without in zip(log_odds.tolist(), shortlists, removed, strict=True):
        effects = [(finding, whole - value) for finding, value in zip(shortlist, without, strict=True)]
        yield Attribution(whole, dict(sorted(effects, key=lambda item: -abs(item[1]))))


def word_reasoning(effects: dict[str, float]) -> str:
    """Which way the strongest of the cited findings point.

    >>> word_reasoning({"Lactate, high": 0.8, "Age, low": -0.5, "Sepsis": 0.3})
    'Pointing to Yes: Lactate, high; Sepsis. Pointing to No: Age, low.'
    """
    strongest = list(effects.items())[:REASONED_FINDINGS]
    sides = {side: [finding for finding, effect in strongest if (effect > 0) == side] for side in TOWARD}
    return " ".join(f"{TOWARD[side]} {'; '.join(findings)}." for side, findings in sides.items() if findings)
