"""Times, numbers and labels as people and spreadsheets spell them.

A column's spelling is chosen after looking at all of it. Nothing is guessed: one that reads two ways is refused.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from ...errors import InputError
from .columns import MISSING, Kind
from .database import Database, among, identifier, quote

_NO_VALUE = (*MISSING, "NaT", "None", "-", ".")
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_NAMED_DAYS = ("%Y %m %d", "%Y%m%d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d%b%Y")
_ZONE = r"'(:\d\d(?:\.\d+)?) ?(Z|UTC|[+-]\d\d(?::?\d\d)?)$'"


def flag(cell: str) -> str:
    """SQL for the yes or no that the text `cell` spells, which is null if it spells neither."""
    return f"""CASE WHEN lower(trim({cell})) IN ('true', 't', 'yes', 'y') THEN true
        WHEN lower(trim({cell})) IN ('false', 'f', 'no', 'n') THEN false
        ELSE CASE try_cast(replace({cell}, ',', '.') AS DOUBLE) WHEN 1 THEN true WHEN 0 THEN false END END"""


@dataclass(frozen=True)
class Column:
    """Column `name` of the all-text table `table`, which was read from column `header` of `origin`."""

    db: Database
    table: str
    name: str
    origin: str
    header: str

    @property
    def cell(self) -> str:
        return f"(CASE WHEN NOT {among(identifier(self.name), _NO_VALUE)} THEN {identifier(self.name)} END)"

    def first(self, condition: str) -> str | None:
        """Where the first filled cell that meets `condition` is, and what it holds."""
        rows = self.db.rows(
            f"SELECT source_row, {self.cell} FROM {self.table} WHERE {self.cell} IS NOT NULL AND ({condition}) LIMIT 1"
        )
        return f"{self.origin}, data row {rows[0][0]}: {self.header} is {rows[0][1][:60]!r}" if rows else None


def decimal_mark(columns: Sequence[Column]) -> str | None:
    """The decimal mark of a table's columns of numbers, if they show one and not the other."""

    def shows(mark: str) -> bool:
        decimal = rf"'-?(\d*[{mark}](\d\d?|\d{{4,}})|0[{mark}]\d+)'"
        for table, group in groupby(columns, lambda column: column.table):
            found = " OR ".join(f'regexp_full_match("{column.name}", {decimal})' for column in group)
            if columns[0].db.rows(f"SELECT 1 FROM {table} WHERE {found} LIMIT 1"):
                return True
        return False

    shown = [mark for mark in ",." if len(columns) > 1 and shows(mark)]
    return shown[0] if len(shown) == 1 else None


def careful(kind: Kind, column: Column, mark: str | None = None) -> list[str]:
    """Expressions for `kind.columns` that read every cell of `column`.

    `mark` is the table's decimal mark. It settles numbers such as 1.234 and 1,234 where their own column does not.
    """
    if kind is Kind.KEY:
        return [f"hash({column.cell}) >> 1"]
    if not (kind is Kind.NUMBER and mark == ",") and (plain := _plain(kind, column)):
        return plain
    if kind is Kind.NUMBER:
        return _numbers(column, mark)
    if kind is Kind.TIME:
        expressions = _times(column)
    elif kind is Kind.INTEGER:
        digits = rf"regexp_replace({column.cell}, '[,.]0{{1,2}}$', '')"
        grouped = rf"regexp_full_match({digits}, '-?\d{{1,3}}([,.''\pZ]\d{{3}})+')"
        expressions = [rf"try_cast(if({grouped}, regexp_replace({digits}, '[^\d-]', '', 'g'), {digits}) AS BIGINT)"]
    elif kind is Kind.FLAG:
        expressions = [flag(column.cell)]
    else:
        return [f'"{column.name}"']
    if place := column.first(f"({expressions[0]}) IS NULL"):
        raise InputError(f"{place}, which is not {kind.value[1]}.")
    return expressions


def _plain(kind: Kind, column: Column) -> list[str] | None:
    """A cast, if that reads the whole column: one odd column need not slow down the others."""
    cell, cast = column.cell, f"try_cast({column.cell} AS {kind.value[0]})"
    if kind is Kind.TIME:
        # A longer text may name a time zone, and DuckDB would read 01-02-03 as a day in the year 1.
        odd = f"{cast} IS NULL OR strlen({cell}) > 19 OR {cast} NOT BETWEEN '1000-01-01' AND '9999-12-31 23:59:59'"
        odd += f" OR regexp_matches({cell}, {_ZONE})"
        return None if column.first(odd) else [cast, f"strlen({cell}) <= 10", "NULL"]
    if kind in (Kind.INTEGER, Kind.NUMBER) and not column.first(f"{cast} IS NULL"):
        return [cast, "NULL"] if kind is Kind.NUMBER else [cast]
    return None


