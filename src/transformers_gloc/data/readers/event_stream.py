"""What MEDS, EHRSHOT and a plain table share: one table of events, whose meaning lies in the codes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import pyarrow as pa

from .. import icd
from ..extract import ADMISSION, BIRTH, DEATH, DISCHARGE, FEMALE, MALE, Extract
from ..io.columns import Kind
from ..io.database import listed

COLUMNS = {
    "subject_id|patient_id": Kind.ID,
    "time": Kind.TIME,
    "code": Kind.CODE,
    "numeric_value|value|valuenum": Kind.NUMBER,
    "text_value": Kind.TEXT,
    "unit|units|valueuom": Kind.TEXT,
    "range_low": Kind.NUMBER,
    "range_high": Kind.NUMBER,
    "end": Kind.TIME,
    "visit_id|hadm_id": Kind.ID,
    "omop_table|table": Kind.TEXT,
    "description": Kind.TEXT,
}
_MAX_TEXT = 500
_RESERVED = {
    **dict.fromkeys([BIRTH, "SNOMED/3950001", "SNOMED/184099003"], BIRTH),
    **dict.fromkeys([DEATH, "SNOMED/419620001", "CONDITION TYPE/OMOP4822053"], DEATH),
    ADMISSION: ADMISSION,
    DISCHARGE: DISCHARGE,
}
_INPATIENT = ("Visit/IP", "Visit/ERIP", "CMS Place of Service/21")
_INPATIENT_IF_LONG = ("Visit/ER", "CMS Place of Service/23", "CMS Place of Service/24")
# The type of an event, by the start of its OMOP table's name or else of its code.
_TYPES = {
    "demographic": "PERSON|GENDER|SEX$|RACE|ETHNICITY|LANGUAGE|INSURANCE|MARITAL",
    "visit": "VISIT|CMS PLACE|CARE_SITE|TRANSFER|ADMISSION$|(ICU|ED)_(ADMISSION|DISCHARGE|REGISTRATION|OUT)",
    "procedure": "PROC|ICD9PROC|ICD10PCS|CPT|HCPCS|OPCS|SPECIMEN",
    "condition": "CONDITION|DIAG|DX$|ICD|ADMITTING|ADMISSION_DIAG|(CHIEF_)?COMPLAINT|PROBLEM",
    "drug": "DRUG|MEDICATION|MED$|RX|ATC$|NDC$|CVX$|INFUSION|PRESCRIPTION",
    "measurement": "MEASUREMENT|LAB$|LABS$|LOINC|VITAL|BLOOD PRESSURE",
    "device": "DEVICE",
    "observation": "OBSERVATION",
}
_DIED = "'(?i)(^|[^a-z])(died|dead|death|deceased|expired)([^a-z]|$)'"


@dataclass(frozen=True)
class Meaning:
    """What a code says about its rows."""

    code: str
    type: str
    family: str
    billed: bool = False
    diagnosis: bool = False
    static: bool = False
    unit: str | None = None
    dropped: str | None = None


def interpret(code: str, table: str, numeric: bool) -> Meaning:
    """The meaning of `code`, found in OMOP table `table` (or ""), which has numbers if `numeric`."""
    parts, upper = code.split("//"), code.upper()
    if reserved := _RESERVED.get(parts[0].upper()):
        return Meaning(reserved, "visit", "visit")
    if sex := re.fullmatch(r"(?:GENDER|SEX)[/:_]+(F|M)(?:EMALE|ALE)?", upper):
        return Meaning(FEMALE if sex[1] == "F" else MALE, "demographic", "person")
    prefix, system = re.split(r"[/:]", upper)[0], icd.canonical(code).partition("/")[0]
    bare_icd = not numeric and re.fullmatch(r"([A-Z]\d\d\.?\w{0,4}|\d{3}\.\d\d?)", code) is not None
    types = (kind for name in (table.upper(), prefix) for kind, start in _TYPES.items() if re.match(start, name))
    kind = next(types, "measurement" if numeric else "condition" if bare_icd else "observation")
    early = re.match("ADMITTING|ADMISSION_DIAG|(CHIEF_)?COMPLAINT|PROBLEM", prefix) is not None
    coded = system in (*icd.DIAGNOSIS_SYSTEMS, *icd.PROCEDURE_SYSTEMS) or prefix.startswith(("CPT", "HCPCS"))
    dropped = None
    if re.match(r"TRANSFER_TO//DISCHARGE|DISCHARGE[D_]*(TO|LOCATION|DISPOSITION|STATUS|DESTINATION)", upper):
        dropped = "says how a stay ended"
    return Meaning(
        code,
        kind,
        table or prefix,
        billed=re.match(r"(DIAGNOSIS|PROCEDURE)//ICD//|HCPCS//|(MS-?|APR-?)?DRG\b", upper) is not None,
        diagnosis=not early and (kind == "condition" or coded or prefix == "SNOMED" and not table and not numeric),
        static=kind in ("demographic", "observation", "measurement") and not re.match("LAB$|LOINC|VITAL", prefix),
        unit=parts[2] if len(parts) == 3 and prefix in ("LAB", "SUBJECT_FLUID_OUTPUT") and parts[2] != "UNK" else None,
        dropped="a note" if table.lower() == "note" else dropped,
    )


def read_events(extract: Extract, files: Sequence[Path], columns: Mapping[str, Kind] = COLUMNS) -> None:
    db = extract.db
    extract.load("events", files, columns, ["subject_id", "time", "code"])
    _store_meanings(extract)
    # Single kinds of events are judged by `family`. Admissions are dates only if the whole table's times are.
    dates = db.value("SELECT holds_dates(count(*) FILTER (is_midnight(time)), count(time)) FROM events")
    db.run(f"""
        INSERT INTO dictionary SELECT DISTINCT code, description, NULL FROM events WHERE description IS NOT NULL;
        CREATE VIEW understood AS
        SELECT subject_id AS subject, visit_id AS visit, source_row, time, events."end", omop_table,
               time_day OR {dates} AND is_midnight(time) AS day_only, events.code AS written,
               end_day OR {dates} AND is_midnight(events."end") AS end_day_only,
               m.* EXCLUDE (key_code, key_table, unit), coalesce(events.unit, m.unit) AS unit, range_low, range_high,
               nullif(coalesce(text_value, numeric_value_text), '___') AS text,
               coalesce(numeric_value, try_cast(text AS DOUBLE)) AS number
        FROM events LEFT JOIN meanings m ON key_code = events.code AND key_table = coalesce(omop_table, '')
    """)
    sex = (
        f"CASE WHEN lower(text) IN ('f', 'female') THEN '{FEMALE}' WHEN lower(text) IN ('m', 'male') THEN '{MALE}' END"
    )
    extract.add_events(
        "events",
        f"""
        SELECT subject, visit, source_row, time, day_only, type, family, billed, diagnosis, static, unit,
               CASE WHEN type = 'demographic' AND upper(code) IN ('GENDER', 'SEX') THEN coalesce({sex}, code)
                    ELSE code END AS code,
               number AS numeric_value, range_low, range_high,
               CASE WHEN try_cast(text AS DOUBLE) IS NULL AND strlen(text) <= {_MAX_TEXT} THEN text END AS text_value,
               CASE WHEN type = 'drug' THEN "end" END AS "end", end_day_only,
               CASE WHEN type <> 'drug' AND number IS NOT NULL THEN if(end_day_only, day_end("end"), "end") END
                   AS period_end,
               CASE WHEN code = '{DISCHARGE}' THEN regexp_matches(concat(written, ' ', text), {_DIED}) END AS died,
               CASE WHEN number IS NULL AND strlen(text) > {_MAX_TEXT} THEN 'a note' ELSE dropped END AS dropped
        FROM understood
        """,
    )
    _read_visits(extract)


def _store_meanings(extract: Extract) -> None:
    keys = extract.db.rows("""
        SELECT code, coalesce(omop_table, ''), count(coalesce(numeric_value, try_cast(text_value AS DOUBLE))) > 0
        FROM events WHERE code IS NOT NULL GROUP BY ALL
    """)
    rows = [{"key_code": code, "key_table": table, **asdict(interpret(code, table, n))} for code, table, n in keys]
    texts = [(name, pa.string()) for name in ("key_code", "key_table", "code", "type", "family", "unit", "dropped")]
    flags = [(name, pa.bool_()) for name in ("billed", "diagnosis", "static")]
    extract.db.store("meanings", pa.Table.from_pylist(rows, pa.schema(texts + flags)))


def _read_visits(extract: Extract) -> None:
    """Stays come as admission and discharge events, or as visits with an `end`."""
    admissions = f"subject, visit, source_row, true AS derived FROM understood WHERE code = '{ADMISSION}'"
    # `HOSPITAL_ADMISSION//URGENT` also says what kind of admission it is.
    extract.add_events(
        "events",
        f"""SELECT time, day_only, 'ADMISSION' || written[{len(ADMISSION) + 1}:] AS code, 'visit' AS type,
            {admissions} AND contains(written, '//')""",
    )
    extract.add_events(
        "events",
        f"""SELECT "end" AS time, end_day_only AS day_only, '{DISCHARGE}' AS code,
            {admissions} AND "end" IS NOT NULL""",
    )
    extract.add_visits(
        "events",
        f"""
        SELECT subject, visit, source_row, time AS start, day_only AS start_day_only, "end", end_day_only,
               code IN {listed(_INPATIENT)} AS inpatient, code IN {listed(_INPATIENT_IF_LONG)} AS inpatient_if_long
        FROM understood WHERE regexp_matches(code, '^(Visit|CMS Place of Service)/')
            AND omop_table IS DISTINCT FROM 'visit_detail'
        """,
    )
    extract.db.run("""
        INSERT INTO dictionary
        FROM (VALUES ('Visit/IP', 'Inpatient Visit', NULL), ('Visit/OP', 'Outpatient Visit', NULL),
                     ('Visit/ER', 'Emergency Room Visit', NULL),
                     ('Visit/ERIP', 'Emergency Room and Inpatient Visit', NULL))
    """)
