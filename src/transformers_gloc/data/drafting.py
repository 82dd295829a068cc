"""`gloc map`: a first mapping for a set of tables, guessed from their headers and first rows.

A draft errs towards reading too little. What it cannot tell is left as a comment, for the user to settle.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import yaml

from ..errors import InputError
from ..folders import scratch_folder, write_text
from .io.database import Database
from .io.files import table_name
from .readers import eicu
from .readers.mapping.cells import Cells
from .readers.mapping.language import HOURS_IN
from .readers.mapping.locating import table_files
from .readers.mapping.profiles import Profile, profile, split_unit, words
from .readers.mapping.targets import task_name
from .settings import DataSettings
from .sources import as_files, as_source, describe

_SAMPLE_ROWS = 20_000
_MAX_TABLES = 200
_HEADING = """\
# Drafted by `gloc map`, and a guess throughout. docs/tables.md explains each key.
# Check above all that no input is known only after the time of prediction, and then pass this file to --mapping.
"""
_ID = r"(id|key|no|nbr|number|num)"
#: What the words of a header look like, for each role.
_NAMES = {
    "id": rf"(patient|pat|subject|person|participant|member|case|study|record|pt) ?{_ID}|patient|subject|mrn|pid|seqn",
    "visit": rf"(hadm|visit|encounter|enc|admission|adm|stay|episode)( occurrence)? ?{_ID}|encounter|csn",
    "known": r".*(store|enter|entry|result|report|record|issue|verif).*",
    "end": r".*(end|stop|disch|out ?time).*",
    "birth": r".*(birth|\bdob\b).*",
    "death": r".*(death|\bdod\b|died).*",
    "code": r"(\w+ )?(code|item ?id|loinc|icd ?\d*|ndc|cpt)",
    "name": r"(\w+ )?(name|description|label|title)|test|lab|drug|medication|parameter|variable|diagnosis|procedure",
    "value": r"value ?num|numeric value|(\w+ )?(value|result)",
    "unit": r"(\w+ )?(units?|uom)|value ?uom",
    "split": r"split|set|partition",
    "outcome": r".*\b(died|death|dead|deceased|expired?|mortality|outcome|target|label|readmi\w+|disch\w*|los"
    r"|length of stay|disposition)\b.*",
    "died": r".*\b(died|death|dead|deceased|expired?|mortality)\b.*",
}
_TYPES = {"drug": "drug|medic|prescri|\\brx", "condition": "diagnos|condition|problem", "procedure": "proced|treatm"}


def draft_mapping(source: Any, out: Path | str, settings: DataSettings | None = None) -> None:
    """Write a draft of a mapping for the tables of `source` to the new file `out`. It holds no value of any row."""
    source, out, settings = as_source(source), Path(out), settings or DataSettings()
    if out.exists():
        raise InputError(f"{out} exists, and may hold your edits. Give a new file.")
    if isinstance(source, Path) and not source.exists():
        raise InputError(f"{source} does not exist.")
    with (
        scratch_folder(out.resolve().parent) as scratch,
        closing(Database(scratch, settings)) as db,
        as_files(source, scratch, settings, _SAMPLE_ROWS) as folder,
    ):
        if eicu.recognises(folder):
            text = eicu.MAPPING.read_text(encoding="utf-8")
        elif tables := dict(_profiles(db, folder)):
            text = _HEADING + "\n".join(_draft(tables)) + "\n"
        else:
            raise InputError(f"{describe(source)} holds no table with rows.")
    write_text(out, text)


def _profiles(db: Database, folder: Path) -> Iterator[tuple[str, list[Profile]]]:
    """Each table's columns. Numbered files and the parts in a folder are one table, judged by its first file."""
    files: dict[str, Path] = {}
    for file in table_files(folder):
        name = re.sub(r"([_.-](part[_-]?)?\d+)+$", "", table_name(file) or file.stem.lower())
        is_part = re.fullmatch(r"(part|data|chunk)\b.*|\d*", name) and folder not in (file, file.parent)
        if file.suffix.lower() != ".txt" or file == folder:
            files.setdefault(file.parent.name.lower().removesuffix(".parquet") if is_part else name, file)
    if len(files) > _MAX_TABLES:
        raise InputError(f"{folder} has over {_MAX_TABLES} tables. Give a folder or a schema with those that you need.")
    for name, file in files.items():
        cells = Cells(db, name, [file], [])
        if headers := list(filter(None, cells.headers.values())):
            yield name, list(profile(cells, headers, _SAMPLE_ROWS).values())


def _named(role: str, columns: Iterable[Profile]) -> list[Profile]:
    return [column for column in columns if re.fullmatch(_NAMES[role], words(column.header))]


def _line(key: str, value: Any, comment: str = "") -> str:
    """One key of a table as YAML, in which any header stays text."""
    text = yaml.safe_dump({key: value}, default_flow_style=True, allow_unicode=True, width=1e9, sort_keys=False)
    return f"{text.strip()[1:-1]}{'  # ' * bool(comment)}{comment}"


def _time(column: Profile) -> str | None:
    """How a mapping names the column as a time, or None if it is none."""
    if column.kind == "date":
        return column.header
    unit = re.fullmatch(rf"(?:\w+ )?({'|'.join(HOURS_IN)})s?(?: (?:from|since|after) .*)?", words(column.header))
    is_offset = unit and column.kind == "number" and not re.search(r"year|follow|surv|age|los", words(column.header))
    return f"{column.header}:{unit[1]}s" if unit and is_offset else None


