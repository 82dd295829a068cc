"""One answered case as people read it: the events known at the prediction time, and the findings that cite them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime

import meds
import pyarrow as pa

from ...errors import InputError
from .formatting import percent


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
    effect: str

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
    effect_note: str


def _minute(time: datetime) -> str:
    return time.isoformat(" ", "minutes")


def view_case(prediction_time: datetime, result: dict, record: pa.Table, descriptions: Mapping[str, str]) -> CaseView:
    events = [
        _event(index, row, descriptions)
        for index, row in enumerate(record.to_pylist())
        if row["code"] != meds.death_code and (row["time"] is None or row["time"] <= prediction_time)
    ]
    events.sort(key=lambda event: (event.time is not None, event.time or prediction_time))

    findings, direct = [], result.get("direct_probability")
    for number, item in enumerate(result.get("evidence", []), start=1):
        rows = set(item["events"])
        if any(not 0 <= row < len(record) for row in rows):
            raise InputError(f"The evidence '{item['text']}' cites an event that this record does not have.")
        cited = [event for event in events if event.index in rows]
        for event in cited:
            event.cited_by.append(number)
        findings.append(Finding(number, item["text"], cited, _effect(item.get("probability_without"), direct)))

    note = ""
    if any(finding.effect for finding in findings):
        note = "Without it: the direct answer's probability when that finding is removed from the record."
        note += "" if direct is None else f" With the whole record it is {percent(direct)}."
    return CaseView(_minute(prediction_time), events, findings, note)


def _event(index: int, row: dict, descriptions: Mapping[str, str]) -> Event:
    number = row.get("numeric_value")
    number = number if number is not None and math.isfinite(number) else None
    value = [None if number is None else f"{number:.7g}", row.get("text_value")]
    value.append(row.get("unit") if any(value) else None)
    source = [row.get("source_table"), None if row.get("source_row") is None else f"row {row['source_row']}"]
    name = descriptions.get(row["code"]) or row["code"]
    value_text, source_text = (" ".join(filter(None, parts)) for parts in (value, source))
    return Event(index, row["time"], row["code"], name, number, value_text, source_text)


def _effect(without: float | None, direct: float | None) -> str:
    if without is None:
        return ""
    return percent(without) + ("" if direct is None else f" ({100 * (without - direct):+z.1f} points)")
