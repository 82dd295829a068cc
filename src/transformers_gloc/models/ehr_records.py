"""MEDS rows as users pass them, checked and turned into columns."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, time
from typing import Any

import numpy as np

MAX_RECORD_EVENTS = 5_000_000
TIME = "datetime64[us]"
END_OF_DAY = time(23, 59, 59)


class RecordError(ValueError):
    """A record, a time or a question that the model cannot answer from."""


@dataclass
class Record:
    """One patient's rows. A missing time is NaT (a static fact), a missing number NaN, and missing text empty."""

    time: np.ndarray
    code: list[str]
    numeric_value: np.ndarray
    text_value: list[str]
    unit: list[str]
    range_low: np.ndarray
    range_high: np.ndarray
    end: np.ndarray
    zones: set[bool]

    @classmethod
    def of(cls, rows: Any) -> "Record":
        """Read a list of dicts, a data frame or an Arrow table."""
        if isinstance(rows, Record):
            return rows
        names = getattr(rows, "column_names", getattr(rows, "columns", None))
        if names is None and (isinstance(rows, (str, os.PathLike, Mapping)) or not hasattr(rows, "__len__")):
            raise RecordError(
                f"A record is a list of dicts, a data frame or an Arrow table, not {type(rows).__name__}."
            )
        if not 0 < len(rows) <= MAX_RECORD_EVENTS:
            raise RecordError(f"A record has from 1 to {MAX_RECORD_EVENTS:,} events, and this one has {len(rows):,}.")
        if names is None:
            if not all(isinstance(row, Mapping) for row in rows):
                raise RecordError("Each event of a record is a dict with a `time` and a `code`.")
            if timeless := [index for index, row in enumerate(rows) if "time" not in row]:
                raise RecordError(f"Event {timeless[0]} has no `time`. A static fact has the time None.")
            size, names = len(rows), {name for row in rows for name in row}
            rows = {name: np.fromiter((row.get(name) for row in rows), object, size) for name in names}
        for required in ("time", "code"):
            if required not in names:
                raise RecordError(f"The record has no `{required}` column, only {', '.join(map(str, names))}.")
        if "subject_id" in names and len(set(np.asarray(rows["subject_id"]).tolist()) - {None}) > 1:
            raise RecordError("The record holds more than one `subject_id`. Pass one patient's rows.")

        times, zones = as_times(rows["time"], "time")

        def column(name: str) -> np.ndarray:
            return np.asarray(rows[name]) if name in names else np.full(len(rows["code"]), None)

        return cls(
            time=times,
            code=_as_texts(column("code")),
            numeric_value=_as_numbers(column("numeric_value"), "numeric_value"),
            text_value=_as_texts(column("text_value")),
            unit=_as_texts(column("unit")),
            range_low=_as_numbers(column("range_low"), "range_low"),
            range_high=_as_numbers(column("range_high"), "range_high"),
            end=as_times(column("end"), "end")[0],
            zones=zones,
        )


def as_times(column: Any, name: str, clock: time = END_OF_DAY) -> tuple[np.ndarray, set[bool]]:
    """Datetimes, dates or ISO 8601 text as microseconds, and for those with a time of day whether they have a zone.

    A time with a zone is read in UTC. A date alone gets `clock`: by default the day's end, when it is surely known.
    """
    values = np.asarray(column)
    if values.dtype.kind == "M" and np.datetime_data(values.dtype)[0] != "D":
        kind = getattr(column, "dtype", None) or getattr(column, "type", None)
        return values.astype(TIME), {bool(getattr(kind, "tz", None) or getattr(kind, "time_zone", None))}
    given = values.tolist()
    moments = {value: _as_moment(value, name) for value in set(given) if not _is_missing(value)}
    zones = {moment.tzinfo is not None for moment in moments.values() if isinstance(moment, datetime)}
    for value, moment in moments.items():
        if not isinstance(moment, datetime):
            moments[value] = datetime.combine(moment, clock)
        elif moment.tzinfo is not None:
            moments[value] = moment.astimezone(UTC).replace(tzinfo=None)
    return np.array([moments.get(value) for value in given], dtype=TIME), zones


def _as_moment(value: Any, name: str) -> date:
    if isinstance(value, date):
        return value
    if isinstance(value, (str, np.datetime64)):
        for kind in (date, datetime):
            with suppress(ValueError):
                return kind.fromisoformat(str(value).strip())
    raise RecordError(f"`{name}` holds {value!r}. Give a datetime, or text such as '2024-03-01 08:10'.")


def _as_numbers(values: np.ndarray, name: str) -> np.ndarray:
    if values.dtype.kind == "O":
        values = np.array([np.nan if _is_missing(value) else value for value in values.tolist()], dtype=object)
    try:
        with np.errstate(over="ignore"):
            numbers = values.astype(np.float32)
    except (TypeError, ValueError) as error:
        raise RecordError(f"`{name}` must hold numbers: {error}. Text belongs in `text_value`.") from None
    return np.where(np.isfinite(numbers), numbers, np.float32("nan"))


def _as_texts(values: np.ndarray) -> list[str]:
    values_ = values.tolist()
    texts = {value: "" if _is_missing(value) else str(value).strip() for value in set(values_)}
    return [texts.get(value, "") for value in values_]


def _is_missing(value: Any) -> bool:
    """None, empty text, NaN, NaT and pandas' NA, which cannot be compared."""
    return value is None or type(value).__name__ == "NAType" or value != value or (isinstance(value, str) and not value)
