"""The effect of a finding on an answer, measured by removing it from the record and scoring again."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch

from .ehr_events import Events, Snapshot
from .ehr_positions import Positions, make_positions, pad_positions
from .modeling_ehr_layers import normal_scores
from .processing_gloc_ehr import GlocEhrProcessor

#: Gives `(rows,)` log-odds from the index of each row's case and the rows' `ehr_*` tensors. Its gradient must reach
#: `ehr_attention_mask`, which is then a float.
TensorScorer = Callable[[list[int], dict[str, torch.Tensor]], torch.Tensor]
#: A finding matters if it moves the answer by this many log-odds.
MIN_EFFECT = 0.05
#: The five strongest that matter are cited. Up to three more are, if they have this share of the strongest's effect.
SURE_BULLETS, MAX_BULLETS, FURTHER_SHARE = 5, 8, 0.5
#: Findings measured for a case: those that a gradient picks or, without one, the latest.
SHORTLIST, MAX_MEASURED = 12, 256
REMOVALS_A_CALL = 1024
#: The limits of one pass: on its rows times the square of their positions, and by default on its rows.
PAIRS_A_PASS, ROWS_A_PASS = 1 << 21, 128


@dataclass
class EvidenceCase:
    """An answer that is to be explained.

    Attributes:
        events, positions, findings: The record at the prediction time, as the processor gives it.
        log_odds: The answer, on the scorer's scale.
        about: The concepts that the question names. The latest finding of them is always measured and cited.
        usual: The probability of Yes where nothing is known of the patient, if there is one.
        snapshot: Where the events came from. The record is read again from it if a finding is the last trace of the
            latest stay, since the static facts may then move to the stay before.
        described: The findings that have been worded. Forecasts about one record share it, as they word them alike.
    """

    processor: GlocEhrProcessor
    events: Events
    positions: Positions
    findings: dict[str, list[int]]
    log_odds: float
    about: Collection[int] = ()
    usual: float | None = None
    snapshot: Snapshot | None = None
    described: dict[str, Any] = field(default_factory=dict)

    def concept(self, finding: str) -> int:
        return int(self.positions.inputs["ehr_concept_ids"][self.findings[finding][0]])

    def is_age(self, finding: str) -> bool:
        return self.concept(finding) == self.processor.vocabulary.age_id

    @cached_property
    def asked_finding(self) -> str | None:
        """Findings come latest first."""
        return next((name for name in self.findings if self.concept(name) in self.about), None) if self.about else None

    def events_without(self, *findings: str) -> Events | None:
        """The events of the record without the rows of `findings`, or None if nothing is left of it."""
        rows = self.positions.record_rows([position for name in findings for position in self.findings[name]])
        if not len(rest := self.events[~np.isin(self.events.row, rows)]):
            return None
        if self.snapshot and rest.stay.any() and np.isnan(rest.hours[rest.stay == 0]).all():
            return self._read_again(self.snapshot, rows)
        rest.stay = np.unique(rest.stay, return_inverse=True)[1].astype(rest.stay.dtype)
        if any(map(self.is_age, findings)):  # The date of birth gives every event its age.
            rest.age = np.full_like(rest.age, np.nan)
        return rest

    def positions_without(self, *findings: str) -> Positions | None:
        """The positions of `events_without`. Where it can, this takes them from those of the whole record."""
        whole, is_kept = self._all_positions, np.ones(len(self._all_positions), bool)
        is_kept[[position for name in findings for position in self.findings[name]]] = False
        if self._in_latest_stay[is_kept].any() and not any(map(self.is_age, findings)):
            kept = is_kept.nonzero()[0][: self.processor.max_positions]
            inputs = {name: array[kept] for name, array in whole.inputs.items()}
            if self._has_several_dates:
                inputs["ehr_date_ranks"] = np.unique(inputs["ehr_date_ranks"], return_inverse=True)[1]
            rest = Positions(inputs, whole.rows, whole.starts[kept], whole.stops[kept], whole.stays[kept])
            rest.worded_as = None if whole.worded_as is None else whole.worded_as[kept]
        elif (events := self.events_without(*findings)) is None:
            return None
        else:
            rest = self.processor.positions(events)
        if self.positions.direction and (is_asked := np.isin(rest.inputs["ehr_concept_ids"], list(self.about))).any():
            return replace(rest, asked=int(is_asked.argmax()), direction=self.positions.direction)
        return rest

    def _read_again(self, snapshot: Snapshot, without: list[int]) -> Events:
        record = snapshot.timeline.reading.record
        rest = record[~np.isin(np.arange(len(record.time)), without)]
        # The record's times and the snapshot's are on one clock by now.
        return self.processor.cut(replace(rest, zones={False}), snapshot.time).events

    @cached_property
    def _all_positions(self) -> Positions:
        """Also those past `max_positions`, which take the place of removed ones."""
        if len(self.positions) < self.processor.max_positions:
            return self.positions
        return make_positions(self.events, self.processor.vocabulary, self.processor.pool_events, len(self.events))

    @cached_property
    def _in_latest_stay(self) -> np.ndarray:
        return (self._all_positions.stays == 0) & ~np.isnan(self.events.hours[self._all_positions.starts])

    @cached_property
    def _has_several_dates(self) -> bool:
        return bool(self._all_positions.inputs["ehr_date_ranks"].any())


@dataclass
class Effects:
    """What was measured for a case.

    Attributes:
        effects: By how many log-odds each measured finding raises the answer, the strongest first.
        by_statistic: `(positions, statistics)`, the gradient's estimate of what each pooled statistic adds.
    """

    case: EvidenceCase
    effects: dict[str, float]
    by_statistic: np.ndarray | None = None

    def material(self) -> list[str]:
        """The findings that matter, and the one that was asked about."""
        asked = self.case.asked_finding
        return [name for name, effect in self.effects.items() if abs(effect) >= MIN_EFFECT or name == asked]

    def cited(self) -> list[str]:
        """The findings that deserve a bullet, with the strongest in each direction among them."""
        if not (material := self.material()):
            return []
        least = FURTHER_SHARE * abs(self.effects[material[0]])
        chosen = {*material[:SURE_BULLETS], self.case.asked_finding}
        chosen |= {name for name in material[:MAX_BULLETS] if abs(self.effects[name]) >= least}
        chosen |= {next((name for name in material if self.effects[name] * sign > 0), None) for sign in (1, -1)}
        return [name for name in material if name in chosen]


def measure_effects(
    cases: Sequence[EvidenceCase],
    score: Callable[[list[int], list[Any]], Iterable[float]],
    findings: Sequence[Iterable[str]] | None = None,
    without: Callable[[EvidenceCase, str], Any] = EvidenceCase.events_without,
) -> list[Effects]:
    """Remove each of a case's `findings` in turn, and score the rest of its record.

    Args:
        cases: The answers to explain.
        score: Gives the log-odds of some records, from the index of the case that each was made from and the records.
        findings: For each case. By default its latest `MAX_MEASURED`. The one that was asked about is always added.
        without: Makes the records that `score` takes, which by default are `Events`.
    """
    effects: list[dict[str, float]] = [{} for _ in cases]

    def removals() -> Iterator[tuple[int, str, Any]]:
        for index, case in enumerate(cases):
            names = islice(case.findings, MAX_MEASURED) if findings is None else findings[index]
            for name in dict.fromkeys(filter(None, [*names, case.asked_finding])):
                if (rest := without(case, name)) is not None:
                    yield index, name, rest
                else:  # An empty record gets no answer, so the usual one stands in.
                    effects[index][name] = case.log_odds - (
                        math.log(case.usual / (1 - case.usual)) if case.usual else 0
                    )

    jobs = removals()
    while batch := list(islice(jobs, REMOVALS_A_CALL)):
        indices, names, records = map(list, zip(*batch, strict=True))
        for index, name, log_odds in zip(indices, names, score(indices, records), strict=True):
            effects[index][name] = cases[index].log_odds - float(log_odds)
    return [
        Effects(case, dict(sorted(found.items(), key=lambda item: -abs(item[1]))))
        for case, found in zip(cases, effects, strict=True)
    ]


def measure_shortlist(
    cases: Sequence[EvidenceCase],
    score: TensorScorer,
    device: torch.device | str,
    size: int = SHORTLIST,
    findings: Sequence[Iterable[str]] | None = None,
    rows_a_pass: int = ROWS_A_PASS,
) -> list[Effects]:
    """`measure_effects` for a network. Unless `findings` are given, its gradient picks `size` of each case."""
    shortlists, by_statistic = {}, {}
    for batch in _batches([case.positions for case in cases], rows_a_pass):
        estimates = _gradients(score, batch, pad_positions([cases[index].positions for index in batch], device))
        for index, by_position, by_statistic[index] in zip(batch, *estimates, strict=True):
            shortlists[index] = _shortlist(cases[index], by_position, size)

    @torch.no_grad()
    def score_positions(indices: list[int], records: list[Positions]) -> np.ndarray:
        log_odds = np.empty(len(records))
        for batch in _batches(records, rows_a_pass):
            ehr_inputs = pad_positions([records[row] for row in batch], device)
            log_odds[batch] = score([indices[row] for row in batch], ehr_inputs).tolist()
        return log_odds

    findings = findings or [shortlists[index] for index in range(len(cases))]
    measured = measure_effects(cases, score_positions, findings, EvidenceCase.positions_without)
    return [replace(effects, by_statistic=by_statistic[index]) for index, effects in enumerate(measured)]


def _batches(records: Sequence[Positions], most: int) -> Iterator[list[int]]:
    """The indices of records of like length."""
    order, start = sorted(range(len(records)), key=lambda index: -len(records[index])), 0
    while start < len(order):
        size = max(1, min(most, PAIRS_A_PASS // len(records[order[start]]) ** 2))
        yield order[start : start + size]
        start += size


def _gradients(score: TensorScorer, cases: list[int], ehr_inputs: dict[str, torch.Tensor]) -> tuple[list, Iterable]:
    """First-order estimates of what each position adds to the log-odds and, if pooled, each of its statistics.

    Removing a position takes its weight in every attention from 1 to 0. A statistic is compared with its median.
    """
    with torch.inference_mode(False), torch.enable_grad():
        inputs = {name: tensor.clone() for name, tensor in ehr_inputs.items()}
        names = [name for name in ("ehr_attention_mask", "ehr_values") if name in inputs]
        inputs |= {name: inputs[name].float().requires_grad_() for name in names}
        by_weight, *by_rank = torch.autograd.grad(score(cases, inputs).sum(), [inputs[name] for name in names])
        if not by_rank:
            return by_weight.tolist(), [None] * len(cases)
        # The encoder is linear in a rank's normal score, and not in the rank.
        scores = normal_scores(inputs["ehr_values"])
        (slopes,) = torch.autograd.grad(scores.sum(), inputs["ehr_values"])
        return by_weight.tolist(), (by_rank[0] * scores.detach() / slopes).cpu().numpy()


def _shortlist(case: EvidenceCase, by_position: list[float], size: int) -> list[str]:
    """The strongest each way and overall, and the age, whose estimate misses what it adds to other positions."""
    estimates = {name: sum(by_position[p] for p in positions) for name, positions in case.findings.items()}
    ranked = sorted(estimates, key=estimates.__getitem__)
    strongest = sorted(ranked, key=lambda name: -abs(estimates[name]))
    return list(dict.fromkeys([*filter(case.is_age, ranked), *ranked[:1], *ranked[-1:], *strongest]))[:size]
