"""How long a patient was observed after a moment. What lies beyond is censored, and is never a No.

Times here are hours since 1970, and infinity is a time that the source does not give.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ...models.forecast_targets import HORIZONS

#: A source records until discharge if most of its stays have an event this close to their end.
RECORDED_WITHIN_HOURS = 24


def as_hours(times: np.ndarray | pa.ChunkedArray | list) -> np.ndarray:
    """NaN where there is no time."""
    return (np.asarray(times, "datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "h")


def as_times(hours: np.ndarray) -> np.ndarray:
    """The inverse of `as_hours`, rounded up to a millisecond so that an event at that very time is known by then."""
    return np.ceil(hours * 3_600_000 - 0.01).astype("datetime64[ms]")


class Outcome(NamedTuple):
    """For each moment: the hours until the event or the end of observation, and which of the two it was.

    `is_settled` marks where the event can no longer happen after that end, as at the end of a stay.
    NaN hours have no label.
    """

    hours: np.ndarray
    happened: np.ndarray
    is_settled: np.ndarray


@dataclass(frozen=True)
class Source:
    """What a source observes.

    Attributes:
        follows_patients: It would show a later stay. Otherwise it knows nothing of a patient after discharge.
        records_to_discharge: Its events run to the end of a stay, and do not stop after the first days or the ICU.
    """

    follows_patients: bool
    records_to_discharge: bool


@dataclass
class Course:
    """One patient's stays, in order, and the distinct `times` of their input events."""

    times: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    died: np.ndarray
    death: float
    followed_until: float

    @property
    def last_events(self) -> np.ndarray:
        """The time of each stay's last event."""
        limits = np.minimum(self.ends, np.append(self.starts[1:], np.inf))
        return np.maximum(np.append(-np.inf, self.times)[self.times.searchsorted(limits, "right")], self.starts)

    def outcomes(self, moments: np.ndarray, source: Source) -> dict[str, Outcome]:
        """The outcome of each milestone and, as "events", how long tests and codes were recorded."""
        stay, no = self.starts.searchsorted(moments, "right") - 1, np.zeros(len(moments), bool)
        if not len(self.starts):
            return {"events": Outcome(self.times[-1] - moments, no, no)}
        end, died, last_event = self.ends[stay], self.died[stay], self.last_events[stay]
        is_closed, is_inside = np.isfinite(end), (stay >= 0) & (moments < end)
        to_end = np.where(is_inside, np.where(is_closed, end, last_event) - moments, np.nan)
        discharge = Outcome(to_end, is_closed & ~died, is_closed)
        if not source.follows_patients:
            is_whole = is_closed & source.records_to_discharge
            recorded = np.where(is_whole, to_end, np.where(is_inside, last_event - moments, np.nan))
            death = Outcome(to_end, died, is_closed)
            return {"events": Outcome(recorded, no, is_whole), "death": death, "discharge": discharge}
        # The dead stay under observation to the end, so that a risk is the share of patients who have the event.
        followed, to_admission = self.followed_until - moments, np.append(self.starts, np.inf)[stay + 1] - moments
        followed = np.where(moments < self.death, followed, np.nan)
        return {
            "events": Outcome(followed, no, no),
            "death": Outcome(np.minimum(self.death - moments, followed), self.death - moments <= followed, no),
            "discharge": discharge,
            "admission": Outcome(np.minimum(to_admission, followed), to_admission <= followed, no),
        }

    def opportunities(self, source: Source) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """The four kinds of moment to forecast from, each as the starts, hours and sizes of its spans.

        They are any time in a stay, the time of an event, a discharge, and any time under follow-up. A span's size is
        its hours, or 1 for an instant.
        """
        first, recorded = self.times[:1], self.last_events - self.starts
        followed = np.maximum(min(self.death, self.followed_until) - first, 0) * source.follows_patients
        discharges = self.ends[np.isfinite(self.ends) & ~self.died & source.follows_patients]
        instants = [(times, np.zeros(len(times)), np.ones(len(times))) for times in (self.times, discharges)]
        return [(self.starts, recorded, recorded), *instants, (first, followed, followed)]


def describe_source(courses: list[Course], follows_patients: bool) -> Source:
    gaps = np.concatenate([course.ends - course.last_events for course in courses])
    closed = gaps[np.isfinite(gaps)]
    return Source(follows_patients, bool(len(closed) and np.median(closed) <= RECORDED_WITHIN_HOURS))


def supported_horizons(hours: np.ndarray, min_patients: int) -> int:
    """How many of the `HORIZONS` at least `min_patients` were observed for, given the `hours` of each patient."""
    return sum(bool(np.count_nonzero(hours >= horizon) >= min_patients) for horizon in HORIZONS)
