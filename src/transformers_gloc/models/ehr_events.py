"""The cut: what was known of a record at the prediction time. Nothing later is read past this module."""

from dataclasses import dataclass, fields
from datetime import datetime
from typing import Any

import numpy as np

from .ehr_records import Record, RecordError, as_times
from .ehr_vocabulary import ADMISSION, BIRTH, DEATH, DISCHARGE, PAD_ID, EhrVocabulary

HOUR = np.timedelta64(1, "h")
HOURS_A_YEAR = 24 * 365.25
LONG_COURSE = np.timedelta64(28, "D")


@dataclass
class Events:
    """The known events up to a cut, ordered by stay, concept and time.

    Attributes:
        row: Index into the record.
        concept: Id of the bare concept.
        value: The number, for a concept with levels.
        side: -1 or 1 outside the reference range, and 1 for a drug's long course.
        hours: Time before the cut, and NaN for a static fact or the age.
        day: Calendar days before the cut.
        stay: 0 for the latest stay, counting back. The time between two stays counts as one.
        age: Years at the event, or NaN.
    """

    row: np.ndarray
    concept: np.ndarray
    value: np.ndarray
    side: np.ndarray
    hours: np.ndarray
    day: np.ndarray
    stay: np.ndarray
    age: np.ndarray

    def __len__(self) -> int:
        return len(self.row)

    def __getitem__(self, index: np.ndarray | slice) -> "Events":
        return Events(*(getattr(self, field.name)[index] for field in fields(self)))


@dataclass
class Cut:
    """A record at one time, with what tells whether a task's calibration holds there."""

    events: Events
    num_unknown: int
    hours_since_admission: float
    at_discharge: bool


def cut_record(rows: Any, prediction_time: Any, vocabulary: EhrVocabulary, current_stay_only: bool = False) -> Cut:
    """The events with `time <= prediction_time`, which defaults to the time of the last event."""
    record = Record.of(rows)
    now = _prediction_time(record, prediction_time)
    rows_ = np.flatnonzero(~(record.time > now))
    time, codes = record.time[rows_], [record.code[row] for row in rows_.tolist()]
    kind_of = {code: code.partition("//")[0] for code in set(codes)}
    kinds = np.array([kind_of[code] for code in codes], dtype=object)
    is_birth = (kinds == BIRTH) & ~np.isnat(time)
    is_timed = ~np.isnat(time) & ~is_birth
    admissions, discharges = (np.sort(time[is_timed & (kinds == kind)]) for kind in (ADMISSION, DISCHARGE))
    admitted = admissions[-1] if len(admissions) else time[is_timed].min(initial=now)
    birth = time[is_birth].min() if is_birth.any() else np.datetime64("NaT", "us")

    time = np.where(is_timed, time, now)
    age = ((time - birth) / HOUR / HOURS_A_YEAR).astype(np.float32)
    value = np.where(is_birth, age, record.numeric_value[rows_])
    concept = np.array(
        [
            vocabulary.concept_id(code, record.unit[row], record.text_value[row], number)
            for code, row, number in zip(codes, rows_.tolist(), value.tolist(), strict=True)
        ],
        dtype=np.int32,
    )
    value = np.where(vocabulary.is_numeric[concept], value, np.float32("nan"))

    # How a stay ended makes labels. It parts the stays, and is never an input.
    is_input = (kinds != DEATH) & (kinds != DISCHARGE)
    if current_stay_only:
        is_input &= time >= admitted
    period = np.searchsorted(admissions, time, "right") + np.searchsorted(discharges, time, "left")
    period = np.where(is_timed, period, period[is_timed & is_input].max(initial=0))
    kept = np.flatnonzero(is_input & (concept != PAD_ID))
    events = Events(
        row=rows_.astype(np.int32),
        concept=concept,
        value=value,
        side=_sides(record, rows_, concept, value, time, now, vocabulary),
        hours=np.where(is_timed, (now - time) / HOUR, np.nan).astype(np.float32),
        day=(now.astype("datetime64[D]") - time.astype("datetime64[D]")).astype(np.int32),
        stay=-period.astype(np.int32),
        age=age,
    )[kept]
    events.stay = np.unique(events.stay, return_inverse=True)[1].astype(np.int32)
    return Cut(
        events=events[np.lexsort((events.side, events.value, time[kept], events.concept, events.stay))],
        num_unknown=int(is_input.sum()) - len(kept),
        hours_since_admission=float((now - admitted) / HOUR),
        at_discharge=bool(len(discharges) and discharges[-1] >= admitted and now - discharges[-1] <= 24 * HOUR),
    )


def _prediction_time(record: Record, given: Any) -> np.datetime64:
    (now,), zones = as_times(np.array([given], dtype=object), "prediction_time", datetime.min.time())
    # A date alone has no zone. Reading it, or any time without one, in UTC could let in hours of the future.
    if len(record.zones | (set() if given is None else zones or {False})) > 1:
        raise RecordError("Some of the record's times and `prediction_time` have a zone. Give it for all, or for none.")
    if given is not None:
        if np.isnat(now):
            raise RecordError("`prediction_time` is empty. Give a time, or None for the time of the last event.")
        return now
    times = record.time[~np.isnat(record.time)]
    if not len(times):
        raise RecordError("No event of the record has a time, so `prediction_time` is needed.")
    return times.max()


def _sides(
    record: Record,
    rows: np.ndarray,
    concept: np.ndarray,
    value: np.ndarray,
    time: np.ndarray,
    now: np.datetime64,
    vocabulary: EhrVocabulary,
) -> np.ndarray:
    """Each value against its own reference range or else the concept's usual one, and each drug's course so far."""
    ranges = np.stack([record.range_low[rows], record.range_high[rows]], axis=1)
    ranges = np.where(np.isnan(ranges).all(axis=1, keepdims=True), vocabulary.ranges[concept], ranges)
    outside = (value > ranges[:, 1]).astype(np.int8) - (value < ranges[:, 0])
    is_long = np.minimum(record.end[rows], now) - time > LONG_COURSE
    return np.where(vocabulary.is_numeric[concept], outside, is_long).astype(np.int8)
