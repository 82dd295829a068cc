"""Threshold tasks: will a test cross a limit within a horizon? Only a result that settles the question makes a label.

Reads `known_events`, `code_table` and `stays`. Makes `results` and `bounds`.
"""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from ...errors import InputError
from ..dataset import Task
from ..extract import is_listed
from ..io.database import Database, listed, quote
from ..settings import Threshold
from ..spelling import canonical_unit, convert_number, parse_result
from ..units import factors_between
from .labels import Cohort, stay_exclusions
from .units import mislabelled_tests

_BOUND_SCHEMA = pa.schema([("text_value", pa.string()), ("bound", pa.float32()), ("comparator", pa.string())])


def threshold(db: Database, name: str, limit: Threshold, mixed_units: Mapping[str, Any]) -> Cohort:
    """The cohort of a threshold task: stays in which the test is measured within the horizon."""
    known = db.rows("SELECT code, description FROM code_table ORDER BY code")
    codes = {code: description for code, description in known if is_listed(code, limit.codes)}
    if not codes:
        raise InputError(f"Task {name}: the source has none of the codes {', '.join(limit.codes)}.")
    test = limit.test or next(iter(codes.values()))
    _collect_results(db, list(codes))
    words = " ".join([test, *codes])
    if not mislabelled_tests(mixed_units) & codes.keys():
        _convert_to_limit(db, limit, words)
    converted = [unit for code in codes for unit in mixed_units.get(code, {}).get("converted", ())]
    others = _other_units(db, name, limit, words, converted)
    direction = "low" if limit.above is None else "high"
    judged = f"""
        SELECT *, CASE WHEN unit IN {listed(others or [""])} THEN 'other unit' WHEN number IS NULL THEN 'no number'
                       WHEN comparator = '' AND {_implausible(db, limit, others)} THEN 'implausible'
                       {_verdicts(db, limit)} END AS verdict
        FROM results
    """
    candidates = f"""
        WITH asked AS (SELECT *, start + span_of({limit.hours}) AS prediction_time FROM stays), seen AS (
            SELECT stay, list(DISTINCT verdict) FILTER (time > prediction_time) AS verdicts,
                   bool_or(verdict = 'implausible') AS has_implausible,
                   arg_max(verdict = 'crossed', (time, source_row))
                       FILTER (time <= prediction_time AND verdict IN ('crossed', 'clear')) AS already
            FROM asked JOIN ({judged}) USING (subject_id)
            WHERE time BETWEEN opens AND least(prediction_time + span_of({limit.horizon_hours}), until) GROUP BY stay
        )
        SELECT *, 'crossed' IN verdicts AS crosses, crosses OR 'clear' IN verdicts AS settled
        FROM asked LEFT JOIN seen USING (stay)
    """
    exclusions = {
        **stay_exclusions(db.settings.minimum_age),
        "died before the prediction time": "prediction_time > until AND died",
        "not in hospital at the prediction time": "prediction_time > until",
        f"last value already {direction}": "already",
        "not measured within the horizon": "verdicts IS NULL",
        "result is a bound that leaves the question open": "NOT crosses AND 'undecided' IN verdicts",
        f"measured only in another unit ({', '.join(others)})": "NOT settled AND 'other unit' IN verdicts",
        "result is implausible": "NOT settled AND 'implausible' IN verdicts",
        "result is not a number": "NOT settled",
    }
    question = f"Will this patient's {test} be {direction} in the next {limit.horizon_hours:g} hours?"
    noted = {"with an implausible result, which was passed over": "has_implausible"}
    return Cohort(
        Task(name, question, "admission", limit.hours), "stays", candidates, exclusions, "crosses", True, noted
    )


def _collect_results(db: Database, codes: list[str]) -> None:
    """Create `results`. The bound of `<10` is read from its text, since datasets of format 1 hold no number for it."""
    rows = f"FROM known_events WHERE code IN {listed(codes)}"
    texts = db.rows(f"SELECT DISTINCT text_value {rows} AND text_value IS NOT NULL")
    bounds = [dict(zip(_BOUND_SCHEMA.names, (t, *found), strict=True)) for (t,) in texts if (found := parse_result(t))]
    db.store("bounds", pa.Table.from_pylist(bounds, _BOUND_SCHEMA))
    db.run(f"""
        CREATE OR REPLACE TABLE results AS
        SELECT subject_id, time, source_row, unit, coalesce(numeric_value, bound) AS number,
               coalesce(comparator, '') AS comparator
        FROM ({rows}) LEFT JOIN bounds USING (text_value)
    """)


