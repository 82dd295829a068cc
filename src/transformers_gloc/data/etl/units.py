"""One unit for each test, where a conversion is safe. Only training patients decide which unit that is.

Reads the written events, `subjects` and `spelled_subjects`, and rewrites the events. Makes `mixed_units`.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..aggregates import MIN_PATIENTS
from ..io.database import Database, parquet
from ..spelling import canonical_unit, convert_number, convert_result
from ..units import Factors, factors_between
from .shards import event_writer

UNSAFE = "no safe conversion"
MISLABELLED = "the numbers look alike as they are, so a unit may be wrong"
IN_CODE = "the unit is part of the code"
TURNED_OFF = "convert_units is off"
_HAS_NUMBER = r"(numeric_value IS NOT NULL OR regexp_matches(text_value, '^[-+]?[\d.,]+$'))"
_MIXED_SCHEMA = pa.schema([(name, pa.string()) for name in ("code", "unit", "key")])


@dataclass
class _Unit:
    """One unit of one test. All but `rows` is counted among training patients. `spread` is 5%, 50% and 95%."""

    key: str
    spelling: str
    rows: int
    patients: int
    spread: list[float] | None


#: For each code and written unit: the unit that it becomes, and how.
_Plan = dict[tuple[str, str], tuple[str, Factors]]


def unify_units(db: Database, files: Sequence[Path], names: dict[str, str]) -> dict[str, dict[str, Any]]:
    """Convert the events in `files`, and return the audit of each test that had several units."""
    found = db.rows(f"SELECT DISTINCT code, unit FROM {parquet(*files)} WHERE unit IS NOT NULL AND {_HAS_NUMBER}")
    keys: dict[str, dict[str, str]] = defaultdict(dict)
    for code, unit in sorted(found):
        if (key := canonical_unit(unit, f"{code} {names[code]}")) not in ("", "1"):
            keys[code][unit] = key
    audit, plan = _units_in_codes(keys), _Plan()
    mixed = {code: units for code, units in keys.items() if len(set(units.values())) > 1}
    for code, units in _count(db, files, mixed).items():
        converted, kept, why = {}, list[_Unit](), UNSAFE
        for unit in units:
            fitting = ((other, factors) for other in kept if (factors := factors_between(unit.key, other.key)))
            if (fit := next(fitting, None)) is None:
                kept.append(unit)
            elif (is_mislabelled := _is_mislabelled(unit, *fit)) or not db.settings.convert_units:
                kept.append(unit)
                why = MISLABELLED if is_mislabelled or why == MISLABELLED else TURNED_OFF
            else:
                to = fit[0].spelling
                converted[unit.spelling] = {"to": to, "rows": unit.rows, "training_patients": unit.patients}
                plan |= {(code, written): (to, fit[1]) for written, key in mixed[code].items() if key == unit.key}
        audit[code] = {"converted": converted} if converted else {}
        if len(kept) > 1:
            audit[code] |= {"apart": [unit.spelling for unit in kept], "why": why}
    for file in files if plan else ():
        draft = db.scratch / "converted.parquet"
        with pq.ParquetFile(file) as events, event_writer(draft) as writer:
            for group in map(events.read_row_group, range(events.num_row_groups)):
                writer.write_table(_converted(group, plan), len(group))
        draft.replace(file)
    return dict(sorted(audit.items()))


def mislabelled_tests(audit: Mapping[str, Any]) -> set[str]:
    """The codes whose units are in doubt, by the audit of `unify_units`. Nothing else should convert them either."""
    return {code for code, test in audit.items() if test.get("why") == MISLABELLED}


def _units_in_codes(keys: dict[str, dict[str, str]]) -> dict[str, dict[str, Any]]:
    """The audit of tests whose units make different codes, such as `LAB//1//mg/L` and `LAB//1//mg/dL`."""
    tests: dict[str, dict[str, str]] = defaultdict(dict)
    for code, units in keys.items():
        stem, _, last = code.rpartition("//")
        if stem and last in units:
            tests[stem].setdefault(units[last], last)
    return {stem: {"apart": list(units.values()), "why": IN_CODE} for stem, units in tests.items() if len(units) > 1}


def _count(db: Database, files: Sequence[Path], mixed: dict[str, dict[str, str]]) -> dict[str, list[_Unit]]:
    """The units of each of the `mixed` tests, the commonest among training patients first."""
    if not mixed:
        return {}
    rows = [{"code": code, "unit": unit, "key": key} for code, units in mixed.items() for unit, key in units.items()]
    db.store("mixed_units", pa.Table.from_pylist(rows, _MIXED_SCHEMA))
    counted = db.rows(f"""
        WITH training AS (
            SELECT DISTINCT subject_id, spelled_subjects.patient_id AS patient
            FROM spelled_subjects JOIN subjects USING (subject_id) WHERE split = 'train'
        ), results AS NOT MATERIALIZED (
            SELECT code, key, unit, patient, numeric_value
            FROM {parquet(*files)} JOIN mixed_units USING (code, unit) LEFT JOIN training USING (subject_id)
            WHERE {_HAS_NUMBER}
        ), spelled AS (
            SELECT code, key, arg_min(unit, (-n, unit)) AS spelling, sum(row_count) AS row_count
            FROM (SELECT code, key, unit, count(patient) AS n, count(*) AS row_count FROM results GROUP BY ALL)
            GROUP BY ALL
        ), trained AS (
            SELECT code, key, count(*) AS patients, quantile_disc(number, [0.05, 0.5, 0.95]) AS spread
            FROM (SELECT code, key, patient, (min(numeric_value) + CAST(max(numeric_value) AS DOUBLE)) / 2 AS number
                  FROM results WHERE patient IS NOT NULL GROUP BY ALL)
            GROUP BY ALL
        )
        SELECT code, key, spelling, row_count, coalesce(patients, 0) AS n, spread
        FROM spelled LEFT JOIN trained USING (code, key) ORDER BY code, n DESC, key
    """)
    units = defaultdict(list)
    for code, *fields in counted:
        units[code].append(_Unit(*fields))
    return units


def _is_mislabelled(unit: _Unit, target: _Unit, factors: Factors) -> bool:
    """Whether the numbers fit those of `target` as they are, and would no longer do so once converted."""
    if unit.patients < MIN_PATIENTS or unit.spread is None or target.spread is None:
        return False
    (low, _, high), middle = target.spread, unit.spread[1]
    return low <= middle <= high and not low <= convert_number(middle, *factors) <= high


def _converted(events: pa.Table, plan: _Plan) -> pa.Table:
    pairs = pc.binary_join_element_wise(events["code"], events["unit"], "\0")
    entry = pc.index_in(pairs, pa.array(["\0".join(pair) for pair in plan])).fill_null(-1).to_numpy()
    rows = np.flatnonzero(entry >= 0)
    if not len(rows):
        return events
    names, steps = ["numeric_value", "range_low", "range_high", "text_value", "unit"], list(plan.values())
    # Results repeat, so each distinct one is converted once.
    given = list(zip(entry[rows].tolist(), *(events[name].take(rows).to_pylist() for name in names), strict=True))
    done = {row: _converted_row(*steps[row[0]], *row[1:]) for row in set(given)}
    for name, cells in zip(names, zip(*map(done.__getitem__, given), strict=True), strict=True):
        column = events[name].combine_chunks()
        column = pc.replace_with_mask(column, pa.array(entry >= 0), pa.array(cells, column.type))
        events = events.set_column(events.column_names.index(name), name, column)
    return events


def _converted_row(to: str, factors: Factors, *row: Any) -> tuple:
    """A result in words keeps its unit, since the words may hold numbers."""
    *numbers, text, _ = row
    result = text and convert_result(text, *factors)
    if numbers[0] is None and not result:
        return row
    converted = (None if number is None else convert_number(number, *factors) for number in numbers)
    return *(number if number is None or abs(number) < 3e38 else None for number in converted), result or text, to
