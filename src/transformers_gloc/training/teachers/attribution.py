"""The teacher that needs no LLM and no label: it cites the findings whose removal most moves the direct answer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from ...models import GlocEhrForCausalLM, GlocEhrProcessor
from ...models.answer_scoring import answer_log_odds, log_odds_without
from ...models.ehr_positions import Positions, pad_positions

#: The answer rests on the findings that point its way. One that points against it counts this much of its effect.
OPPOSING_WEIGHT = 0.4
REASONED_FINDINGS = 3
#: Below this share of the first finding's effect, the direction of another's is mostly noise, and goes unsaid.
REASONED_SHARE = 0.4
TOWARD = {True: "Pointing to Yes:", False: "Pointing to No:"}
#: The fixed words of a reasoning, which a tokenizer trained on the spot keeps whole.
PHRASES = [*TOWARD.values(), f" {TOWARD[False]}"]


@dataclass
class Attribution:
    """The direct log-odds, and how far each shortlisted finding moves them."""

    log_odds: float
    effects: dict[str, float]

    def weights(self) -> dict[str, float]:
        """How much each finding deserves to be cited, the most first."""
        weights = {
            finding: abs(effect) * (1 if (effect > 0) == (self.log_odds > 0) else OPPOSING_WEIGHT)
            for finding, effect in self.effects.items()
        }
        return dict(sorted(weights.items(), key=lambda item: -item[1]))


def attribute(
    model: GlocEhrForCausalLM,
    processor: GlocEhrProcessor,
    batch: Sequence[Positions],
    prompts: Sequence[list[int]],
    shortlist: int = 12,
) -> Iterator[Attribution]:
    """Shortlist findings by gradient, then remove each from the record and ask again."""
    text, ehr_inputs = processor.format, pad_positions(list(batch), model.device)
    # Removing a position takes its weight in every attention from 1 to 0, so that weight's gradient estimates it.
    weights = ehr_inputs["ehr_attention_mask"].float().requires_grad_()
    with torch.enable_grad():
        memory = model.model.encode_records(**ehr_inputs | {"ehr_attention_mask": weights})
        log_odds = answer_log_odds(model, text, [prompt + text.chain() for prompt in prompts], memory)
        estimates = torch.autograd.grad(log_odds.sum(), weights)[0].tolist()

    wholes, shortlists = log_odds.tolist(), []
    for whole, positions, estimate in zip(wholes, batch, estimates, strict=True):
        findings = positions.findings(processor.vocabulary)
        rough = Attribution(whole, {name: sum(estimate[p] for p in found) for name, found in findings.items()})
        shortlists.append({name: findings[name] for name in list(rough.weights())[:shortlist]})
    removed = log_odds_without(model, text, prompts, ehr_inputs, [list(found.values()) for found in shortlists])
    for whole, names, without in zip(wholes, shortlists, removed, strict=True):
        yield Attribution(whole, {name: whole - value for name, value in zip(names, without, strict=True)})


def word_reasoning(effects: dict[str, float]) -> str:
    """Which way the strongest of the cited findings point.

    >>> word_reasoning({"Lactate, high": 0.8, "Age, low": -0.5, "Sepsis": 0.4, "Gout": 0.1})
    'Pointing to Yes: Lactate, high; Sepsis. Pointing to No: Age, low.'
    """
    least = REASONED_SHARE * abs(next(iter(effects.values()), 0))
    strongest = [item for item in effects.items() if abs(item[1]) >= least][:REASONED_FINDINGS]
    sides = {side: [finding for finding, effect in strongest if (effect > 0) == side] for side in TOWARD}
    return " ".join(f"{TOWARD[side]} {'; '.join(findings)}." for side, findings in sides.items() if findings)