def _units(db: Database, test: str) -> dict[str, str]:
    found = db.rows("SELECT DISTINCT unit FROM results WHERE number IS NOT NULL AND unit IS NOT NULL ORDER BY unit")
    return {unit: canonical_unit(unit, test) for (unit,) in found}


def _convert_to_limit(db: Database, limit: Threshold, test: str) -> None:
    """Put `results` in the limit's unit. A result that was at the limit before any conversion is so again, exactly."""
    value = limit.below if limit.above is None else limit.above
    stated = {canonical_unit(unit, test): unit for unit in limit.units}
    for unit, key in _units(db, test).items():
        for target in () if key in stated else stated:
            if value is not None and (there := factors_between(key, target)) and (back := factors_between(target, key)):
                db.run(f"""
                    UPDATE results SET unit = {quote(stated[target])}, number = if(
                        number = CAST({convert_number(value, *back)!r} AS FLOAT), {value!r},
                        try_cast(CAST(number AS DOUBLE) * {there.scale!r} + {there.offset!r} AS FLOAT))
                    WHERE unit = {quote(unit)}
                """)
                break


def _other_units(db: Database, name: str, limit: Threshold, test: str, converted: list[str]) -> list[str]:
    """The units of the results in which the limit does not hold. One with no unit is taken to be in the limit's.

    A limit that states no unit could be in any that the source had, also one that has been `converted`.
    """
    units = _units(db, test) | {unit: canonical_unit(unit, test) for unit in converted if not limit.units}
    accepted = {canonical_unit(unit, test) for unit in limit.units} or set(units.values())
    others = [unit for unit, key in units.items() if key not in accepted]
    if units and len(others) == len(units) or len(accepted) > 1 and not limit.units:
        raise InputError(
            f"Task {name}: the test is recorded in {', '.join(units)}. "
            "State it as a threshold task whose `units` lists those that the limit holds in."
        )
    return others


def _implausible(db: Database, limit: Threshold, other_units: list[str]) -> str:
    """SQL for a number that no patient can have had, such as a 0 or a 9999 that stands for a failed test."""
    if limit.plausible is not None:
        return f"number NOT BETWEEN CAST({limit.plausible[0]} AS FLOAT) AND CAST({limit.plausible[1]} AS FLOAT)"
    ((low, middle, kinds, share),) = db.rows(f"""
        SELECT quantile_disc(number, 0.05) FILTER (number > 0), quantile_disc(number, 0.5) FILTER (number > 0),
               count(DISTINCT number) FILTER (number > 0), avg(CAST(number <= 0 AS INTEGER))
        FROM results WHERE unit IN {listed(other_units or [""])} IS NOT true
    """)
    # With no stated range, only a test that the body holds within a narrow one can be judged, such as sodium or pH.
    is_narrow = kinds > 2 and low >= 0.7 * middle and share < 0.25 and (limit.below or limit.above or 0) > low / 2
    return f"(number <= 0 OR number >= {20 * middle})" if is_narrow else "false"


def _verdicts(db: Database, limit: Threshold) -> str:
    """SQL branches for what a result says. Of a limit of 150, `<10` is below it, `>200` is not, and `<200` may be."""
    towards, away, value = ("<", ">", limit.below) if limit.above is None else (">", "<", limit.above)
    bound = f"CAST({value} AS FLOAT)"
    # A test with no exact result at all is reported in steps, and each step is read as lying just beyond its bound.
    has_exact = db.value("SELECT count(number) > 0 FROM results WHERE comparator = ''")
    return f"""
        WHEN number {towards} {bound} THEN if(comparator[1] = '{away}', 'undecided', 'crossed')
        WHEN number = {bound} AND comparator = '{towards}' THEN 'crossed'
        ELSE if(comparator[1] = '{towards}' AND {has_exact}, 'undecided', 'clear')
    """
