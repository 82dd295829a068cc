"""Labels from the records themselves: a patient at random moments, and what the rest of their record shows."""

from typing import Any

import numpy as np
import pyarrow as pa

from ...data import PreparedDataset
from ...models.ehr_events import Timeline
from ...models.ehr_vocabulary import EhrVocabulary
from ...models.forecast_inputs import make_forecast_inputs
from ...models.forecast_targets import GRID_SIZE, HORIZONS, OUTCOME, ForecastTargets
from .examples import EVENT_PAIR, ForecastExamples, test_pair
from .follow_up import Course, Outcome, as_hours, as_times, describe_source, supported_horizons
from .patients import Patient
from .targets import CODED_TYPES, occurrences_in

#: The shares of the moments that are of each kind in `Course.opportunities`.
MOMENT_SHARES = np.array([0.45, 0.35, 0.1, 0.1])
#: A very long record gets fewer moments, so that its moments times its events stay below this.
MAX_PAIRS_A_PATIENT = 2_000_000
MAX_SPAN_SHARE = 0.9
#: A moment keeps about this many tests, codes that followed it and codes that did not. Weights make up for the rest.
TARGETS_A_MOMENT = 32
#: The weight of a milestone or a user's outcome, where a code has 1.
OUTCOME_WEIGHT = 4


