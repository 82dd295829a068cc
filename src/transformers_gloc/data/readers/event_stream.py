"""What MEDS, EHRSHOT and a plain table share: one table of events, whose meaning lies in the codes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa

from .. import icd
from ..etl.outcomes import STAY_ENDING, names_an_outcome
from ..extract import Extract, is_listed
from ..io.columns import Kind
from ..spelling import ADMISSION, COLUMN_NAMES, DISCHARGE, FEMALE, MALE, milestone_of, sex_of, standard_icd
from .event_visits import read_visits
from .omop_vocabulary import load_vocabulary

_KINDS = {
    **dict.fromkeys(["subject_id", "visit_id"], Kind.ID),
    **dict.fromkeys(["time", "end"], Kind.TIME),
    **dict.fromkeys(["numeric_value", "range_low", "range_high"], Kind.NUMBER),
    "code": Kind.CODE,
}
COLUMNS = {"|".join(names): _KINDS.get(column, Kind.TEXT) for column, names in COLUMN_NAMES.items()}
_MAX_TEXT = 500
_PATIENT_DIED = "SNOMED/397709008"
# The type of an event, by the start of its OMOP table's name or else of its code.
_TYPES = {
    "demographic": "PERSON|GENDER|SEX$|RACE|ETHNICITY|LANGUAGE|INSURANCE|MARITAL",
    "visit": "VISIT|CMS PLACE|CARE_SITE|TRANSFER|ADMISSION(_LOCATION)?$"
    "|(ICU|ED)_(ADMISSION|DISCHARGE|REGISTRATION|OUT)",
    "procedure": "PROC|ICD9PROC|ICD10PCS|CPT|HCPCS|OPCS|SPECIMEN",
    "condition": "CONDITION|DIAG|DX$|ICD|ADMITTING|ADMISSION_DIAG|(CHIEF_)?COMPLAINT|PROBLEM",
    "drug": "DRUG|MEDICATION|MED$|RX|ATC$|NDC$|CVX$|INFUSION|PRESCRIPTION",
    "measurement": "MEASUREMENT|LAB$|LABS$|LABITEM|LOINC|VITAL|BLOOD PRESSURE",
    "device": "DEVICE",
    "observation": "OBSERVATION",
}


@dataclass(frozen=True)
class Meaning:
    """What a code says about its rows."""

    code: str
    type: str
    family: str
    billed: bool = False
    diagnosis: bool = False
    static: bool = False
    about_stay: bool = False  # An admission, a discharge, a visit or a disposition.
    unit: str | None = None
    dropped: str | None = None


def interpret(code: str, table: str, numeric: bool) -> Meaning:
    """The meaning of `code`, found in table `table` of OMOP or MIMIC (or ""), which has numbers if `numeric`."""
    parts, upper, table = code.split("//"), code.upper().removeprefix("MIMIC_IV_"), table.lower().rpartition("/")[2]
    if upper == _PATIENT_DIED and re.match("observation|condition|measurement", table):
        # There it is a disposition, which may bear the time of the admission.
        return Meaning(code, "visit", "visit", dropped=STAY_ENDING, about_stay=True)
    if milestone := milestone_of(code):
        return Meaning(milestone, "visit", "visit", about_stay=milestone in (ADMISSION, DISCHARGE))
    if sex := sex_of(code):
        return Meaning(sex, "demographic", "person")
    prefix, system = re.split(r"[/:]", upper)[0], standard_icd(code).partition("/")[0]
    bare_icd = not numeric and re.fullmatch(r"([A-Z]\d\d\.?\w{0,4}|\d{3}\.\d\d?)", upper) is not None
    types = (kind for name in (table.upper(), prefix) for kind, start in _TYPES.items() if re.match(start, name))
    kind = next(types, "measurement" if numeric else "condition" if bare_icd else "observation")
    early = re.match("ADMITTING|ADMISSION_DIAG|(CHIEF_)?COMPLAINT|PROBLEM", prefix) is not None
    coded = system in (*icd.DIAGNOSIS_SYSTEMS, *icd.PROCEDURE_SYSTEMS) or prefix.startswith(("CPT", "HCPCS"))
    is_disposition = re.match(r"DISCHARGE[D_ ]*(TO|LOCATION|DISPOSITION|STATUS|DESTINATION)", upper) is not None
    is_ending = is_disposition or upper.startswith("TRANSFER_TO//DISCHARGE")
    # MIMIC_IV_MEDS writes `LAB//50983//mEq/L`, and since its version 0.1 `LAB//RESULT//50983//mEq/L`.
    has_unit = prefix in ("LAB", "SUBJECT_FLUID_OUTPUT") and len(parts) == 3 + upper.startswith("LAB//RESULT//")
    return Meaning(
        code,
        kind,
        table or prefix,
        billed=re.match(r"(DIAGNOSIS|PROCEDURE)//ICD//|HCPCS//|(MS-?|APR-?)?DRG\b", upper) is not None
        or table in ("diagnoses_icd", "procedures_icd", "drgcodes", "hcpcsevents"),
        diagnosis=not early and (kind == "condition" or coded or prefix == "SNOMED" and not table and not numeric),
        static=kind in ("demographic", "observation", "measurement") and not re.match("LAB$|LOINC|VITAL", prefix),
        about_stay=is_disposition or table.startswith("visit") or prefix in ("VISIT", "CMS PLACE OF SERVICE"),
        unit=parts[-1] if has_unit and parts[-1] != "UNK" and "//SPECIMEN_COLLECTED//" not in upper else None,
        dropped="a note" if table == "note" else STAY_ENDING if is_ending else None,
    )


def read_events(extract: Extract, files: Sequence[Path], columns: Mapping[str, Kind] = COLUMNS) -> None:
    db = extract.db
    extract.load("events", files, columns, ["subject_id", "time", "code"])
    _store_meanings(extract)
    if db.value("SELECT count(description) FROM events"):
        extract.describe_from_rows("SELECT subject_id, code, description FROM events")
    if db.settings.vocabulary is not None:
        load_vocabulary(extract, {})
        db.run("INSERT INTO dictionary SELECT code, name, NULL FROM concepts SEMI JOIN meanings USING (code)")
    # Single kinds of events are judged by `family`. Admissions are dates only if the whole table's times are.
    dates = db.value("SELECT holds_dates(count(*) FILTER (is_midnight(time)), count(time)) FROM events")
    db.run(f"""
        CREATE VIEW understood AS
        SELECT subject_id AS subject, visit_id AS visit, source_row, time, events."end", omop_table,
               time_day OR {dates} AND is_midnight(time) AS day_only, events.code AS written,
               end_day OR {dates} AND is_midnight(events."end") AS end_day_only,
               m.* EXCLUDE (key_code, key_table, unit), coalesce(events.unit, m.unit) AS unit, range_low, range_high,
               nullif(coalesce(text_value, numeric_value_text), '___') AS text,
               coalesce(numeric_value, try_cast(text AS DOUBLE)) AS number
        FROM events LEFT JOIN meanings m ON key_code = events.code AND key_table = coalesce(omop_table, '');
        CREATE TABLE stay_rows AS FROM understood WHERE about_stay
    """)
    sex = (
        f"CASE WHEN lower(text) IN ('f', 'female') THEN '{FEMALE}' WHEN lower(text) IN ('m', 'male') THEN '{MALE}' END"
    )
    selected = f"""
        subject, visit, source_row, time, day_only, type, family, billed, diagnosis, static, unit,
        CASE WHEN type = 'demographic' AND upper(code) IN ('GENDER', 'SEX') THEN coalesce({sex}, code)
             ELSE code END AS code,
        number AS numeric_value, range_low, range_high,
        CASE WHEN try_cast(text AS DOUBLE) IS NULL AND strlen(text) <= {_MAX_TEXT} THEN text END AS text_value,
        CASE WHEN type = 'drug' THEN "end" END AS "end", end_day_only,
        CASE WHEN type <> 'drug' AND number IS NOT NULL THEN if(end_day_only, day_end("end"), "end") END AS period_end,
        CASE WHEN number IS NULL AND strlen(text) > {_MAX_TEXT} THEN 'a note' ELSE dropped END AS dropped
    """
    extract.add_events("events", f"SELECT {selected} FROM understood WHERE about_stay IS NOT true")
    read_visits(extract, selected)


def _store_meanings(extract: Extract) -> None:
    keys = extract.db.rows("""
        SELECT code, coalesce(omop_table, ''), count(coalesce(numeric_value, try_cast(text_value AS DOUBLE))) > 0,
               count(time) = 0
        FROM events WHERE code IS NOT NULL GROUP BY ALL
    """)
    rows, outcomes = [], set()
    for code, table, numeric, never_timed in keys:
        meaning = interpret(code, table, numeric)
        # A row with no time is input at every moment, so one that is named like an outcome has to be asked for.
        is_suspect = never_timed and meaning.static and not meaning.dropped and names_an_outcome(code)
        if is_suspect and not is_listed(code, extract.db.settings.allow):
            meaning = replace(meaning, dropped="has no time, and is named like an outcome")
            outcomes.add(code.partition("//")[0])
        rows.append({"key_code": code, "key_table": table, **vars(meaning)})
    if outcomes:
        names = ", ".join(sorted(outcomes)[:20])
        extract.remarks[f"untimed codes left out as outcomes ({names}), which the setting allow keeps"] = len(outcomes)
    texts = [(name, pa.string()) for name in ("key_code", "key_table", "code", "type", "family", "unit", "dropped")]
    flags = [(name, pa.bool_()) for name in ("billed", "diagnosis", "static", "about_stay")]
    extract.db.store("meanings", pa.Table.from_pylist(rows, pa.schema(texts + flags)))
