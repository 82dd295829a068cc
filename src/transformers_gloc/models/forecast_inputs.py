"""Records as the forecaster's input: one row of features for each concept, with no padding between records."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .ehr_events import Events
from .forecast_targets import ForecastTargets, normal_score

NUM_FEATURES, NUM_STAY_FEATURES = 23, 4
#: The feature that tells the later of two positions.
RECENCY = 12
HALF_LIVES, RECENT_HOURS = (3, 12), 12


@dataclass
class ForecastInputs:
    """A batch of records. Record `r` has the positions from `offsets[r]` to `offsets[r + 1]`.

    Attributes:
        concepts: `(positions,)`.
        features: `(positions, NUM_FEATURES)`: the concept's values as normal scores, and when and how often they came.
        stays: `(records, NUM_STAY_FEATURES)`: whether the patient is in hospital, and for how long.
    """

    concepts: np.ndarray
    features: np.ndarray
    offsets: np.ndarray
    stays: np.ndarray

    @property
    def record_of(self) -> np.ndarray:
        return np.arange(len(self.stays)).repeat(np.diff(self.offsets))

    def own_positions(self, targets: ForecastTargets, records: np.ndarray, asked: np.ndarray) -> np.ndarray:
        """For each pair of a record and a target, the latest position of that target's own history, or -1."""
        concepts, members = targets.members
        first, last = concepts.searchsorted(self.concepts), concepts.searchsorted(self.concepts, "right")
        positions = np.arange(len(first)).repeat(last - first)
        keys = self.record_of[positions] * len(targets) + members[ranges(first, last)]
        order = np.lexsort((self.features[positions, RECENCY], keys))
        keys, positions, wanted = np.append(keys[order], -1), np.append(positions[order], -1), records * len(targets)
        found = keys[:-1].searchsorted(wanted + asked)
        return np.where(keys[found] == wanted + asked, positions[found], -1)


def ranges(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """The integers from each start up to its stop, one run after another."""
    counts = stops - starts
    return np.arange(counts.sum()) + (starts - counts.cumsum() + counts).repeat(counts)


def make_forecast_inputs(
    records: Sequence[Events], in_hospital: Sequence[bool], targets: ForecastTargets
) -> ForecastInputs:
    """A concept is described by the latest stay that has it. All records are computed together, which is faster."""
    concept, value, hours, stay, side = (
        np.concatenate([getattr(events, name) for events in records])
        for name in ("concept", "value", "hours", "stay", "side")
    )
    record = np.arange(len(records)).repeat([len(events) for events in records])
    is_first = np.ones(len(record), bool)
    is_first[1:] = (concept[1:] != concept[:-1]) | (stay[1:] != stay[:-1]) | (record[1:] != record[:-1])
    starts = np.flatnonzero(is_first)
    counts = np.diff(starts, append=len(record))
    last, is_timed = starts + counts - 1, ~np.isnan(hours)
    hours = np.where(is_timed, hours, np.float32(0))

    is_number, scores = ~np.isnan(value) & np.isin(concept, targets.grid_concepts), np.zeros_like(value)
    scores[is_number] = normal_score(np.add(*targets.places(concept[is_number], value[is_number])) / 2)

    def mean(values: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        if weights is None:
            return np.add.reduceat(values, starts) / counts
        return np.add.reduceat(values * weights, starts) / np.add.reduceat(weights, starts)

    before_last = np.abs(hours - hours[last].repeat(counts))
    recent = np.where(before_last <= RECENT_HOURS, scores, scores[last].repeat(counts))
    steps, average = np.abs(np.diff(scores, prepend=0)) * ~is_first, mean(scores)
    _, kept, stays_seen = np.unique(record[starts] << 32 | concept[starts], return_index=True, return_counts=True)
    features = np.stack(
        [
            *(scores[at] for at in (last, np.maximum(last - 1, starts), starts)),
            *(extreme.reduceat(values, starts) for values in (scores, recent) for extreme in (np.minimum, np.maximum)),
            *(mean(scores, np.exp2(np.maximum(-before_last / half_life, -30))) for half_life in HALF_LIVES),
            average,
            np.sqrt(np.maximum(mean(scores**2) - average**2, 0)),
            mean(steps.astype(np.float32)),
            *_elapsed(hours[last]),
            np.log1p(hours[starts]) / 4,
            np.log1p(hours[np.maximum(last - 1, starts)] - hours[last]) / 2,
            np.log(counts) / 2,
            np.log1p(np.add.reduceat(hours <= RECENT_HOURS, starts, dtype=np.int32)) / 2,
            is_timed[last],
            stay[last] > 0,
            side[last],
        ],
        axis=1,
        dtype=np.float32,
    )[kept]
    longest = np.zeros(len(records), np.float32)
    np.maximum.at(longest, record[starts], hours[starts] * (stay[starts] == 0))
    return ForecastInputs(
        concept[starts[kept]].astype(np.int64),
        np.column_stack([features, np.log(stays_seen)]).astype(np.float16),
        record[starts[kept]].searchsorted(np.arange(len(records) + 1)),
        np.stack([np.asarray(in_hospital), *_elapsed(longest)], axis=1, dtype=np.float32),
    )


def _elapsed(hours: np.ndarray) -> list[np.ndarray]:
    """A span of time on three scales, from hours to years."""
    return [np.log1p(hours) / 4, np.exp(-hours / 2), np.exp(-hours / 12)]
