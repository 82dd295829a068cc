"""The mapping language: what a mapping file may say. docs/tables.md describes it for users."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from ....errors import InputError
from ...settings import OneOrMore, TaskName

SHIPPED = Path(__file__).parents[1] / "mappings"
HOURS_IN = {"second": 1 / 3600, "minute": 1 / 60, "hour": 1, "day": 24, "week": 168, "month": 730.5, "year": 8766}
EventType = Literal["demographic", "visit", "condition", "measurement", "drug", "procedure", "device", "observation"]
_MAX_BYTES = 1 << 21


@dataclass(frozen=True)
class Span:
    """A length of time, written `COLUMN:days` or `30:days`."""

    amount: str
    unit_hours: float

    @classmethod
    def parse(cls, text: str) -> Self | None:
        match = re.fullmatch(rf"(?i)(.+?)\s*:\s*({'|'.join(HOURS_IN)})s?", text.strip())
        return cls(match[1], HOURS_IN[match[2].lower()]) if match else None

    @property
    def fixed_hours(self) -> float | None:
        """The length in hours, or None if a column gives it."""
        return float(self.amount) * self.unit_hours if re.fullmatch(r"-?\d{1,9}(\.\d+)?", self.amount) else None


def is_date(time: str | None) -> bool:
    """Whether `time` names a column of dates, as opposed to an offset."""
    return time is not None and Span.parse(time) is None


def _short_for(key: str) -> BeforeValidator:
    """Lets plain text stand for a section that has only `key`."""
    return BeforeValidator(lambda given: ({key: given} if given else {}) if isinstance(given, str) else given)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


class Column(Section):
    """A column that is an event of its own. What is left out is read from its header and its values."""

    name: str | None = None
    unit: str | None = None
    code: str | None = None
    kind: Literal["number", "category", "icd"] | None = None
    type: EventType | None = None
    values: dict[str, str] = {}
    scale: float = 1


class Sex(Section):
    column: str
    female: OneOrMore = ["f", "female", "woman"]
    male: OneOrMore = ["m", "male", "man"]


class Stay(Section):
    start: str
    end: str | None = None
    died: str | None = None


class Dictionary(Section):
    table: str
    code: str
    name: str


class Label(Section):
    target: str
    time: str | None = None
    duration: str | None = None
    horizon: str | None = None
    question: str | None = None

    @model_validator(mode="after")
    def _lengths_have_units(self) -> Self:
        if self.duration and not Span.parse(self.duration):
            raise ValueError(f"give the duration with its unit, as in {self.duration}:days. Units: seconds to years")
        if self.horizon and not (self.duration and (span := Span.parse(self.horizon)) and (span.fixed_hours or 0) > 0):
            raise ValueError("a horizon needs a duration, and is written as in 5:years")
        return self


class Table(Section):
    file: str | None = None
    optional: bool = False
    # Whose each row is, and when it was known.
    id: str | None = None
    patient: str | None = None
    visit: str | None = None
    time: str | None = None
    known: str | None = None
    end: str | None = None
    static: bool = False
    billed: bool = False
    where: OneOrMore = []
    thin: str | None = None
    missing: OneOrMore = []
    type: EventType | None = None
    # A long table has one event a row.
    code: OneOrMore = []
    system: str | None = None
    name: str | None = None
    dictionary: Dictionary | None = None
    levels: str | None = Field(default=None, min_length=1)
    value: str | None = None
    text: str | None = None
    unit: str | None = None
    low: str | None = None
    high: str | None = None
    # A wide table has one event a cell.
    columns: dict[str, Annotated[Column, _short_for("name")]] = {}
    all_columns: bool = False
    ignore: OneOrMore = []
    # Patients, stays and outcomes.
    birth: str | None = None
    age: str | None = None
    sex: Annotated[Sex, _short_for("column")] | None = None
    death: str | None = None
    stay: Stay | None = None
    split: str | None = None
    labels: dict[TaskName, Annotated[Label, _short_for("target")]] = {}

    @model_validator(mode="before")
    @classmethod
    def _short_columns(cls, given: Any) -> Any:
        """`columns` may also be `all`, one name or a list of names."""
        if not isinstance(given, dict) or isinstance(columns := given.get("columns", {}), dict):
            return given
        if columns == "all":
            return given | {"columns": {}, "all_columns": True}
        return given | {"columns": {str(name): {} for name in (columns if isinstance(columns, list) else [columns])}}

    @model_validator(mode="after")
    def _keys_go_together(self) -> Self:
        for key in ("system", "name", "dictionary", "levels", "value", "text", "unit", "low", "high"):
            if getattr(self, key) and not self.code:
                raise ValueError(f"`{key}` needs `code`, the column that says what each row is")
        if self.thin and not ((span := Span.parse(self.thin)) and (span.fixed_hours or 0) > 0 and self.time):
            raise ValueError("`thin` needs `time`, and is written as in 1:hours")
        if self.static and (self.time or self.known):
            raise ValueError("a `static` table holds at all times, so it has no `time` or `known`")
        if self.known and not self.time:
            self.time = self.known
        return self

    @property
    def has_events(self) -> bool:
        return bool(self.code or self.columns or self.all_columns)

    def times(self) -> Iterator[str]:
        stay = (self.stay.start, self.stay.end) if self.stay else ()
        labels = (label.time for label in self.labels.values())
        return filter(None, (self.time, self.known, self.end, self.death, *stay, *labels))


class Mapping(Section):
    name: str | None = None
    id: str | None = None
    tables: dict[str, Table] = Field(min_length=1, max_length=200)

    @property
    def is_dated(self) -> bool:
        return any(is_date(time) for table in self.tables.values() for time in table.times())

    @property
    def is_timeless(self) -> bool:
        """Whether all rows are known at one moment, since the mapping gives no time at all."""
        return not any(any(table.times()) for table in self.tables.values())

    def files(self) -> list[str]:
        """The names of the source's tables that are read."""
        dictionaries = [table.dictionary.table for table in self.tables.values() if table.dictionary]
        return [*(table.file or name for name, table in self.tables.items()), *dictionaries]

    @model_validator(mode="after")
    def _every_row_has_a_patient_and_a_time(self) -> Self:
        stays = [table.stay for table in self.tables.values() if table.stay and table.visit]
        for name, table in self.tables.items():
            if not (table.id or self.id or table.visit and stays and not table.stay):
                raise ValueError(f"table {name} needs `id`, or a `visit` that a table of stays also has")
            if self.is_timeless:
                continue
            if table.has_events and not (table.time or table.static or table.visit or table.stay):
                raise ValueError(f"table {name} needs `time`. Or give its `visit`, or say that it is `static`")
            if not table.time and (untimed := [task for task, label in table.labels.items() if not label.time]):
                raise ValueError(f"label {untimed[0]} of table {name} needs `time`, at which it is to be predicted")
            own_stay = [table.stay] if table.stay else stays if table.visit else []
            has_origin = is_date(table.time) or own_stay and all(is_date(stay.start) for stay in own_stay)
            if self.is_dated and not has_origin and (table.age or not all(map(is_date, table.times()))):
                raise ValueError(
                    f"table {name} has an offset or an age, but no date to count it from. "
                    "Give a `time` with dates, or the `visit` of a stay that has them"
                )
        return self


class _Loader(yaml.BaseLoader):
    """Reads every value as text, so that `No` and `007` stay as they are, and refuses a repeated key."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def load_mapping(file: Path) -> Mapping:
    try:
        if file.stat().st_size > _MAX_BYTES:
            raise InputError(f"{file} is over 2 MB, so it is no mapping. `gloc map` drafts one.")
        with file.open("rb") as stream:
            content = yaml.load(stream, _Loader)
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise InputError(f"The mapping {file} cannot be read: {error}") from None
    return validate_mapping(content, f"The mapping {file} is wrong:")


def validate_mapping(content: Any, heading: str) -> Mapping:
    try:
        return Mapping.model_validate(content)
    except ValidationError as error:
        raise InputError(heading + "".join(map(_describe, error.errors()[:10]))) from None


def _describe(error: Any) -> str:
    problems = {"extra_forbidden": "there is no such key", "model_type": "this must hold keys with their values"}
    problem = problems.get(error["type"], error["msg"].removeprefix("Value error, "))
    return f"\n  {'.'.join(map(str, error['loc']))}{': ' * bool(error['loc'])}{problem}"