def _numbers(column: Column, mark: str | None) -> list[str]:
    cell = f"translate({column.cell}, '−－．０１２３４５６７８９', '--.0123456789')"
    cell = rf"regexp_replace({cell}, '(\d) ?%$', '\1')"
    cell = rf"regexp_replace({cell}, '(\d)[\pZ''’](\d{{3}})', '\1\2', 'g')"
    if place := column.first(rf"regexp_full_match({cell}, '\([\d.,]+\)|(\d*[.,]|\d)\d+-')"):
        raise InputError(f"{place}, which may be a negative number. Write such numbers as -0.5.")
    either = rf"regexp_full_match({cell}, '[+-]?[1-9]\d{{0,2}}[,.]\d{{3}}')"
    with_comma = rf"regexp_full_match({cell}, '[+-]?(\d*|\d{{1,3}}(\.\d{{3}})+)(,\d+)?([eE][+-]?\d+)?')"
    with_point = rf"regexp_full_match({cell}, '[+-]?(\d*|[1-9]\d{{0,2}}(,\d{{3}})+)(\.\d*)?([eE][+-]?\d+)?')"
    comma = column.first(f"{with_comma} AND NOT {with_point}")
    point = column.first(f"{with_point} AND NOT {with_comma}")
    if comma and point:
        raise InputError(f"{comma}, with a decimal comma, but {point}. Write every number with a decimal point.")
    if not comma and not point and not mark and (place := column.first(f"{either} AND contains({cell}, ',')")):
        raise InputError(f"{place}, where the comma may mark decimals or thousands. Write 1.234 or 1234.")
    is_comma = comma or not point and mark == ","
    digits = f"replace(replace({cell}, '.', ''), ',', '.')" if is_comma else f"replace({cell}, ',', '')"
    number = f"CASE WHEN {with_comma if is_comma else with_point} THEN try_cast({digits} AS DOUBLE) END"
    return [number, f"CASE WHEN ({number}) IS NULL THEN {column.cell} END"]


def _times(column: Column) -> list[str]:
    cell = column.cell
    clock = rf"regexp_replace(regexp_replace({cell}, {_ZONE}, '\1'), '(\d)T(\d)', '\1 \2')"
    # Separators in the date become spaces, so that one pattern serves 1.3.2024, 1/3/2024 and 1-3-2024.
    words = rf"regexp_replace({clock}, '^(\w+)[./ -]+(\w+)[./, -]+(\d+)[,.]?', '\1 \2 \3')"
    words = rf"regexp_replace({words}, '^(\d\d[A-Za-z]{{3}}\d{{4}}):', '\1 ')"
    shape = rf"regexp_matches({words}, '^(\d{{4}} |\d{{8}}( |$)|\w+ \w+ \d{{4}}( |$)|\d\d[A-Za-z]{{3}}\d{{4}})')"

    def read(*days: str) -> str:
        patterns = ", ".join(quote(day + time) for day in days for time in _CLOCKS)
        return f"CASE WHEN {shape} THEN try_strptime({words}, [{patterns}]) END"

    if place := column.first(rf"regexp_matches({words}, '^\d\d? \w+ \d\d( |$)')"):
        raise InputError(f"{place}, whose year has two digits. Write dates as 2024-03-01.")
    numbered = rf"regexp_matches({words}, '^\d\d? \d\d? ')"
    orders = {"day-first": read("%d %m %Y"), "month-first": read("%m %d %Y")}
    order = column.db.settings.date_order or _date_order(column, numbered, orders)
    iso = rf"CASE WHEN regexp_matches({clock}, '^\d{{4}}-') THEN try_cast({clock} AS TIMESTAMP) END"
    local = f"CASE WHEN {numbered} THEN {orders[order]} ELSE coalesce({iso}, {read(*_NAMED_DAYS)}) END"
    zone = rf"replace(regexp_extract({cell}, {_ZONE}, 2), ':', '')"
    minutes = f"try_cast({zone}[2:3] AS INTEGER) * 60 + coalesce(try_cast({zone}[4:5] AS INTEGER), 0)"
    offset = f"CASE WHEN {zone} <> '' THEN coalesce(if({zone}[1] = '-', -1, 1) * ({minutes}), 0) END"
    return [local, f"NOT contains({cell}, ':')", offset]


def _date_order(column: Column, numbered: str, orders: dict[str, str]) -> str:
    """Whether the column's dates put the day first, judged by those that can be read only one way."""
    day, month = orders.values()
    day_first = column.first(f"{numbered} AND ({day}) IS NOT NULL AND ({month}) IS NULL")
    month_first = column.first(f"{numbered} AND ({month}) IS NOT NULL AND ({day}) IS NULL")
    if day_first and month_first:
        raise InputError(f"{day_first}, with the day first, but {month_first}. Write dates as 2024-03-01.")
    if not day_first and not month_first and (place := column.first(f"{numbered} AND ({day}) <> ({month})")):
        raise InputError(
            f"{place}, which may have the day or the month first. Set date_order to day-first or month-first."
        )
    return "day-first" if day_first else "month-first"
