"""The columns of one table, as SQL. Whatever is asked for is noted, and `load` then reads those columns in one pass."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from ....errors import InputError
from ...io.columns import Kind
from ...io.database import Database, among, listed
from ...io.table_files import open_table, reading
from ...io.tables import load_columns
from ...spelling import canonical_column, parse_result
from .language import Span

#: Cells that say that there is no value, in lower case. "None" and "unknown" can be categories, but not numbers.
NO_VALUE = ("na", "n/a", "n.a.", "nan", "nat", "null", "-", "--", ".", "#value!", "#div/0!", "#ref!", "#null!", "#num!")
NO_NUMBER = ("none", "unknown", "missing", "not done", "not measured", "not available", "nd", "n.d.")
MAX_COLUMNS = 2500


@dataclass(frozen=True)
class Condition:
    """`COLUMN`, which holds yes or no, or a comparison such as `COLUMN=a|b` or `COLUMN>7`."""

    column: str
    operator: str = ""
    value: str = ""


class Cells:
    """The open files of table `name`. `expected` holds some of its columns, by which the header is found."""

    def __init__(
        self,
        db: Database,
        name: str,
        paths: Sequence[Path],
        expected: Sequence[str | None],
        missing: Collection[str] = (),
    ) -> None:
        self.db, self.name, self.paths, self.expected, self.missing = db, name, paths, expected, missing
        self.view = db.new_name()
        self.files = []
        for path in paths:
            with reading(path):
                if file := open_table(path, [canonical_column(column) for column in expected if column]):
                    self.files.append(file)
        #: Each column's header as it is written, by its canonical name.
        self.headers = {
            name: " ".join(header.split())
            for file in self.files
            for name, header in zip(file.names, file.headers, strict=True)
        }
        if len(self.headers) > MAX_COLUMNS:
            raise InputError(f"Table {name} has over {MAX_COLUMNS:,} columns. Leave out those that are not needed.")
        self.aliases: dict[tuple[str, Kind], str] = {}
        self._only_numbers: list[str] = []

    def has(self, column: str) -> bool:
        return canonical_column(column) in self.headers

    def header(self, column: str) -> str:
        """The header of `column` as it is written. A column that the table lacks is an error."""
        name = canonical_column(column)
        if name not in self.headers:
            close = get_close_matches(name, self.headers, 1)
            hint = f"Is it {self.headers[close[0]]}?" if close else f"It has: {', '.join(self.headers.values())[:400]}"
            raise InputError(f"Table {self.name} has no column {column}. {hint}")
        return self.headers[name]

    def raw(self, column: str, kind: Kind) -> str:
        name = canonical_column(self.header(column))
        if (name, kind) not in self.aliases:
            for file in self.files:
                if (count := file.names.count(name)) != 1:
                    raise InputError(f"{file.path} has {'two columns named' if count else 'no column'} {column}.")
            self.aliases[name, kind] = f"c{len(self.aliases)}"
        return self.aliases[name, kind]

    def unless_missing(self, text: str, words: Iterable[str] = NO_VALUE) -> str:
        numbers = [f"{word}.0" for word in self.missing if re.fullmatch(r"-?\d+", word)]
        spellings = [*words, *numbers, *(word.lower() for word in self.missing)]
        return f"(CASE WHEN NOT {among(f'lower({text})', spellings)} THEN {text} END)"

    def text(self, column: str | None) -> str:
        return self.unless_missing(self.raw(column, Kind.TEXT)) if column else "CAST(NULL AS VARCHAR)"

    def number(self, column: str | None, strict: bool = False) -> str:
        """With `strict`, a cell that holds something else than a number is an error."""
        if not column:
            return "CAST(NULL AS DOUBLE)"
        alias = self.raw(column, Kind.NUMBER)
        self._only_numbers += [column] * strict
        codes = "".join(f" AND {alias} <> {parsed[0]}" for word in self.missing if (parsed := parse_result(word)))
        return f"(CASE WHEN isfinite({alias}){codes} THEN {alias} END)"

    def non_number(self, column: str | None) -> str:
        """The results in a column of numbers that are none, such as `<5`."""
        if not column:
            return "CAST(NULL AS VARCHAR)"
        return self.unless_missing(f"{self.raw(column, Kind.NUMBER)}_text", (*NO_VALUE, *NO_NUMBER))

    def hours(self, span: Span) -> str:
        if span.fixed_hours is not None:
            return repr(span.fixed_hours)
        return f"({self.number(span.amount, strict=True)} * CAST('{span.unit_hours!r}' AS DOUBLE))"

    def parse(self, text: str) -> Condition:
        """Read `text` against the header, whose names may themselves hold `=` or `>`."""
        if self.has(text):
            return Condition(text)
        readings = [
            Condition(text[: match.start()].strip(), match[0].replace("==", "="), text[match.end() :].strip())
            for match in re.finditer(r"[<>!=]=|[<>=]", text)
        ]
        found = next((reading for reading in reversed(readings) if self.has(reading.column)), None)
        self.header(found.column if found else readings[0].column if readings else text)
        assert found is not None
        return found

    def can_test(self, condition: str) -> bool:
        """Whether the table has the column that `condition` is about."""
        return any(self.has(condition[: match.start()]) for match in re.finditer(r"[<>!=]|$", condition))

    def holds(self, condition: Condition) -> str:
        """Whether a row meets `condition`. It is null where the cell is empty."""
        if not condition.operator:
            return self.raw(condition.column, Kind.FLAG)
        if condition.operator in ("=", "!="):
            equal = is_among(self.text(condition.column), condition.value.split("|"))
            return equal if condition.operator == "=" else f"(NOT {equal})"
        limit = parse_result(condition.value)
        if limit is None or limit[1]:
            raise InputError(f"Table {self.name}: {condition.column} is compared with {condition.value!r}, no number.")
        return f"({self.number(condition.column, strict=True)} {condition.operator} {limit[0]!r})"

    def load(self, limit: int | None = None) -> int:
        """Create the view, and return its number of rows. With `limit`, reading stops soon after that many."""
        named = {alias: name for (name, _), alias in self.aliases.items()}
        kinds = {alias: kind for (_, kind), alias in self.aliases.items()}
        count = load_columns(self.db, self.view, [(file, named) for file in self.files], kinds, limit)
        for column in dict.fromkeys(self._only_numbers):
            odd = f"SELECT source_row, {self.non_number(column)} AS cell FROM {self.view} WHERE cell IS NOT NULL"
            for row, cell in self.db.rows(f"{odd} LIMIT 1"):
                raise InputError(f"Table {self.name}, data row {row}: {column} is {cell[:60]!r}, which is no number.")
        return count


def is_among(text: str, values: Iterable[str]) -> str:
    """SQL for whether `text` is one of `values`, whatever its letter case, and however a number or a yes is written."""
    values = [value.strip().lower() for value in values]
    tests = [f"lower({text}) IN {listed([*values, *(f'{value}.' for value in values)])}"]
    if numbers := [repr(parsed[0]) for value in values if (parsed := parse_result(value)) and not parsed[1]]:
        tests.append(f"(try_cast(replace({text}, ',', '.') AS DOUBLE) IN ({', '.join(numbers)})) IS true")
    for words in (("1", "true", "yes"), ("0", "false", "no")):
        if set(words) & set(values):
            tests.append(f"lower({text}) IN {listed(words)}")
    return f"({' OR '.join(tests)})"
