"""The OMOP Common Data Model, versions 5.3 and 5.4."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from .. import icd
from ..etl.outcomes import STAY_ENDING, discharge_outcome
from ..extract import Extract
from ..io.columns import Kind
from ..io.database import listed, quote
from ..io.files import find_tables
from ..spelling import BIRTH, DEATH, FEMALE, MALE
from . import omop_vocabulary as vocabulary
from .notes import hospital_course
from .results import with_comparator

LAYOUT = "a file or a folder for each table, among them person"


@dataclass(frozen=True)
class Domain:
    """A table of events. Its columns are named `<stem>_concept_id` and so on, and its times `<timed>_date[time]`."""

    table: str
    stem: str
    timed: str
    type: str
    columns: Mapping[str, Kind] = field(default_factory=dict)
    icd_systems: tuple[str, ...] = ()


_RESULT = {
    "value_as_number": Kind.NUMBER,
    "operator_concept_id": Kind.INTEGER,
    "value_as_concept_id": Kind.INTEGER,
    "value_as_string": Kind.TEXT,
    "value_source_value": Kind.TEXT,
    "unit_concept_id": Kind.INTEGER,
    "unit_source_value": Kind.TEXT,
    "range_low": Kind.NUMBER,
    "range_high": Kind.NUMBER,
    "measurement_time": Kind.TEXT,
}
_STATUS = {"condition_status_concept_id": Kind.INTEGER, "condition_status_source_value": Kind.TEXT}
_DRUG_END = {"drug_exposure_end_date": Kind.TIME, "drug_exposure_end_datetime": Kind.TIME}
_VISIT_END = {
    "visit_end_date": Kind.TIME,
    "visit_end_datetime": Kind.TIME,
    "discharged_to_concept_id|discharge_to_concept_id": Kind.INTEGER,
    "discharged_to_source_value|discharge_to_source_value": Kind.TEXT,
}
DOMAINS = (
    Domain("visit_occurrence", "visit", "visit_start", "visit", _VISIT_END),
    Domain("visit_detail", "visit_detail", "visit_detail_start", "visit"),
    Domain("condition_occurrence", "condition", "condition_start", "condition", _STATUS, ("ICD9CM", "ICD10CM")),
    Domain("procedure_occurrence", "procedure", "procedure", "procedure", {}, icd.PROCEDURE_SYSTEMS),
    Domain("drug_exposure", "drug", "drug_exposure_start", "drug", _DRUG_END),
    Domain("device_exposure", "device", "device_exposure_start", "device"),
    Domain("measurement", "measurement", "measurement", "measurement", _RESULT),
    Domain("observation", "observation", "observation", "observation", _RESULT, ("ICD9CM", "ICD10CM")),
    Domain("specimen", "specimen", "specimen", "procedure"),
)
_TABLES = ("person", "death", "note", "observation_period", *(domain.table for domain in DOMAINS), *vocabulary.TABLES)


def recognises(source: Path) -> bool:
    return source.is_dir() and bool({"person", "visit_occurrence"} & find_tables(source, _TABLES).keys())


def read(source: Path, extract: Extract) -> None:
    tables = find_tables(source, _TABLES)
    vocabulary.load_vocabulary(extract, tables)
    if "person" in tables:
        _read_people(tables["person"], extract)
    for domain in DOMAINS:
        if domain.table in tables:
            _read_domain(domain, tables[domain.table], extract)
    if "visit_occurrence" in tables:
        _read_visits(extract)
    if "death" in tables:
        _read_deaths(tables["death"], extract)
    if "observation_period" in tables:
        _read_periods(tables["observation_period"], extract)
    if "note" in tables:
        _read_notes(tables["note"], extract)


def _stamp(stem: str, time: str = "time", day_only: str = "day_only") -> str:
    """Select the time of a `<stem>_datetime` that may be empty, beside a `<stem>_date`."""
    return f"""coalesce({stem}_datetime, {stem}_date) AS "{time}",
        if({stem}_datetime IS NULL, is_midnight({stem}_date), {stem}_datetime_day) AS {day_only}"""


def _read_people(files: list[Path], extract: Extract) -> None:
    numbers = ["gender_concept_id", "year_of_birth", "month_of_birth", "day_of_birth", "race_concept_id"]
    columns = {
        "person_id": Kind.ID,
        **dict.fromkeys(numbers, Kind.INTEGER),
        "birth_datetime": Kind.TIME,
        "gender_source_value": Kind.TEXT,
        "race_source_value": Kind.TEXT,
    }
    extract.load("person", files, columns, ["person_id", "year_of_birth|birth_datetime"])
    extract.db.run(f"""
        CREATE TABLE people AS
        SELECT person_id AS subject, source_row,
               CASE WHEN year_of_birth BETWEEN 1000 AND 9999 THEN year_of_birth END AS year,
               coalesce(birth_datetime, try(make_date(year, coalesce(month_of_birth, 1), coalesce(day_of_birth, 1))),
                        make_date(year, 1, 1)) AS birth,
               CASE WHEN gender_concept_id = 8532 THEN '{FEMALE}' WHEN gender_concept_id = 8507 THEN '{MALE}'
                    WHEN lower(gender_source_value) IN ('f', 'female') THEN '{FEMALE}'
                    WHEN lower(gender_source_value) IN ('m', 'male') THEN '{MALE}' END AS sex,
               'RACE//' || coalesce(name, race_source_value) AS race,
               row_number() OVER (PARTITION BY plain_id(person_id) ORDER BY source_row) AS listing
        FROM person LEFT JOIN concepts ON concept_id = race_concept_id
    """)
    extract.add_events("person", f"SELECT subject, source_row, birth AS time, '{BIRTH}' AS code FROM people")
    facts = "subject, source_row, 'demographic' AS type, true AS static, true AS derived"
    extract.add_events("person", f"SELECT {facts}, sex AS code FROM people")
    extract.add_events("person", f"SELECT {facts}, race AS code FROM people WHERE listing = 1")


def _read_domain(domain: Domain, files: list[Path], extract: Extract) -> None:
    table, stem, timed = domain.table, domain.stem, domain.timed
    columns = {
        "person_id": Kind.ID,
        "visit_occurrence_id": Kind.ID,
        # A visit's own id is its `visit_occurrence_id`, and is compared as such.
        "row_id" if table == "visit_occurrence" else f"row_id|{table}_id": Kind.KEY,
        f"concept_id|{stem}_concept_id": Kind.INTEGER,
        f"source_concept_id|{stem}_source_concept_id": Kind.INTEGER,
        f"source_value|{stem}_source_value": Kind.CODE,
        f"type_id|{stem}_type_concept_id": Kind.INTEGER,
        f"{timed}_date": Kind.TIME,
        f"{timed}_datetime": Kind.TIME,
        **domain.columns,
    }
    required = ["person_id", f"{timed}_date|{timed}_datetime", f"{stem}_concept_id|{stem}_source_value"]
    if table == "visit_occurrence":
        required += ["visit_concept_id", "visit_end_date|visit_end_datetime"]
    extract.load(table, files, columns, required)
    joins = vocabulary.name_rows(extract, table, stem.upper(), domain.icd_systems)
    billed = f"type_id IN {vocabulary.billed_types(extract.db, table)} OR is_drg"
    selected = {"stamp": _stamp(timed), "billed": f"({billed}) AS billed"}
    ending = f"{table}.concept_id IN {listed(vocabulary.DISPOSITIONS)}"
    if domain.type == "visit":
        del selected["billed"]  # That a patient came is known at once, even if the record of it is a claim.
    elif domain.type == "condition":
        status, worded = "condition_status_concept_id", "lower(condition_status_source_value)"
        early = f"""{status} IN {listed(vocabulary.EARLY_STATUSES)} OR type_id IN {listed(vocabulary.EARLY_TYPES)}
            OR regexp_matches({worded}, '^(admitting|admission diag|admit diag|chief complaint|problem list)')"""
        final = f"{status} IN {listed(vocabulary.FINAL_STATUSES)} OR regexp_matches({worded}, '^(final|discharge)')"
        selected |= {"billed": f"({billed} OR {final}) AS billed", "diagnosis": f"({early}) IS NOT true AS diagnosis"}
    elif domain.type == "drug":
        selected["end"] = _stamp("drug_exposure_end", "end", "end_day_only")
    else:
        selected["diagnosis"] = f"is_icd AND type_id NOT IN {listed(vocabulary.EARLY_TYPES)} AS diagnosis"
    if domain.columns is _RESULT:
        selected["result"], result_joins = _result(table, extract)
        joins += result_joins
        # A measured number comes from the laboratory or the bedside, whatever type its row was given.
        selected["billed"] = f"(({billed}) AND value_as_number IS NULL OR is_drg) AS billed"
        ending += f" OR value_as_concept_id IN {listed(vocabulary.DIED)} OR code IN ('LOINC/52523-8', 'LOINC/55128-3')"
    if table == "measurement":
        # Version 5.3 may keep the time of day in a column of its own.
        clock = "CASE WHEN measurement_datetime IS NULL THEN try_cast(measurement_time AS TIME) END"
        selected["stamp"] = f"""
            coalesce(measurement_datetime, CAST(measurement_date AS DATE) + {clock}, measurement_date) AS time,
            if(measurement_datetime IS NULL, is_midnight(time), measurement_datetime_day) AS day_only"""
    extract.add_events(
        table,
        f"""SELECT person_id AS subject, visit_occurrence_id AS visit, source_row, code, '{domain.type}' AS type,
               {", ".join(selected.values())}, CASE WHEN {ending} THEN '{STAY_ENDING}' END AS dropped,
               coalesce(row_id, CAST(hash(source_value, source_concept_id, type_id) >> 1 AS BIGINT)) AS row_id
        FROM {table} {joins}""",
    )


def _result(table: str, extract: Extract) -> tuple[str, str]:
    """The columns of a measurement's or observation's result, and the joins that they need."""
    common_units = " ".join(f"WHEN {concept} THEN {quote(unit)}" for concept, unit in vocabulary.UNITS.items())
    # A unit that the vocabulary lacks is written as the table's other rows with that concept write it.
    extract.db.run(f"""
        CREATE TABLE {table}_answers AS
        SELECT concept_id AS answer_id, name AS answer FROM concepts
        WHERE concept_id IN (SELECT DISTINCT value_as_concept_id FROM {table});
        CREATE TABLE {table}_units AS
        WITH used AS MATERIALIZED (
            SELECT unit_id, arg_max(written, (uses, written)) AS usual FROM (
                SELECT unit_concept_id AS unit_id, unit_source_value AS written, count(*) AS uses FROM {table}
                WHERE unit_concept_id <> 0 GROUP BY ALL) GROUP BY ALL
        )
        SELECT unit_id, concept_code AS symbol,
               coalesce(usual, CASE unit_id {common_units} END, 'OMOP/' || unit_id) AS usual_unit
        FROM used LEFT JOIN (FROM concepts WHERE concept_id IN (SELECT unit_id FROM used)) ON concept_id = unit_id
    """)
    signs = " ".join(f"WHEN {concept} THEN '{sign}'" for concept, sign in vocabulary.COMPARATORS.items())
    columns = f"""
        coalesce(value_as_number, CASE WHEN answer IS NULL THEN try_cast(value_as_string AS DOUBLE) END)
            AS numeric_value,
        CASE WHEN numeric_value IS NULL THEN coalesce(answer, value_as_string, value_source_value,
                 value_as_number_text, 'OMOP/' || nullif(value_as_concept_id, 0))
             WHEN operator_concept_id IN {listed(vocabulary.COMPARATORS)}
                 THEN CASE operator_concept_id {signs} END || numeric_value
             ELSE coalesce({with_comparator("value_source_value", "numeric_value")}, answer) END AS text_value,
        coalesce(symbol, unit_source_value, usual_unit) AS unit, range_low, range_high
    """
    joins = f"""
        LEFT JOIN {table}_answers ON answer_id = value_as_concept_id
        LEFT JOIN {table}_units ON unit_id = unit_concept_id
    """
    return columns, joins


def _read_visits(extract: Extract) -> None:
    db = extract.db
    inpatient = vocabulary.with_descendants(db, (*vocabulary.INPATIENT, *db.settings.inpatient_concepts))
    destination = "coalesce(discharged_to_concept_id, 0), coalesce(discharged_to_source_value, '')"
    destinations = [
        {"went_to": concept, "written": written, "outcome": _outcome(concept, name, written)}
        for concept, written, name in db.rows(f"""
            SELECT went_to, written, name FROM (SELECT DISTINCT {destination} FROM visit_occurrence) d(went_to, written)
            LEFT JOIN concepts ON concept_id = went_to ORDER BY ALL
        """)
    ]
    schema = pa.schema({"went_to": pa.int64(), "written": pa.string(), "outcome": pa.string()})
    db.store("destinations", pa.Table.from_pylist(destinations, schema))
    # For a patient who is still in hospital, the visit's end is the day of the export.
    is_open = f"(outcome = 'open' OR type_id = {vocabulary.STILL_PATIENT} AND outcome IS DISTINCT FROM 'died')"
    extract.add_visits(
        "visit_occurrence",
        f"""
        SELECT * EXCLUDE (is_open) REPLACE (if(is_open, NULL, "end") AS "end") FROM (
            SELECT person_id AS subject, visit_occurrence_id AS visit, source_row,
                   {_stamp("visit_start", "start", "start_day_only")}, {_stamp("visit_end", "end", "end_day_only")},
                   concept_id IN {inpatient} AS inpatient,
                   concept_id IN {vocabulary.with_descendants(db, vocabulary.INPATIENT_IF_LONG)} AS inpatient_if_long,
                   outcome = 'died' AS died, outcome = 'survived' AS survived, {is_open} AS is_open
            FROM visit_occurrence LEFT JOIN destinations ON (went_to, written) = ({destination}))
        """,
    )


def _outcome(concept: int, name: str | None, written: str) -> str | None:
    """How a visit ended, by its destination's concept, else by that concept's name, else by the source's words."""
    return vocabulary.OUTCOMES.get(concept) or discharge_outcome(name or "") or discharge_outcome(written)


