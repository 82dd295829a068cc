"""The concepts of a vocabulary: every code, unit and value that enough training patients share."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa

from ..data import PreparedDataset
from ..data.io.database import parquet
from ..data.names import storable_names
from ..errors import InputError
from ..models.ehr_spelling import BIRTH, DEATH, DISCHARGE, milestone_of, parse_result
from ..models.ehr_vocabulary import Concept, EhrVocabulary, number_key, unit_key

#: A test with no more distinct numbers than this has a concept for each, and no levels.
FEW_VALUES = 5
MAX_VALUE_LENGTH = 60
#: A concept is common if this share of the training records have it. For one with numbers a fifth of that will do.
COMMON_SHARE = 0.1


def find_concepts(dataset: PreparedDataset, min_patients: int, scratch: Path) -> Iterator[Concept]:
    """Every code, unit, value and reference range of `min_patients` training patients. A rarer one may identify one."""
    names = storable_names(dataset)
    with duckdb.connect(config={"temp_directory": str(scratch), "memory_limit": "3GB"}) as db:
        _create_events(db, dataset, names)

        def shared(keys: str, where: str, figures: str = "") -> dict[str, list[tuple]]:
            rows = defaultdict(list)
            query = f"""SELECT code, {keys} {figures} FROM events WHERE {where} GROUP BY ALL
                        HAVING count(DISTINCT patient_id) >= ? ORDER BY ALL"""
            for code, *rest in db.execute(query, [min_patients]).fetchall():
                rows[code].append(tuple(rest))
            return rows

        codes = shared("", "true", "sum(ends) > 0")
        texts = shared(
            r"regexp_replace(lower(text), '\s+', ' ', 'g'),",
            f"number IS NULL AND length(text) BETWEEN 1 AND {MAX_VALUE_LENGTH}",
            "min(text)",
        )
        numbers = shared("unit, number, comparator", "number IS NOT NULL")
        units = shared(
            "unit,",
            "number IS NOT NULL",
            f"""count(DISTINCT number) <= {FEW_VALUES} AND isfinite(max(number)),
                2 * sum(if(coalesce(range_low, range_high) IS NULL, 0, times)) > sum(times)""",
        )
        ranges = shared(
            "unit, range_low, range_high,",
            "number IS NOT NULL AND coalesce(range_low, range_high) IS NOT NULL",
            "sum(times)",
        )
    types = {row["code"]: row["type"] for row in dataset.codes().to_pylist()}
    for code, [(has_ends,)] in codes.items():
        if milestone_of(code) in (DEATH, DISCHARGE):
            continue
        if code == BIRTH:
            yield Concept(code, "Age", "demographic", "cohort", unit="")
            continue
        bare = Concept(code, names[code], types[code])
        yield replace(bare, scale="course") if bare.type == "drug" and has_ends else bare
        for _, text in texts[code]:
            yield replace(bare, name=f"{bare.name}, {' '.join(text.split())}", value=text)
        for unit, has_few_values, has_range in units[code]:
            usual = max((row for row in ranges[code] if row[0] == unit), key=lambda row: row[-1], default=None)
            if has_range and usual:
                yield replace(bare, scale="range", unit=unit, range_low=usual[1], range_high=usual[2])
            elif not has_few_values:
                yield replace(bare, scale="cohort", unit=unit)
            else:
                values = (number_key(number, unit, sign) for of, number, sign in numbers[code] if of == unit)
                for value in dict.fromkeys(values):
                    yield replace(bare, name=f"{bare.name}, {value}", unit=unit, value=value)


def common_concepts(vocabulary: EhrVocabulary, most: int) -> np.ndarray:
    """The sorted ids of the commonest concepts whose statistics vary, and at least one id."""
    shares = np.bincount(vocabulary.concept_of, vocabulary.frequencies) * np.where(vocabulary.is_numeric, 5, 1)
    shares *= (vocabulary.quantiles[..., 0] < vocabulary.quantiles[..., -1]).any(axis=1)
    return np.sort(np.argsort(-shares, kind="stable")[: max(1, min(most, (shares >= COMMON_SHARE).sum()))])


def _create_events(db: duckdb.DuckDBPyConnection, dataset: PreparedDataset, names: dict[str, str]) -> None:
    """Create the table `events`: the training events, read as `Record` reads them, with each unit in one spelling.

    A row stands for a patient's like events, `times` in all. So that there are few, the numbers of a test that has
    more than `FEW_VALUES` are all written as infinity.
    """
    if not (files := dataset.event_files_of("train")):
        raise InputError("The source has no training patients.")
    db.execute(f"""
        CREATE TEMPORARY TABLE stored AS
        WITH written AS NOT MATERIALIZED (
            SELECT *, if(isfinite(numeric_value), numeric_value, NULL) AS number FROM {parquet(*files)}
        ), varied AS (
            SELECT code, unit, true AS is_varied FROM written GROUP BY ALL HAVING count(DISTINCT number) > {FEW_VALUES}
        )
        SELECT subject_id, written.code, written.unit, text_value, range_low, range_high, count(*) AS times,
               if(is_varied AND number IS NOT NULL, 'inf'::FLOAT, number) AS number, count("end") AS ends
        FROM written LEFT JOIN varied ON varied.code = written.code AND varied.unit IS NOT DISTINCT FROM written.unit
        GROUP BY ALL
    """)
    db.register("patients", dataset.patients())

    usual: dict[tuple[str, str], str] = {}
    spellings = """SELECT code, lower(trim(unit)) FROM stored WHERE unit IS NOT NULL GROUP BY ALL
                   ORDER BY count(DISTINCT subject_id) DESC, 2"""
    units = [
        {"code": code, "written": unit, "unit": usual.setdefault((code, key), unit if key else "")}
        for code, unit in db.execute(spellings).fetchall()
        for key in [unit_key(unit, code, names[code])]
    ]
    words = [(name, pa.string()) for name in ("code", "written", "unit")]
    db.register("units", pa.Table.from_pylist(units, pa.schema(words)))

    texts = rf"""SELECT DISTINCT text_value FROM stored
                 WHERE length(text_value) <= {MAX_VALUE_LENGTH} AND regexp_matches(text_value, '\pN\.?\s*$')"""
    results = [
        {"text_value": text, "bound": result[0], "comparator": result[1]}
        for (text,) in db.execute(texts).fetchall()
        if (result := parse_result(text))
    ]
    fields = [("text_value", pa.string()), ("bound", pa.float32()), ("comparator", pa.string())]
    db.register("results", pa.Table.from_pylist(results, pa.schema(fields)))
    db.execute("""
        CREATE TEMPORARY TABLE events AS
        SELECT patient_id, trim(stored.code) AS code, coalesce(units.unit, '') AS unit, trim(text_value) AS text,
               coalesce(number, bound) AS number, coalesce(comparator, '') AS comparator,
               range_low, range_high, times, ends
        FROM stored JOIN patients USING (subject_id) LEFT JOIN results USING (text_value)
        LEFT JOIN units ON units.code = stored.code AND written = lower(trim(stored.unit))
    """)
