"""The teacher that needs no LLM and no label: it cites the findings whose removal most moves the direct answer."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ...models import GlocEhrForCausalLM, GlocEhrProcessor
from ...models.answer_scoring import direct_log_odds
from ...models.answering import rows_a_pass
from ...models.ehr_events import Events
from ...models.ehr_positions import Positions
from ...models.evidence_effects import ROWS_A_PASS, EvidenceCase, TensorScorer, measure_shortlist
from ...models.record_sharing import encode_once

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
    batch: Sequence[tuple[Events, Positions]],
    prompts: Sequence[list[int]],
    shortlist: int = 12,
) -> list[Attribution]:
    """Measure effects as the pipeline does, in the model's uncalibrated log-odds."""

    def score(cases: list[int], ehr_inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        memory = model.model.encode_records(**ehr_inputs)
        return direct_log_odds(model, processor.format, [prompts[case] for case in cases], memory)

    with torch.no_grad():
        memory = encode_once(model, [positions for _, positions in batch])
        wholes = direct_log_odds(model, processor.format, prompts, memory).tolist()
    return attribute_scores(score, wholes, processor, batch, model.device, shortlist, rows_a_pass(model, prompts))


def attribute_scores(
    score: TensorScorer,
    wholes: Sequence[float],
    processor: GlocEhrProcessor,
    batch: Sequence[tuple[Events, Positions]],
    device: torch.device,
    shortlist: int,
    rows: int = ROWS_A_PASS,
) -> list[Attribution]:
    """The same for any network's `score`, which gives the `wholes` for the records as they are."""
    cases = []
    for (events, positions), whole in zip(batch, wholes, strict=True):
        about = [int(positions.inputs["ehr_concept_ids"][positions.asked])] if positions.direction else []
        cases.append(EvidenceCase(processor, events, positions, positions.findings(processor.vocabulary), whole, about))
    measured = measure_shortlist(cases, score, device, shortlist, rows_a_pass=rows)
    return [Attribution(found.case.log_odds, found.effects) for found in measured]


def word_reasoning(effects: dict[str, float]) -> str:
    """Which way the strongest of the cited findings point.

    >>> word_reasoning({"Lactate, high": 0.8, "Age, low": -0.5, "Sepsis": 0.4, "Gout": 0.1})
    'Pointing to Yes: Lactate, high; Sepsis. Pointing to No: Age, low.'
    """
    least = REASONED_SHARE * abs(next(iter(effects.values()), 0))
    strongest = [item for item in effects.items() if abs(item[1]) >= least][:REASONED_FINDINGS]
    sides = {side: [finding for finding, effect in strongest if (effect > 0) == side] for side in TOWARD}
    return " ".join(f"{TOWARD[side]} {'; '.join(findings)}." for side, findings in sides.items() if findings)