def _read_periods(files: list[Path], extract: Extract) -> None:
    dates = [f"observation_period_{side}_date" for side in ("start", "end")]
    columns = {"person_id": Kind.ID, **dict.fromkeys(dates, Kind.TIME)}
    extract.load_lookup("observation_period", files, columns, list(columns))
    extract.db.run(f"INSERT INTO observation_periods SELECT {', '.join(columns)} FROM observation_period")


def _read_deaths(files: list[Path], extract: Extract) -> None:
    columns = {"person_id": Kind.ID, "death_date": Kind.TIME, "death_datetime": Kind.TIME}
    extract.load("death", files, columns, ["person_id", "death_date|death_datetime"])
    extract.add_events(
        "death", f"SELECT person_id AS subject, source_row, {_stamp('death')}, '{DEATH}' AS code FROM death"
    )


def _read_notes(files: list[Path], extract: Extract) -> None:
    columns = {
        **dict.fromkeys(["person_id", "visit_occurrence_id"], Kind.ID),
        **dict.fromkeys(["note_date", "note_datetime"], Kind.TIME),
        **dict.fromkeys(["note_type_concept_id", "note_class_concept_id"], Kind.INTEGER),
        **dict.fromkeys(["note_title", "note_source_value", "note_text"], Kind.TEXT),
    }
    extract.load("note", files, columns, ["person_id", "note_text"])
    extract.db.run(f"""
        CREATE TABLE summaries AS
        SELECT person_id, visit_occurrence_id, {_stamp("note")},
               (note_type_concept_id IN {listed(vocabulary.DISCHARGE_SUMMARIES)}
                OR concat(note_title, note_source_value, name) ILIKE '%discharge%') IS true AS is_summary,
               CASE WHEN is_summary THEN {hospital_course("note_text")} END AS course
        FROM note LEFT JOIN concepts ON concept_id = note_class_concept_id;
        INSERT INTO hospital_courses
        SELECT person_id, visit_occurrence_id, if(day_only, day_end(time), time), course FROM summaries
        WHERE course <> ''
    """)
    reason = "CASE WHEN NOT is_summary THEN 'not a discharge summary' WHEN course = '' THEN 'no hospital course' END"
    extract.count("note", f"SELECT {reason} FROM summaries")
