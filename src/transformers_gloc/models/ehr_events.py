"""Snapshots: what was known of a record at a prediction time. Nothing later is read past this module."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

import numpy as np

from .ehr_reading import Reading
from .ehr_records import TIME, Record, RecordError, as_times
from .ehr_spelling import ADMISSION, BIRTH, DEATH, DISCHARGE
from .ehr_vocabulary import EVENT_TYPES, PAD_ID, EhrVocabulary, Fault

# A timeline reckons in whole microseconds, which is several times faster than in datetimes. NaT is `EARLIEST`.
HOUR = 3_600_000_000
DAY, HOURS_A_YEAR = 24 * HOUR, 24 * 365.25
EARLIEST, LATEST = np.iinfo(np.int64).min, np.iinfo(np.int64).max
LONG_COURSE = 28 * DAY
#: The `side` of a drug that has no end, and began so long ago that its course may have been long.
UNKNOWN_LENGTH = -1
#: MIMIC-III writes an age over 89 as 300 at the first admission. The median true age of those patients is 91.4.
MASKED_AGES, MASKED_AGE_SHIFT = (295, 340), int((300 - 91.4) * HOURS_A_YEAR * HOUR)


@dataclass
class Events:
    """The known events of a snapshot, ordered by stay, concept and time. Each array has the shape `(events,)`.

    Attributes:
        row: Index into the record.
        concept: Id of the bare concept.
        value: The number, for a concept with levels.
        side: -1 or 1 outside the reference range. For a drug, 1 for a long course, or `UNKNOWN_LENGTH`.
        hours: Time before the prediction time, and NaN for a static fact or the age.
        day: Calendar days before the prediction time.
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
        return Events(*[column[index] for column in vars(self).values()])

    @classmethod
    def join(cls, records: "Sequence[Events]") -> tuple["Events", np.ndarray]:
        """The events of several records, one after another, and the record of each."""
        events = cls(*map(np.concatenate, zip(*(vars(each).values() for each in records), strict=True)))
        return events, np.arange(len(records)).repeat([len(each) for each in records])


@dataclass
class Snapshot:
    """A record at one prediction time, with what tells whether a task's calibration holds there.

    Attributes:
        events: What the model reads.
        hours_since_admission: Since the latest admission or, if there is none, since the first event.
        at_discharge: The latest stay ended within the last 24 hours.
        in_hospital: The patient has been admitted, and has been neither discharged nor died since.
        has_died: The record has a death by this time.
        has_masked_age: The record gave an age of about 300, which was read as one just over 89.
        timeline, time: The whole record, and the prediction time.
        since: Timed events before this were left out, as they are of an earlier stay. NaT if none were.
    """

    events: Events
    hours_since_admission: float
    at_discharge: bool
    in_hospital: bool
    has_died: bool
    has_masked_age: bool
    timeline: "Timeline"
    time: np.datetime64
    since: np.datetime64

    @cached_property
    def rows(self) -> np.ndarray:
        """The indices of the record's rows that count as input at this time, whether or not they could be read."""
        timeline, time = self.timeline, self.timeline.reading.record.time
        is_earlier = (time < self.since) & timeline.is_timed_row
        return np.flatnonzero(timeline.is_input_row & ~(time > self.time) & ~is_earlier)

    @property
    def _has_faults(self) -> bool:
        """False if every row so far was read whole, which spares looking at them."""
        return bool(self.timeline.first_fault <= self.time.view(np.int64))

    @property
    def num_unknown(self) -> int:
        """How many events have an unknown code."""
        return int(np.count_nonzero(self.timeline.reading.fault[self.rows] == Fault.CODE)) if self._has_faults else 0

    @property
    def unread(self) -> list[dict[str, Any]]:
        """The `code`, `unit`, `reason` and `count` of the events that the model could not use, or use whole."""
        return self.timeline.reading.unread(self.rows) if self._has_faults else []

    @cached_property
    def unknown_share(self) -> float:
        """The share of unknown codes among the distinct ones."""
        return self.timeline.reading.unknown_share(self.rows) if self._has_faults else 0

    @cached_property
    def missed_tests(self) -> set[str]:
        """The known codes of the tests whose results the model may have missed."""
        return self.timeline.reading.missed_tests(self.rows) if self._has_faults else set()

    @cached_property
    def is_implausible(self) -> bool:
        """Whether the age, or a value of the latest stay, is unlike any in training."""
        events = self.events
        low, high = self.timeline.reading.vocabulary.plausible_ranges.take(events.concept, 0).T
        return self.has_masked_age or bool((((events.value < low) | (events.value > high)) & (events.stay == 0)).any())


