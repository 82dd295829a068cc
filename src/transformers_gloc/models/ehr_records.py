"""MEDS rows as users pass them, checked and turned into columns."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, time
from itertools import compress, count, repeat
from typing import Any

import numpy as np

from .ehr_spelling import COLUMN_NAMES, canonical_column, convert_number, convert_result, parse_result

MAX_RECORD_EVENTS = 5_000_000
TIME = "datetime64[us]"
END_OF_DAY = time(23, 59, 59)
#: What exports write in a cell that has no value.
NO_VALUE = frozenset(["NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "\\N", "<NA>", "#N/A", "___"])
_EVENT_COLUMNS = ("time", "code", "numeric_value", "text_value", "unit", "range_low", "range_high", "end")


class RecordError(ValueError):
    """A record, a time or a question that the model cannot answer from."""


@dataclass
class Record:
    """One patient's rows, as columns of equal length.

    A missing time is NaT (a static fact), a missing number NaN, and missing text empty. A censored result such as
    `<10` keeps its text, and its number lies just beyond the bound. `zones` says whether times were given with a time
    zone (True), without one (False), or both.
    """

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
        """Read a list of dicts, a data frame or an Arrow table, whose columns have any of `COLUMN_NAMES`.

        Raises:
            RecordError: If the rows are not one patient's, lack `time` or `code`, or hold a time that cannot be read.
        """
        if isinstance(rows, Record):
            return rows
        names = getattr(rows, "column_names", getattr(rows, "columns", None))
        if names is None and (isinstance(rows, (str, os.PathLike, Mapping)) or not hasattr(rows, "__len__")):
            raise RecordError(
                f"A record is a list of dicts, a data frame or an Arrow table, not {type(rows).__name__}."
            )
        if not 0 < len(rows) <= MAX_RECORD_EVENTS:
            raise RecordError(f"A record has from 1 to {MAX_RECORD_EVENTS:,} events, and this one has {len(rows):,}.")
        size, columns = len(rows), _columns_of_dicts(rows) if names is None else _columns_of_table(rows, names)
        for required in ("time", "code"):
            if required not in columns:
                found = ", ".join(map(str, rows[0] if names is None else names))
                raise RecordError(f"The record has no `{required}` column, only {found}.")
        for name in COLUMN_NAMES["subject_id"]:
            if name in columns and len(_patients(np.asarray(columns[name]))) > 1:
                raise RecordError(f"The record holds more than one `{name}`. Pass one patient's rows.")

        # Most records lack most columns, or have nothing in them.
        filled = {name: np.asarray(cells) for name, cells in columns.items() if name != "time" and not _is_empty(cells)}
        no_numbers = np.full(size, np.nan, np.float32)

        def texts_of(name: str, no_value: frozenset[str] = NO_VALUE) -> list[str]:
            return _as_texts(filled[name], no_value) if name in filled else [""] * size

        def limits_of(name: str) -> np.ndarray:
            return _as_results(filled[name])[0] if name in filled else no_numbers

        times, zones = as_times(columns["time"], "time")
        numbers, texts = _as_results(filled.get("numeric_value", no_numbers), texts_of("text_value"))
        return cls(
            time=times,
            code=texts_of("code", frozenset()),
            numeric_value=numbers,
            text_value=texts,
            unit=texts_of("unit"),
            range_low=limits_of("range_low"),
            range_high=limits_of("range_high"),
            end=as_times(filled["end"], "end")[0] if "end" in filled else np.full(size, "NaT", TIME),
            zones=zones,
        )

    def __getitem__(self, rows: slice | np.ndarray) -> "Record":
        """A slice of the rows, or those where a mask is true."""

        def part(cells: Any) -> Any:
            is_masked_list = isinstance(cells, list) and isinstance(rows, np.ndarray)
            return list(compress(cells, rows)) if is_masked_list else cells[rows]  # type: ignore[arg-type]

        return Record(**{name: cells if name == "zones" else part(cells) for name, cells in vars(self).items()})

    def converted(self, conversions: Mapping[tuple[str, str], tuple[str, float, float]]) -> "Record":
        """A copy in which the numbers of each code and unit in `conversions` have its new unit, scale and offset."""
        numbers = np.stack([self.numeric_value, self.range_low, self.range_high], axis=1)
        texts, units, rows = list(self.text_value), list(self.unit), []
        for row in np.flatnonzero(~np.isnan(self.numeric_value)).tolist():
            if found := conversions.get((self.code[row], units[row])):
                units[row], scale, offset = found
                with np.errstate(over="ignore"):
                    numbers[row] = [convert_number(number, scale, offset) for number in numbers[row].tolist()]
                if result := texts[row] and convert_result(texts[row], scale, offset):
                    texts[row] = result
                    if result[0] in "<>":  # Its number is placed anew, just beyond the converted bound.
                        numbers[row, 0] = np.nan
                rows.append(row)
        numbers[rows, 0] = _as_results(numbers[rows, 0], [texts[row] for row in rows])[0]
        value, low, high = numbers.T
        return replace(self, numeric_value=value, text_value=texts, unit=units, range_low=low, range_high=high)


def _columns_of_table(table: Any, names: Any) -> dict[str, Any]:
    """The columns that are read, under their standard names. Of several spellings of one, the best is taken."""
    written = {canonical_column(name): name for name in names}
    columns = {name: table[written[name]] for name in COLUMN_NAMES["subject_id"] if name in written}
    for name in _EVENT_COLUMNS:
        if found := [spelling for spelling in COLUMN_NAMES[name] if spelling in written]:
            columns[name] = table[written[found[0]]]
    return columns


def _columns_of_dicts(rows: Any) -> dict[str, Any]:
    """As `_columns_of_table`, but each event may spell its keys in its own way."""
    if not all(issubclass(kind, Mapping) for kind in set(map(type, rows))):
        raise RecordError("Each event of a record is a dict with a `time` and a `code`.")
    layouts = list(map(tuple, rows))
    keys = {layout: _columns_of_table({key: key for key in layout}, layout) for layout in set(layouts)}
    if timeless := [layouts.index(layout) for layout, own in keys.items() if "time" not in own]:
        raise RecordError(f"Event {min(timeless)} has no `time`. A static fact has the time None.")
    columns = {}
    for name in {name for own in keys.values() for name in own}:
        key, *others = {own[name] for own in keys.values() if name in own}
        if others:
            spelled = zip(rows, map(keys.__getitem__, layouts), strict=True)
            cells = [row[own[name]] if name in own else None for row, own in spelled]
        else:
            cells = [row.get(key) for row in rows]
        columns[name] = np.fromiter(cells, object, len(cells))
    return columns


def _is_empty(cells: Any) -> bool:
    """Whether this is an Arrow column of nulls."""
    return getattr(cells, "null_count", None) == len(cells)


def _patients(ids: np.ndarray) -> set[str]:
    """The distinct ids. A data frame makes floats of ids with gaps, so 7, 7.0 and "7" are one."""
    return {str(id_).strip().removesuffix(".0") for id_ in set(ids.tolist()) if not _is_missing(id_)}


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
            with suppress(OverflowError):  # The years 1 and 9999, which stand for an open end, have no room to move.
                moment = moment.astimezone(UTC)
            moments[value] = moment.replace(tzinfo=None)
    index_of = dict(zip(moments, count(1)))
    return np.array([None, *moments.values()], dtype=TIME)[list(map(index_of.get, given, repeat(0)))], zones


def _as_moment(value: Any, name: str) -> date:
    if isinstance(value, date):
        return value
    if isinstance(value, (str, np.datetime64)):
        for kind in (date, datetime):
            with suppress(ValueError):
                return kind.fromisoformat(str(value).strip())
    raise RecordError(f"`{name}` holds {value!r}. Give a datetime, or text such as '2024-03-01 08:10'.")


def _as_results(cells: np.ndarray, texts: list[str] | None = None) -> tuple[np.ndarray, list[str]]:
    """Numbers and texts, from a column that should hold numbers and one of text. Either may hold the other kind."""
    if cells.dtype.kind in "OU":
        given = cells.tolist()
        kinds = set(map(type, given))
        if any(issubclass(kind, str) for kind in kinds):
            words = _as_texts(np.array([c if isinstance(c, str) else None for c in given]), NO_VALUE)
            texts = [text or word for text, word in zip(texts or words, words, strict=True)]
            plain = {word: found[0] for word in set(words) if (found := parse_result(word))}
            given = [plain.get(w) if isinstance(c, str) else c for c, w in zip(given, words, strict=True)]
        if not kinds <= {float, int, type(None)}:  # numpy reads None as NaN, but not pandas' NA.
            cells = np.fromiter((np.nan if _is_missing(cell) else cell for cell in given), object, len(given))
    with np.errstate(over="ignore"):
        try:
            numbers = cells.astype(np.float32)
        except (TypeError, ValueError) as error:
            raise RecordError(f"A value or a reference range must be a number or text: {error}.") from None
        if results := {text: found for text in set(texts or ()) if text and (found := parse_result(text))}:
            rows = np.array([row for row, text in enumerate(texts or ()) if text in results])
            bounds, comparators = zip(*(results[texts[row]] for row in rows.tolist()), strict=True)  # type: ignore[index]
            own = np.where(np.isnan(numbers[rows]), np.array(bounds, np.float32), numbers[rows])
            towards = np.array([{"<": -np.inf, ">": np.inf}.get(sign, np.nan) for sign in comparators], np.float32)
            numbers[rows] = np.where(np.isnan(towards), own, np.nextafter(own, towards))
    return np.where(np.isfinite(numbers), numbers, np.float32("nan")), texts or []


def _as_texts(values: np.ndarray, no_value: frozenset[str] = frozenset()) -> list[str]:
    given = values.tolist()
    texts = {value: "" if _is_missing(value) else str(value).strip() for value in set(given)}
    texts.update(dict.fromkeys([value for value, text in texts.items() if text in no_value], ""))
    return list(map(texts.__getitem__, given))


def _is_missing(value: Any) -> bool:
    """None, empty text, NaN, NaT and pandas' NA, which cannot be compared."""
    return value is None or type(value).__name__ == "NAType" or value != value or (isinstance(value, str) and not value)
