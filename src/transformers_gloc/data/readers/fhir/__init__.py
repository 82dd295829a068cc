"""FHIR R4: the NDJSON files of a bulk export, or bundles."""

from pathlib import Path

from ....errors import InputError
from ...aggregates import MIN_PATIENTS
from ...extract import Extract
from ...io.database import Database
from ...spelling import DEATH
from ..results import read_comments
from .files import has_resources, json_files
from .resources import KINDS
from .staging import stage

LAYOUT = "FHIR R4 resources, as .ndjson files or .json bundles, which may be gzipped"


def recognises(source: Path) -> bool:
    return has_resources(source)


def read(source: Path, extract: Extract) -> None:
    db, files = extract.db, json_files(source)
    extract.files_read.update(files)
    counts = stage(files, extract)
    extract.rows_read = {kind: counts[kind] for kind in KINDS if counts[kind] and kind != "Medication"}
    if not extract.rows_read:
        raise InputError(f"{source} has none of the resources that are read: {', '.join(KINDS)}.")
    if others := sorted(counts.keys() - KINDS.keys()):
        extract.remarks[f"resources not read ({', '.join(others[:50])})"] = sum(counts[kind] for kind in others)
    for kind in KINDS:
        _keep_latest_versions(db, kind)
    _link_encounters(db)
    _name_medications(db)
    for kind in extract.rows_read:
        _read_events(kind, extract)
    if counts["Encounter"]:
        _read_visits(extract)


def _keep_latest_versions(db: Database, kind: str) -> None:
    """Create the view `kind`. Exports that overlap hold a resource twice, and its later version may take it back."""
    db.run(f"""
        CREATE TABLE repeated_{kind} AS
        SELECT subject_id, id, arg_max(source_row, (coalesce(updated, 0), source_row)) AS latest_row FROM staged_{kind}
        WHERE NOT derived AND id IS NOT NULL GROUP BY ALL HAVING count(*) > 1;
        CREATE VIEW {kind} AS
        SELECT s.* REPLACE (if(source_row <> latest_row, 'listed again, or in a later version', dropped) AS dropped)
        FROM staged_{kind} s LEFT JOIN repeated_{kind} r
            ON r.id = s.id AND r.subject_id IS NOT DISTINCT FROM s.subject_id
    """)


def _link_encounters(db: Database) -> None:
    """Create `encounters`. A part of a hospital encounter, such as its time in intensive care, is no visit itself."""
    db.run("""
        CREATE TABLE encounters AS
        WITH kept AS (FROM Encounter WHERE NOT derived AND dropped IS NULL)
        SELECT e.*, if(e.code <> 'Visit/IP' AND (whole.inpatient OR whole.inpatient_if_long) AND whole.time IS NOT NULL
                       AND (e.time >= whole."end") IS NOT true, whole.id, e.id) AS visit
        FROM kept e LEFT JOIN kept whole ON whole.id = e.part_of AND whole.subject_id = e.subject_id
    """)


def _name_medications(db: Database) -> None:
    db.run("""
        INSERT INTO dictionary SELECT DISTINCT code, name, NULL FROM Medication WHERE derived;
        CREATE TABLE medications AS
        WITH kept AS (FROM Medication WHERE NOT derived AND dropped IS NULL)
        SELECT m.id AS drug_id, coalesce(m.code, part.code) AS drug_code,
               if(m.code IS NULL, part.name, m.name) AS drug_name
        FROM kept m LEFT JOIN kept part ON part.id = m.medication
    """)


def _read_events(kind: str, extract: Extract) -> None:
    db, event_type = extract.db, KINDS[kind][1]
    db.run(f"""
        CREATE VIEW named_{kind} AS
        SELECT r.* REPLACE (coalesce(drug_code, r.code) AS code, if(drug_code IS NULL, r.name, drug_name) AS name),
               coalesce(e.visit, r.encounter) AS visit
        FROM {kind} r LEFT JOIN medications ON drug_id = r.medication
        LEFT JOIN encounters e ON e.id = r.encounter AND e.subject_id = r.subject_id
    """)
    rows, results = f"named_{kind}", ""
    if kind == "Observation":
        rows += " " + read_comments(db, rows, "comment", "true")
        results = """coalesce(number, phrase_number) AS numeric_value, coalesce(text, phrase_text) AS text_value,
            unit, range_low, range_high,"""
        extract.remark(
            f"results in free text that fewer than {MIN_PATIENTS} patients share, kept with no value",
            f"SELECT count(comment) FROM {rows} WHERE phrase IS NULL AND dropped IS NULL",
        )
    extract.describe_from_rows(f"SELECT subject_id, code, name FROM named_{kind} WHERE dropped IS NULL")
    extract.add_events(
        kind,
        f"""
        SELECT subject_id AS subject, visit, source_row, source_row AS row_id, derived, code, '{event_type}' AS type,
               time, time_day AS day_only, if(stored_day, day_end(stored), stored) AS stored,
               if(period_end_day, day_end(period_end), period_end) AS period_end, {results}
               CASE WHEN {event_type == "drug"} THEN "end" END AS "end", end_day AS end_day_only, billed, diagnosis,
               {kind == "Patient"} AS static,
               coalesce(dropped, CASE WHEN code IS NULL AND medication IS NOT NULL
                                      THEN 'its Medication is missing, or has no code' END) AS dropped
        FROM {rows}
        """,
    )


def _read_visits(extract: Extract) -> None:
    """A patient who is deceased with no date may have died in their last stay, unless it says how it ended."""
    undated = f"SELECT subject_id FROM Patient WHERE code = '{DEATH}' AND time IS NULL AND dropped IS NULL"
    extract.remark("patients who are deceased with no date", f"SELECT count(*) FROM ({undated})")
    extract.add_visits(
        "Encounter",
        f"""
        SELECT subject_id AS subject, id AS visit, source_row, time AS start, time_day AS start_day_only, "end",
               end_day AS end_day_only, inpatient, inpatient_if_long, outcome = 'died' AS died,
               outcome = 'survived' AS survived,
               outcome IS NULL AND subject_id IN ({undated})
                   AND max(time) OVER (PARTITION BY subject_id) <= "end" AS outcome_unknown
        FROM encounters WHERE visit IS NOT DISTINCT FROM id
        """,
    )
