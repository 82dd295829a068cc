"""The events of a mapped table: one for each row of a long table, and one for each filled cell of a wide one."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from ...extract import Extract
from ...io.columns import Kind
from ...io.database import parquet, quote
from ...spelling import icd_code
from .cells import Cells, is_among
from .language import Column
from .profiles import icd_codes, icd_system
from .rows import Rows

_ROW = -1  # In place of a column's number: the event that a whole row is.
_MAX_TEXT = 500
_SYSTEMS = {
    **{name.upper(): name for name in ("ICD", "ICD9CM", "ICD10CM", "ICD9Proc", "ICD10PCS", "LOINC", "RxNorm")},
    **{"ICD9": "ICD9CM", "ICD10": "ICD10CM"},
}
_UNREPEATED = "list_filter(every, lambda level, i: lower(level) IS DISTINCT FROM lower(every[i + 1]))"
_MEANING = pa.schema(
    [("cell", pa.int32()), ("key", pa.string()), ("piece", pa.int32())]
    + [(name, pa.string()) for name in ("code", "description", "type", "column_unit")]
)


class Events:
    """Notes the columns that the events need. Once the rows are loaded, `add` hands the events over."""

    def __init__(self, rows: Rows, columns: Mapping[str, Column]) -> None:
        self.rows, self.columns = rows, list(columns.items())
        table, cells = rows.table, rows.cells
        self.numbers, self.texts = {}, {}
        for cell, (header, column) in enumerate(self.columns):
            if column.kind == "number":
                self.numbers[cell] = f"{cells.number(header)} * {column.scale!r}"
                self.texts[cell] = cells.non_number(header)
            else:
                self.texts[cell] = _category(cells.text(header), column.values)
        self.end, self.end_day_only = rows.time(table.end)
        self.name = cells.text(table.name)
        self.text = f"coalesce({cells.non_number(table.value)}, {cells.text(table.text)})"
        self.result = f"""{cells.number(table.value)} AS number, {self.text} AS text, {cells.text(table.unit)} AS unit,
            {cells.number(table.low)} AS range_low, {cells.number(table.high)} AS range_high"""
        self.kept = f"FROM {rows.view} WHERE dropped IS NULL"
        self.key = self._key() if table.code else "NULL"

    def _key(self) -> str:
        """What a row of a long table is: its code or, where that is empty, its name."""
        table = self.rows.table
        parts = ", ".join(f"nullif({self.rows.cells.raw(column, Kind.CODE)}, '?')" for column in table.code)
        key = f"nullif(concat_ws('//', {parts}), '')"
        if table.levels:  # A path may end in the row's own result.
            ending = f"{quote(table.levels)} || {self.text}"
            key = f"if(ends_with({key}, {ending}), left({key}, length({key}) - length({ending})), {key})"
        return _last_levels(f"coalesce({key}, {self.name})", table.levels)

    def add(self, extract: Extract, dictionary: Sequence[Path], has_other_use: bool) -> bool:
        """Add the events, and account for every row. One with no event is still kept if it `has_other_use`.

        Returns whether the table can have any event.
        """
        db, rows, table = extract.db, self.rows, self.rows.table
        if self.texts:  # Most columns of numbers hold no text, and need no second pass.
            [counts] = db.rows(f"SELECT {', '.join(f'count({text})' for text in self.texts.values())} FROM {rows.view}")
            self.texts = {cell: text for (cell, text), n in zip(self.texts.items(), counts, strict=True) if n}
        filled = sorted([(_ROW, self.key), *self.numbers.items(), *self.texts.items()])
        first_cell = f"CASE {' '.join(f'WHEN {sql} IS NOT NULL THEN {cell}' for cell, sql in filled)} END"
        unused = "NULL" if has_other_use else "'no code'" if table.code else "'no value'"
        uncounted = f"FROM {rows.view} WHERE dropped IS NOT NULL OR {first_cell} IS NULL"
        extract.count(rows.name, f"SELECT coalesce(dropped, {unused}) {uncounted}")
        if not table.code and not self.numbers and not self.texts:
            return False

        meanings, file = db.new_name(), db.scratch / f"{rows.view}.parquet"
        db.store(meanings, pa.Table.from_pylist([*self._of_columns(), *self._of_rows(dictionary)], _MEANING))
        self._describe(extract, meanings)
        carried = f"""subject, visit, source_row, time, day_only, stored, {self.end} AS ending,
            {self.end_day_only} AS end_day_only, {first_cell} AS first_cell"""
        kept = self.kept
        parts = [f"SELECT {carried}, {_ROW} AS cell, {self.key} AS key, {self.result} {kept} AND {bool(table.code)}"]
        coded = {cell: sql for cell, sql in self.texts.items() if self.columns[cell][1].kind == "icd"}
        texts = {cell: sql for cell, sql in self.texts.items() if cell not in coded}
        for name, group in (("number", self.numbers), ("text", texts), ("key", coded)):
            if group:
                values = ", ".join(f'{sql} AS "{cell}"' for cell, sql in group.items())
                cells = f"(SELECT {carried}, {values} {kept}) ON COLUMNS('^[0-9]+$') INTO NAME cell VALUE {name}"
                key = "" if name == "key" else ", '' AS key"
                parts.append(f"SELECT * REPLACE (CAST(cell AS INTEGER) AS cell){key} FROM (UNPIVOT {cells})")
        # The rules read the events several times, so they are worked out once and wait on disk.
        db.run(f"""
            SET disabled_optimizers = 'join_order,build_side_probe_side'; SET preserve_insertion_order = false;
            COPY (
                SELECT subject, visit, source_row, time, day_only, stored, ending, end_day_only, code, type, range_low,
                       range_high, coalesce(unit, column_unit) AS unit, cell <> first_cell OR piece > 0 AS derived,
                       coalesce(number, CASE WHEN cell = {_ROW} THEN try_cast(text AS DOUBLE) END) AS numeric_value,
                       CASE WHEN (cell <> {_ROW} OR try_cast(text AS DOUBLE) IS NULL) AND strlen(text) <= {_MAX_TEXT}
                            THEN text END AS text_value
                FROM ({" UNION ALL BY NAME ".join(parts)}) JOIN {meanings} USING (cell, key)
            ) TO {quote(file)} (FORMAT parquet);
            RESET disabled_optimizers; RESET preserve_insertion_order
        """)
        extract.add_events(
            rows.name,
            f"""SELECT * EXCLUDE (ending), CASE WHEN type = 'drug' THEN ending END AS "end",
                CASE WHEN type <> 'drug' AND numeric_value IS NOT NULL
                     THEN if(end_day_only, day_end(ending), ending) END AS period_end,
                {table.billed} AS billed, {table.static} AS static,
                type = 'condition' AND {not table.known} AS diagnosis
            FROM {parquet(file)}""",
        )
        return True

    def _describe(self, extract: Extract, meanings: str) -> None:
        levels = self.rows.table.levels
        extract.db.run(
            f"INSERT INTO dictionary SELECT code, description, NULL FROM {meanings} WHERE description NOTNULL"
        )
        if self.rows.table.name:  # An ICD code has a title of its own.
            named = f"SELECT DISTINCT subject, {self.key} AS key, {self.name} AS name {self.kept}"
            extract.describe_from_rows(f"""SELECT subject, code, {_last_levels("name", levels)}
                FROM ({named}) JOIN {meanings} USING (key) WHERE cell = {_ROW} AND code NOT LIKE 'ICD%/%'""")

    def _of_columns(self) -> list[dict[str, Any]]:
        meanings = []
        for cell, (header, column) in enumerate(self.columns):
            same = {"cell": cell, "type": column.type, "column_unit": column.unit}
            if column.kind != "icd":
                meanings.append(same | {"key": "", "piece": 0, "code": column.code, "description": column.name})
            elif cell in self.texts:
                keys = self.rows.db.rows(
                    f"SELECT DISTINCT {self.texts[cell]} AS k FROM {self.rows.view} WHERE k NOTNULL"
                )
                for key, codes in icd_codes([key for (key,) in keys], icd_system(header)).items():
                    for piece, code in enumerate(codes or [f"{column.code}//{key}"]):
                        meanings.append(same | {"key": key, "piece": piece, "code": code})
        return meanings

    def _of_rows(self, dictionary: Sequence[Path]) -> list[dict[str, Any]]:
        rows, table = self.rows, self.rows.table
        if not table.code:
            return []
        keys = [key for (key,) in rows.db.rows(f"SELECT DISTINCT {self.key} AS key {self.kept} AND key IS NOT NULL")]
        listed = self._dictionary(dictionary)
        system = table.system and _SYSTEMS.get(re.sub(r"[\W_]", "", table.system).upper(), table.system)
        diagnoses = icd_codes(keys, system) if system in ("ICD", "ICD9CM", "ICD10CM") else None
        usual_type = "condition" if diagnoses is not None else "measurement" if table.value else "observation"
        same = {"cell": _ROW, "type": table.type or ("procedure" if system in ("ICD9Proc", "ICD10PCS") else usual_type)}
        meanings = []
        for key in keys:
            plain = _plain(key)
            name = listed.get(plain)
            if diagnoses is not None and diagnoses[key]:
                codes = diagnoses[key]
                name = name if len(codes) == 1 else None
            elif system in ("ICD9Proc", "ICD10PCS"):
                codes = [icd_code(system, key)]
            elif system and diagnoses is None:
                codes = [f"{system}/{plain}"]
            else:
                codes = [f"{rows.name.upper()}//{plain}"]
                if not name and not table.name and not plain.isdigit():
                    name = ", ".join(dict.fromkeys(plain.split("//")))
            meanings += [
                same | {"key": key, "piece": piece, "code": code, "description": name}
                for piece, code in enumerate(codes)
            ]
        return meanings

    def _dictionary(self, files: Sequence[Path]) -> dict[str, str]:
        if (spec := self.rows.table.dictionary) is None:
            return {}
        cells = Cells(self.rows.db, spec.table, files, [spec.code, spec.name])
        if not cells.files:
            return {}
        code, name = cells.raw(spec.code, Kind.CODE), cells.text(spec.name)
        cells.load()
        pairs = (
            f"SELECT {code}, {name} FROM {cells.view} WHERE {code} NOTNULL AND {name} NOTNULL ORDER BY source_row DESC"
        )
        return {_plain(key): text for key, text in cells.db.rows(pairs)}


def _plain(key: str) -> str:
    """A data frame writes the code 50983 as 50983.0."""
    return re.sub(r"^(\d+)\.0$", r"\1", key)


def _category(text: str, names: Mapping[str, str]) -> str:
    if names:
        renamed = " ".join(f"WHEN {is_among(text, [value])} THEN {quote(name)}" for value, name in names.items())
        return f"(CASE {renamed} ELSE {text} END)"
    unpunctuated = rf"if(ends_with({text}, '.'), regexp_replace({text}, '^([^.]{{4,}})\.$', '\1'), {text})"
    return f"(CASE lower({text}) WHEN 'true' THEN 'yes' WHEN 'false' THEN 'no' ELSE {unpunctuated} END)"


def _last_levels(path: str, separator: str | None) -> str:
    """SQL for the name of a path such as `renal|electrolyte imbalance|hyponatremia`: its last two levels.

    Repeated words are said once, so `vitals|BP|BP Current` is `BP Current`. The slash in `s/p` separates no levels.
    """
    if not separator:
        return path
    guarded = rf"regexp_replace({path}, '\b([a-z])/([a-z])\b', '\1' || chr(1) || '\2', 'g')"
    split = f"list_transform([string_split({guarded}, {quote(separator)})], lambda every: {_UNREPEATED})"
    repeats = "contains(' ' || lower(levels[-1]) || ' ', ' ' || lower(levels[-2]) || ' ')"
    name = f"replace(concat_ws(', ', if({repeats}, NULL, levels[-2]), levels[-1]), chr(1), '/')"
    capitalised = f"nullif(upper({name}[1]) || {name}[2:], '')"
    return f"list_transform({split}, lambda levels: {capitalised})[1]"