def _draft(tables: dict[str, list[Profile]]) -> Iterator[str]:
    every = [column for columns in tables.values() for column in columns]
    ids = _named("id", every) or [column for column in every if re.search(r"(\b|_)id$", column.header.lower())]
    if not ids:
        yield "# No column looks like a patient's id. Name it here."
    id_column = Counter(column.header for column in ids).most_common(1)[0][0] if ids else every[0].header
    lookups = {
        name: columns
        for name, columns in tables.items()
        if words(id_column) not in [words(column.header) for column in columns]
        and not _named("id", columns)
        and not _named("visit", columns)
    }
    is_timed = any(_time(column) for column in every if column not in _named("birth", every))
    yield _line("id", id_column)
    yield "tables:"
    for name, columns in tables.items():
        if name in lookups:
            yield f"  # {_line(name, 'names no patient')}"
        else:
            yield f"  {_line(name, {}).removesuffix(' {}')}"
            yield from (f"    {line}" for line in _Table(name, columns, id_column, lookups, is_timed).lines() or ["{}"])


class _Table:
    """Gives a table's columns their roles. Each role takes its column from those that are `left`."""

    def __init__(
        self, name: str, columns: list[Profile], id_column: str, lookups: dict[str, list[Profile]], is_timed: bool
    ) -> None:
        self.name, self.lookups, self.is_timed = name, lookups, is_timed
        self.left = [column for column in columns if words(column.header) != words(id_column)]
        self.patients = max((column.distinct for column in columns if column not in self.left), default=0)
        self.keys: dict[str, Any] = {}
        if len(self.left) == len(columns):
            self._take("id", _named("id", self.left))

    def _take(self, key: str, candidates: Iterable[Profile], as_time: bool = False) -> Profile | None:
        column = next((column for column in candidates if column in self.left), None)
        if column:
            self.left.remove(column)
            self.keys[key] = _time(column) if as_time else column.header
        return column

    def lines(self) -> list[str]:
        self._take("visit", _named("visit", self.left))
        self._take("split", [column for column in _named("split", self.left) if column.distinct <= 3])
        self._take("sex", [column for column in self.left if column.is_sex])
        self._times()
        is_long = "stay" not in self.keys and self._long()
        outcomes = [] if is_long else _named("outcome", self.left)
        suspects = [column for column in self.left if column.suspicion(self.patients) or column.kind == "date"]
        unread = [column for column in self.left if is_long or column in outcomes or column in suspects]
        if len(unread) < len(self.left):
            self.keys |= {"columns": "all"} | ({"ignore": [column.header for column in unread]} if unread else {})
        lines = [_line(key, value) for key, value in self.keys.items()]
        if unread and "ignore" not in self.keys:
            lines.append(f"# {_line('Not read', [column.header for column in unread])}")
        has_events = "code" in self.keys or "columns" in self.keys
        if has_events and self.is_timed and not {"time", "known", "visit", "stay"} & self.keys.keys():
            lines.append(_line("static", True, "Check: with no time, these rows are input at all times."))
        elif has_events and "time" not in self.keys and {"visit", "stay"} & self.keys.keys() and self.is_timed:
            lines.append("# With no `time`, these rows are known only when their stay has ended.")
        for column in (column for column in outcomes if column.distinct == 2):
            label = {task_name(split_unit(column.header)[0]): {"target": column.header}}
            lines.append(f"# {_line('labels', label)}")
        return lines if self.keys else [*lines, _line("columns", [])]

    def _times(self) -> None:
        times = [column for column in self.left if _time(column)]
        self._take("birth", _named("birth", times), as_time=True)
        self._take("death", _named("death", times), as_time=True)
        ends = _named("end", times)
        starts = [column for column in times if column in self.left and column not in ends]
        if starts and ends and re.search(r"admi|encounter|visit|stay|episode", self.name):
            self._take("start", starts, as_time=True)
            self._take("end", ends, as_time=True)
            self._take("died", [c for c in _named("died", self.left) if c.distinct <= 2 and c.kind == "number"])
            self.keys["stay"] = {key: self.keys.pop(key) for key in ("start", "end", "died") if key in self.keys}
            return
        entered = _named("known", starts)
        self._take("time", [column for column in starts if column not in entered] or starts, as_time=True)
        self._take("known", entered, as_time=True)
        if "time" in self.keys:
            self._take("end", ends, as_time=True)

    def _long(self) -> bool:
        """Take the columns of a table with one event a row, if it looks like one."""
        codes = _named("code", self.left) + [column for column in self.left if column.kind == "icd"]
        names = [column for column in _named("name", self.left) if column.kind == "category"]
        kind = next((kind for kind, pattern in _TYPES.items() if re.search(pattern, self.name)), None)
        if not (codes or names) or not (kind or _named("value", self.left)):
            return False
        code = self._take("code", codes or names)
        assert code is not None
        if code.kind == "icd" or "loinc" in words(code.header):
            self.keys["system"] = "LOINC" if code.kind != "icd" else "ICD"
        self._take("name", names)
        values = _named("value", self.left)
        self._take("value", sorted((v for v in values if v.kind == "number"), key=lambda v: v.numbers < v.filled))
        self._take("text", values)
        self._take("unit", _named("unit", self.left) if values else [])
        for table, columns in self.lookups.items():
            same = [column for column in columns if words(column.header) == words(code.header)]
            if same and (titles := _named("name", columns)):
                self.keys["dictionary"] = {"table": table, "code": same[0].header, "name": titles[0].header}
        self.keys |= {"type": kind} if kind else {}
        if code.kind == "icd" and self.is_timed:
            self.keys["billed"] = True
        return True
