"""One answered case as people read it: the events known at the prediction time, and the findings that cite them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime

import pyarrow as pa

from ...data.spelling import DEATH
from ...errors import InputError
from .formatting import percent

MAX_UNREAD_SHOWN = 5
#: An effect fills its bar only from this many log-odds on, so that a case's largest does not look large when it is not.
FULL_BAR = 0.5


@dataclass
class Event:
    index: int  # its row in the record
    time: datetime | None
    code: str
    name: str
    number: float | None
    value: str
    source: str
    cited_by: list[int] = field(default_factory=list)

    @property
    def when(self) -> str:
        return "static" if self.time is None else _minute(self.time)


@dataclass
class Finding:
    number: int
    text: str
    events: list[Event]
    without: str  # the probability when it is removed, in words
    effect: float | None  # in log-odds
    bar: float = 0  # its effect as a share of the case's largest, from -1 to 1

    @property
    def summary(self) -> str:
        if not self.events:
            return "Not found in the record"
        latest, numbers = self.events[-1], [event.number for event in self.events if event.number is not None]
        told = ", ".join(filter(None, [latest.value, latest.when, latest.source]))
        spread = f" from {min(numbers):.7g} to {max(numbers):.7g}" if len(set(numbers)) > 1 else ""
        return told if len(self.events) == 1 else f"{len(self.events)} events{spread}; latest {told}"


@dataclass
class CaseView:
    cut: str
    events: list[Event]  # static ones first, then by time
    findings: list[Finding]
    unread: str


def _minute(time: datetime) -> str:
    return time.isoformat(" ", "minutes")


def view_case(prediction_time: datetime, result: dict, record: pa.Table, descriptions: Mapping[str, str]) -> CaseView:
    events = [
        _event(index, row, descriptions)
        for index, row in enumerate(record.to_pylist())
        if row["code"] != DEATH and (row["time"] is None or row["time"] <= prediction_time)
    ]
    events.sort(key=lambda event: (event.time is not None, event.time or prediction_time))

    findings = []
    for number, item in enumerate(result.get("evidence", []), start=1):
        rows = set(item["events"])
        if any(not 0 <= row < len(record) for row in rows):
            raise InputError(f"The evidence '{item['text']}' cites an event that this record does not have.")
        cited = [event for event in events if event.index in rows]
        for event in cited:
            event.cited_by.append(number)
        without = _without(item.get("probability_without"), result["probability"])
        findings.append(Finding(number, item["text"], cited, without, item.get("effect")))
    largest = max([FULL_BAR, *(abs(finding.effect or 0) for finding in findings)])
    for finding in findings:
        finding.bar = (finding.effect or 0) / largest
    return CaseView(_minute(prediction_time), events, findings, _unread(result.get("unread", [])))


def _event(index: int, row: dict, descriptions: Mapping[str, str]) -> Event:
    number = row.get("numeric_value")
    number = number if number is not None and math.isfinite(number) else None
    value = [None if number is None else f"{number:.7g}", row.get("text_value")]
    value.append(row.get("unit") if any(value) else None)
    source = [row.get("source_table"), None if row.get("source_row") is None else f"row {row['source_row']}"]
    name = descriptions.get(row["code"]) or row["code"]
    value_text, source_text = (" ".join(filter(None, parts)) for parts in (value, source))
    return Event(index, row["time"], row["code"], name, number, value_text, source_text)


def _without(without: float | None, probability: float) -> str:
    return "" if without is None else f"{percent(without)} ({100 * (without - probability):+z.1f} points)"


def _unread(unread: list[dict]) -> str:
    """A sentence on the events that the model could not use, with the commonest of their codes."""
    if not unread:
        return ""
    commonest = sorted(unread, key=lambda item: -item["count"])[:MAX_UNREAD_SHOWN]
    named = ", ".join(" in ".join(filter(None, [item["code"], item.get("unit")])) for item in commonest)
    more = f" and {len(unread) - len(commonest):,} more" if len(unread) > len(commonest) else ""
    return f"The model could not use {sum(item['count'] for item in unread):,} of the record's events: {named}{more}."