class ExampleBuilder:
    """Draws a patient's moments, and labels them from the rest of the record.

    Args:
        occurrences: As `find_targets` gives them.
        sample: Some training patients, from whom the rates of moments and the longest horizon follow.
    """

    def __init__(
        self,
        dataset: PreparedDataset,
        vocabulary: EhrVocabulary,
        targets: ForecastTargets,
        occurrences: dict[str, list[int]],
        sample: list[Course],
        moments_a_patient: float,
        min_patients: int,
    ):
        self.vocabulary, self.targets, self.occurrences = vocabulary, targets, occurrences
        self.current_stay_only = dataset.current_stay_only
        self.source = describe_source(sample, follows_patients=dataset.follows_patients)
        # One rate serves all patients: a count for each stay would favour short ones, whose length is in their future.
        sizes = np.mean([[sizes.sum() for *_, sizes in course.opportunities(self.source)] for course in sample], axis=0)
        shares = MOMENT_SHARES * (sizes > 0)
        self.rates = np.minimum(moments_a_patient * shares / shares.sum() / np.maximum(sizes, 1e-9), 1)
        spans = [np.fmax.reduce(c.outcomes(c.times, self.source)["events"].hours, initial=0) for c in sample]
        # A record of just 48 hours has hardly a moment from which to look 48 hours ahead.
        self.num_horizons = supported_horizons(np.array(spans) * MAX_SPAN_SHARE, min_patients)

        self.test_of = np.full(vocabulary.num_concepts, -1)
        self.test_of[[test.concepts[0] for test in targets.targets[: targets.num_tests]]] = range(targets.num_tests)
        self.named = {(target.kind, target.name): index for index, target in enumerate(targets.targets)}
        concepts = np.bincount(vocabulary.concept_of, vocabulary.frequencies)
        common = [concepts[t.concepts].sum() + 1e-4 if t.kind in CODED_TYPES else 0 for t in targets.targets]
        self.chances = _inclusion_chances(np.sqrt(np.minimum(common, 1)), TARGETS_A_MOMENT)
        self.chance_sums = self.chances.cumsum()

    def __call__(self, patient: Patient) -> ForecastExamples | None:
        """None if nothing was observed after any moment of this patient. The draws depend on no other patient."""
        random = np.random.default_rng(patient.subject_id % 2**64)
        timeline = Timeline.of(patient.table, self.vocabulary, self.current_stay_only)
        moments = self._moments(patient, random)
        snapshots = [timeline.at(time) for time in as_times(moments)]
        if not (known := [index for index, snapshot in enumerate(snapshots) if len(snapshot.events)]):
            return None
        moments, snapshots = moments[known], [snapshots[index] for index in known]
        inputs = make_forecast_inputs([s.events for s in snapshots], [s.in_hospital for s in snapshots], self.targets)
        outcomes = patient.course.outcomes(moments, self.source)
        recorded = outcomes.pop("events")
        tests, events = np.zeros(0, test_pair(self.num_horizons)), [np.zeros(0, EVENT_PAIR)]
        if (recorded.hours > 0).any():
            tests = self._test_pairs(timeline, moments, recorded, random)
            events = [self._code_pairs(patient.table, moments, recorded, random)]
        for kind, outcome in outcomes.items():
            rows = np.flatnonzero(outcome.hours > 0)
            events.append(_event_pairs(rows, self.named[kind, kind], OUTCOME_WEIGHT, *(part[rows] for part in outcome)))
        for name, cases in patient.durations.items():
            times, hours, happened = np.array(sorted(cases)).T
            is_kept = np.isin(times, moments)
            rows = np.searchsorted(moments, times[is_kept])
            labels = hours[is_kept], happened[is_kept] > 0, False
            events.append(_event_pairs(rows, self.named[OUTCOME, name], OUTCOME_WEIGHT, *labels))
        pairs = np.concatenate(events)
        pairs = pairs[np.argsort(pairs["moment"], kind="stable")]
        for each in filter(len, (tests, pairs)):
            own = inputs.own_positions(self.targets, each["moment"].astype(np.int64), each["target"])
            each["own"] = np.where(own < 0, -1, own - inputs.offsets[each["moment"]])
        return ForecastExamples(inputs, np.full(len(moments), patient.number), tests, pairs)

    def _moments(self, patient: Patient, random: np.random.Generator) -> np.ndarray:
        """Random ones that something was observed after, and those of the users' outcomes."""
        drawn = []
        for (starts, lengths, sizes), rate in zip(patient.course.opportunities(self.source), self.rates, strict=True):
            counts = (rate * sizes + random.random(len(starts))).astype(int)
            offsets = np.floor(60 * lengths.repeat(counts) * random.random(counts.sum())) / 60
            drawn.append(starts.repeat(counts) + offsets)
        moments = random.permutation(np.concatenate(drawn))[: max(8, MAX_PAIRS_A_PATIENT // len(patient.table))]
        is_followed = np.any(
            [outcome.hours > 0 for outcome in patient.course.outcomes(moments, self.source).values()], 0
        )
        return np.unique([*moments[is_followed], *(time for cases in patient.durations.values() for time, *_ in cases)])

    def _test_pairs(
        self, timeline: Timeline, moments: np.ndarray, recorded: Outcome, random: np.random.Generator
    ) -> np.ndarray:
        """A horizon has a label if the test was measured by then, and recording did not stop before it."""
        rows = np.flatnonzero((self.test_of[timeline.concept] >= 0) & ~np.isnan(timeline.value))
        rows = rows[np.argsort(timeline.concept[rows], kind="stable")]
        concepts, starts = np.unique(timeline.concept[rows], return_index=True)
        if not len(rows):
            return np.zeros(0, test_pair(self.num_horizons))
        below, within = self.targets.places(timeline.concept[rows], timeline.value[rows])
        # Both places of a value in one number, which sorts as the value does. Then the same, counted from the top.
        packed = np.stack([below << 8 | within, (GRID_SIZE - within) << 8 | GRID_SIZE - below]).astype(np.uint16)
        ahead = _hours_ahead(as_hours(timeline.time[rows]), moments, recorded)
        bounds = np.zeros((len(moments), len(concepts), self.num_horizons, 2, 2), np.uint8)
        for index, horizon in enumerate(HORIZONS[: self.num_horizons]):
            is_seen = (horizon <= recorded.hours) | recorded.is_settled
            lowest = np.minimum.reduceat(np.where(ahead[:, None] <= horizon, packed, 0xFFFF), starts, axis=2)
            lowest = lowest.transpose(0, 2, 1)
            has_label = (lowest != 0xFFFF) & is_seen[:, None, None]
            bounds[:, :, index] = (np.stack([lowest >> 8, lowest & 0xFF], axis=-1) + 1) * has_label[..., None]
        moment, test = np.nonzero(_sampled(bounds.max(axis=(2, 3, 4), initial=0) > 0, random)[0])
        pairs = np.zeros(len(moment), test_pair(self.num_horizons))
        pairs["moment"], pairs["target"], pairs["bounds"] = moment, self.test_of[concepts[test]], bounds[moment, test]
        return pairs

    def _code_pairs(
        self, table: pa.Table, moments: np.ndarray, recorded: Outcome, random: np.random.Generator
    ) -> np.ndarray:
        """A case-cohort sample, so that the work for a moment does not grow with the number of codes."""
        rows, targets = occurrences_in(table["code"].to_pylist(), self.occurrences)
        seen, starts = np.unique(targets, return_index=True)
        ahead = _hours_ahead(as_hours(table["time"])[rows], moments, recorded)
        first = np.minimum.reduceat(ahead, starts, axis=1) if len(rows) else ahead
        is_drawn, share = _sampled(np.isfinite(first), random)
        moment, code = np.nonzero(is_drawn)
        positives = _event_pairs(moment, seen[code], 1 / share[moment], first[moment, code], True, False)
        positives["followed"] = np.where(recorded.is_settled, np.inf, recorded.hours)[moment]

        points = random.random((len(moments), 1)) + np.arange(TARGETS_A_MOMENT)
        moment, column = np.nonzero((points < self.chance_sums[-1]) & (recorded.hours > 0)[:, None])
        target = self.chance_sums.searchsorted(points[moment, column], "right")
        came, code = np.nonzero(np.isfinite(first))
        is_absent = ~np.isin(moment * len(self.targets) + target, came * len(self.targets) + seen[code])
        moment, target = moment[is_absent], target[is_absent]
        labels = recorded.hours[moment], False, recorded.is_settled[moment]
        return np.concatenate([positives, _event_pairs(moment, target, 1 / self.chances[target], *labels)])


def _sampled(is_candidate: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Of `(moments, targets)`, about `TARGETS_A_MOMENT` in each row, and the share that each row keeps."""
    share = TARGETS_A_MOMENT / np.maximum(is_candidate.sum(1), TARGETS_A_MOMENT)
    return is_candidate & (random.random(is_candidate.shape) < share[:, None]), share


def _hours_ahead(times: np.ndarray, moments: np.ndarray, recorded: Outcome) -> np.ndarray:
    """`(moments, events)`, and infinite for an event that is not between the moment and the end of observation."""
    ahead = np.round((times - moments[:, None]) * 3_600_000) / 3_600_000
    return np.where((ahead > 0) & (ahead <= recorded.hours[:, None] + 1e-4), ahead, np.inf)


def _event_pairs(moments: np.ndarray, targets: Any, weights: Any, *outcome: Any) -> np.ndarray:
    """`outcome` has the three parts of an `Outcome`."""
    pairs, (hours, happened, is_settled) = np.zeros(len(moments), EVENT_PAIR), outcome
    pairs["moment"], pairs["target"], pairs["weight"] = moments, targets, weights
    pairs["hours"], pairs["happened"], pairs["followed"] = (
        hours,
        happened,
        np.where(happened | is_settled, np.inf, hours),
    )
    return pairs


def _inclusion_chances(sizes: np.ndarray, count: int) -> np.ndarray:
    """Chances of at most 1 that follow `sizes`, and add up to `count` where there are so many."""
    is_certain = np.zeros(len(sizes), bool)
    while True:
        rest = sizes * ~is_certain
        chances = np.where(is_certain, 1, rest * (count - is_certain.sum()) / (rest.sum() or 1))
        if chances.max(initial=0) <= 1:
            return chances
        is_certain = chances >= 1
