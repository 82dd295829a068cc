"""The stays in one table of events: admissions and discharges, visits with an end, and how they ended."""

import re

import pyarrow as pa

from ..etl.outcomes import STAY_ENDING, discharge_outcome
from ..extract import Extract
from ..io.database import Database, listed
from ..spelling import ADMISSION, DEATH, DISCHARGE

_INPATIENT = ("VISIT/IP", "VISIT/ERIP", "CMS PLACE OF SERVICE/21")
_INPATIENT_IF_LONG = ("VISIT/ER", "CMS PLACE OF SERVICE/23", "CMS PLACE OF SERVICE/24")
_CODED_OUTCOMES = {
    r"SNOMED/(397709008|419099009)|UB04 Pt dis status/(20|4[012])|OMOP/(4216643|32218)": "died",
    r"UB04 Pt dis status/30|OMOP/32220": "open",
    r"(CMS Place of Service|Visit|NUCC|UB04 Pt dis status)/.*": "survived",
}


def read_visits(extract: Extract, columns: str) -> None:
    """Read the table `stay_rows`, each of whose rows makes an event of `columns`."""
    db = extract.db
    _find_destinations(db)
    _judge_endings(db)
    # What is said of an ending holds for the discharge or visit with the same id, or else with the same end.
    db.run(f"""
        CREATE TABLE judged_rows AS
        WITH linked AS (
            SELECT r.source_row, list(e.outcome) AS outcomes
            FROM stay_rows r JOIN endings e ON e.subject = r.subject AND coalesce(
                plain_id(e.visit) = plain_id(r.visit), e.time = if(r.code = '{DISCHARGE}', r.time, r."end"))
            WHERE NOT e.is_discharge GROUP BY ALL
            UNION ALL SELECT source_row, [outcome] FROM endings WHERE is_discharge
        )
        SELECT *, 'died' IN outcomes AS died, 'survived' IN outcomes AS survived,
               ('open' IN outcomes AND NOT died) IS true AS is_open
        FROM stay_rows LEFT JOIN (SELECT source_row, flatten(list(outcomes)) AS outcomes FROM linked GROUP BY ALL)
            USING (source_row)
    """)
    still_there = f"CASE WHEN code = '{DISCHARGE}' AND is_open THEN 'patient is still in hospital' ELSE dropped END"
    extract.add_events(
        "events",
        f"SELECT {columns}, died, survived FROM (SELECT * REPLACE ({still_there} AS dropped) FROM judged_rows)",
    )
    admissions = f"subject, visit, source_row, true AS derived FROM judged_rows WHERE code = '{ADMISSION}'"
    # `HOSPITAL_ADMISSION//URGENT` also says what kind of admission it is.
    extract.add_events(
        "events",
        f"""SELECT time, day_only, regexp_replace(written, '^[^/]*/+', 'ADMISSION//') AS code, 'visit' AS type,
            {admissions} AND contains(written, '/')""",
    )
    extract.add_events(
        "events",
        f"""SELECT "end" AS time, end_day_only AS day_only, '{DISCHARGE}' AS code, died, survived,
            {admissions} AND "end" IS NOT NULL AND NOT is_open""",
    )
    extract.add_visits(
        "events",
        f"""
        SELECT subject, visit, source_row, time AS start, day_only AS start_day_only, end_day_only, died, survived,
               if(is_open, NULL, "end") AS "end", upper(code) IN {listed(_INPATIENT)} AS inpatient,
               upper(code) IN {listed(_INPATIENT_IF_LONG)} AS inpatient_if_long
        FROM judged_rows WHERE regexp_matches(code, '(?i)^(Visit|CMS Place of Service)/') AND dropped IS NULL
            AND omop_table IS DISTINCT FROM 'visit_detail'
        """,
    )
    db.run("""
        INSERT INTO dictionary
        FROM (VALUES ('Visit/IP', 'Inpatient Visit', NULL), ('Visit/OP', 'Outpatient Visit', NULL),
                     ('Visit/ER', 'Emergency Room Visit', NULL),
                     ('Visit/ERIP', 'Emergency Room and Inpatient Visit', NULL))
    """)


def _find_destinations(db: Database) -> None:
    """meds_etl writes a visit's discharge destination as a second row of the visit's table, at the visit's end."""
    db.run(f"""
        UPDATE stay_rows SET dropped = '{STAY_ENDING}' WHERE source_row IN (
            SELECT source_row FROM stay_rows WHERE lower(omop_table) IN ('visit', 'visit_occurrence', 'visit_detail')
            WINDOW same AS (PARTITION BY subject, omop_table, plain_id(visit), coalesce("end", time)
                            ORDER BY time, code NOT ILIKE 'Visit/%', source_row)
            QUALIFY time = coalesce("end", time) AND code <> '{DEATH}' AND row_number() OVER same > 1 AND if(
                visit IS NULL, first(time) OVER same < time AND code NOT ILIKE 'Visit/%',
                first(time) OVER same < time OR first(code) OVER same <> code))
    """)


def _judge_endings(db: Database) -> None:
    """Create `endings`: the discharges and dispositions that say how a stay ended."""
    db.run(f"""
        CREATE TABLE ending_rows AS
        SELECT subject, visit, time, source_row, code = '{DISCHARGE}' AS is_discharge, written,
               coalesce(text, CAST(number AS VARCHAR), '') AS said
        FROM stay_rows
        WHERE (code = '{DISCHARGE}' OR dropped = '{STAY_ENDING}') AND omop_table IS DISTINCT FROM 'visit_detail'
    """)
    found = db.rows("SELECT DISTINCT written, said FROM ending_rows ORDER BY ALL")
    rows = [{"written": code, "said": said, "outcome": _outcome(code, said)} for code, said in found]
    db.store("outcomes", pa.Table.from_pylist(rows, pa.schema(dict.fromkeys(["written", "said", "outcome"], "string"))))
    db.run("CREATE TABLE endings AS FROM ending_rows JOIN outcomes USING (written, said) WHERE outcome IS NOT NULL")


def _outcome(code: str, said: str) -> str | None:
    for pattern, outcome in _CODED_OUTCOMES.items():
        if re.fullmatch(pattern, code, re.IGNORECASE):
            return outcome
    return discharge_outcome("//".join(part for part in (code.partition("/")[2].lstrip("/"), said) if part))