class Timeline:
    """A whole record, read once against a vocabulary, from which snapshots are taken cheaply.

    Attributes:
        time, concept, value, row: `(events,)`, the input events of known codes, sorted by concept and time. `time` is
            NaT for a static fact and for the age, and `value` is NaN for the age and for a concept without levels.
        admissions, discharges, deaths: Their times, sorted.
        first_fault: The earliest time, in microseconds, of an input row that could not be read whole.
        reading: Every row of the record, with its concept and what could not be read of it.

    Example:
        ```python
        timeline = Timeline.of(record, processor.vocabulary)
        snapshots = [timeline.at(admitted + timedelta(hours=hour)) for hour in range(48)]
        ```
    """

    @classmethod
    def of(cls, rows: Any, vocabulary: EhrVocabulary, current_stay_only: bool = False) -> "Timeline":
        """The timeline of anything that `Record.of` reads, or of another timeline.

        With `current_stay_only`, a snapshot holds nothing from before its latest admission but the static facts.
        """
        if isinstance(rows, Timeline):
            if rows.reading.vocabulary is vocabulary and rows.current_stay_only == current_stay_only:
                return rows
            rows = rows.reading.record
        return cls(Reading.of(Record.of(rows), vocabulary), current_stay_only)

    def __init__(self, reading: Reading, current_stay_only: bool):
        self.reading, self.current_stay_only = reading, current_stay_only
        record, vocabulary, milestone = reading.converted, reading.vocabulary, reading.is_milestone
        time, is_dated = record.time.view(np.int64), ~np.isnat(record.time)
        is_birth = milestone[BIRTH] & is_dated
        is_timed = self.is_timed_row = is_dated & ~is_birth
        # How a stay ended makes labels. It parts the stays, and is never an input.
        is_input = self.is_input_row = ~milestone[DEATH] & ~milestone[DISCHARGE]
        is_input &= ~(_ends_before_start(record) & (vocabulary.type_ids[reading.concept] == EVENT_TYPES.index("drug")))
        self.first_fault = int(time[is_input & (reading.fault != Fault.NONE)].min(initial=LATEST))
        self.admissions, self.discharges, self.deaths = (
            np.sort(record.time[is_timed & milestone[kind]]) for kind in (ADMISSION, DISCHARGE, DEATH)
        )
        self._admissions, self._discharges = self.admissions.view(np.int64), self.discharges.view(np.int64)
        self._birth, self._first = int(time[is_birth].min(initial=LATEST)), int(time[is_timed].min(initial=LATEST))
        self._input_times = np.sort(time[is_timed & is_input])

        is_numeric = vocabulary.is_numeric[reading.concept]
        value = np.where(is_numeric & ~is_birth, record.numeric_value, np.float32("nan"))
        is_usual, usual = (
            np.isnan(record.range_low) & np.isnan(record.range_high),
            vocabulary.ranges.take(reading.concept, 0),
        )
        low, high = np.where(is_usual, usual.T, (record.range_low, record.range_high))
        # For a drug, this is the side that it has once it began more than `LONG_COURSE` ago.
        length = (record.end - record.time).view(np.int64)
        course = np.where(length < -DAY, UNKNOWN_LENGTH, length > LONG_COURSE)  # NaT too is negative.
        course *= vocabulary.has_course[reading.concept]
        side = np.where(is_numeric, (value > high).astype(np.int8) - (value < low), course)

        row = np.lexsort((side, value, np.where(is_timed, time, LATEST), reading.concept))
        row = self.row = row[(is_input & (reading.concept != PAD_ID))[row]].astype(np.int32)
        self.time = np.where(is_timed, time, EARLIEST)[row].view(TIME)
        self.concept, self.value, self._side = reading.concept[row], value[row], side[row].astype(np.int8)
        self._known_from, self._is_timed, self._is_numeric = time[row], is_timed[row], is_numeric[row]
        self._is_age, self._period = is_birth[row], self._period_of(time[row])

    def _period_of(self, time: Any) -> np.ndarray:
        """Numbers each stay, and each time between two stays, in their order."""
        return self._admissions.searchsorted(time, "right") + self._discharges.searchsorted(time, "left")

    def at(self, prediction_time: Any = None) -> Snapshot:
        """The events with `time <= prediction_time`, which defaults to the time of the last event."""
        moment = _prediction_time(self.reading.record, prediction_time)
        now = int(moment.view(np.int64))
        admissions = int(self._admissions.searchsorted(now, "right"))
        discharges = int(self._discharges.searchsorted(now, "right"))
        admitted = int(self._admissions[admissions - 1]) if admissions else min(self._first, now)
        discharged = int(self._discharges[discharges - 1]) if discharges else EARLIEST
        has_died = bool(len(self.deaths) and self.deaths[0] <= moment)
        # At a discharge and an admission of the same moment, the stay is a new one if it outnumbers the discharges.
        is_admitted = admissions > 0 and (discharged, discharges) < (admitted, admissions)
        has_masked_age = self._has_masked_age(now)
        since = admitted if self.current_stay_only else EARLIEST
        return Snapshot(
            events=self._events(now, since, self._birth + MASKED_AGE_SHIFT * has_masked_age),
            hours_since_admission=(now - admitted) / HOUR,
            at_discharge=discharged >= admitted and now - discharged <= DAY,
            in_hospital=is_admitted and not has_died,
            has_died=has_died,
            has_masked_age=has_masked_age,
            timeline=self,
            time=moment,
            since=np.int64(since).view(TIME),
        )

    def _has_masked_age(self, now: int) -> bool:
        """A model of format 1 that was trained on MIMIC-III has learned such ages as they are written."""
        if not MASKED_AGES[0] <= (now - self._birth) / HOUR / HOURS_A_YEAR < MASKED_AGES[1]:
            return False
        vocabulary = self.reading.vocabulary
        return not vocabulary.plausible_ranges[vocabulary.age_id, 1] > MASKED_AGES[0]

    def _events(self, now: int, since: int, birth: int) -> Events:
        is_known = self._known_from <= now
        if since != EARLIEST:
            is_known &= (self._known_from >= since) | ~self._is_timed
        kept = is_known.nonzero()[0]
        # Static facts belong to the period of the latest input, which is stay 0.
        count = self._input_times.searchsorted(now, "right")
        latest = self._period_of(self._input_times[count - 1]) if count else 0
        back = np.where(self._is_timed[kept], latest - self._period[kept], 0)
        if back.any():
            order = back.argsort(kind="stable")
            kept, back = kept[order], back[order]
            back[1:], back[0] = (back[1:] != back[:-1]).cumsum(), 0
        is_timed = self._is_timed[kept]
        time = np.where(is_timed, self._known_from[kept], now)
        before = now - time
        age = ((time - birth) / HOUR / HOURS_A_YEAR if birth <= now else np.full(len(kept), np.nan)).astype(np.float32)
        return Events(
            row=self.row[kept],
            concept=self.concept[kept],
            value=np.where(self._is_age[kept], age, self.value[kept]),
            side=self._side[kept] * (self._is_numeric[kept] | (before > LONG_COURSE)),
            hours=np.where(is_timed, before / HOUR, np.nan).astype(np.float32),
            day=(now // DAY - time // DAY).astype(np.int32),
            stay=back.astype(np.int32),
            age=age,
        )


def _ends_before_start(record: Record) -> np.ndarray:
    """Such a drug is an order that was cancelled. An end of over a year earlier is only a placeholder."""
    if not (has_end := ~np.isnat(record.end)).any():
        return has_end
    start, end = record.time.view(np.int64), record.end.view(np.int64)
    # A start at the day's last second and an end at midnight stand for dates, so each may be any time of its day.
    start = np.where(start % DAY == DAY - 1_000_000, start - start % DAY, start)
    end = np.where(end % DAY == 0, end + DAY - 1, end)
    return has_end & ~np.isnat(record.time) & (end < start) & (end > start - 365 * DAY)


def _prediction_time(record: Record, given: Any) -> np.datetime64:
    if type(given) is datetime and given.tzinfo is None:
        now, zones = np.datetime64(given, "us"), {False}
    elif isinstance(given, np.datetime64):
        now, zones = given.astype(TIME), {False}
    else:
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
