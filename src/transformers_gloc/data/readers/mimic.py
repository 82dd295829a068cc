"""MIMIC-IV 2.2 and 3.x as PhysioNet publishes it: the `hosp` module and the discharge notes."""

from pathlib import Path

from ...errors import InputError
from ..etl.outcomes import STAY_ENDING
from ..etl.timing import CANCELLED
from ..extract import Extract
from ..io.columns import Kind
from ..io.files import find_tables
from ..spelling import BIRTH, DEATH
from . import mimic_icu
from .mimic_tables import Module
from .notes import hospital_course
from .results import read_comments, with_comparator

LAYOUT = "hosp/ with patients and admissions, and optionally icu/ and note/"
_TABLES = (
    *("patients", "admissions", "transfers", "services", "diagnoses_icd", "procedures_icd", "drgcodes", "hcpcsevents"),
    *("labevents", "microbiologyevents", "omr", "prescriptions", "emar", "discharge"),
    *("d_icd_diagnoses", "d_icd_procedures", "d_labitems", *mimic_icu.TABLES),
)


def recognises(source: Path) -> bool:
    return source.is_dir() and {"patients", "admissions"} <= find_tables(source, ("patients", "admissions")).keys()


def read(source: Path, extract: Extract) -> None:
    tables = find_tables(source, _TABLES)
    if (folder := extract.db.settings.notes) is not None:
        notes = find_tables(folder, ["discharge"]) if folder.is_dir() else {"discharge": [folder]}
        if not notes:
            raise InputError(f"The notes folder {folder} has no discharge.csv.gz.")
        tables |= notes
    module = Module(extract, tables)
    for part in (_patients, _admissions, _billing, _labs, _cultures, _outpatient, _drugs, mimic_icu.read, _notes):
        part(module)


def _patients(module: Module) -> None:
    module.load("patients", text="gender", integers="anchor_age anchor_year", times="dod")
    module.events(f"try(make_date(anchor_year - anchor_age, 1, 1)) AS time, '{BIRTH}' AS code")
    module.derived("'GENDER//' || upper(gender) AS code, 'demographic' AS type, true AS static")
    module.derived(f"dod AS time, true AS day_only, '{DEATH}' AS code", "dod IS NOT NULL")


def _admissions(module: Module) -> None:
    module.load(
        "admissions",
        times="admittime dischtime deathtime? edregtime?",
        text="admission_type? admission_location? discharge_location? race?",
        integers="hospital_expire_flag?",
    )
    module.extract.add_visits(
        "admissions",
        """SELECT subject_id AS subject, hadm_id AS visit, source_row, admittime AS start, dischtime AS "end",
               true AS inpatient,
               coalesce(hospital_expire_flag = 1, deathtime IS NOT NULL OR discharge_location = 'DIED') AS died,
               coalesce(hospital_expire_flag = 0, discharge_location <> 'DIED') AS survived
        FROM admissions""",
    )
    kind = "concat_ws('//', 'ADMISSION', coalesce(admission_type, 'UNK'), admission_location)"
    module.events(f"admittime AS time, {kind} AS code, 'visit' AS type")
    module.derived("admittime AS time, 'RACE//' || race AS code, 'demographic' AS type")
    module.derived("edregtime AS time, 'ED_REGISTRATION' AS code, 'visit' AS type", "edregtime IS NOT NULL")
    module.derived(f"deathtime AS time, '{DEATH}' AS code", "deathtime IS NOT NULL")
    if module.load("transfers", times="intime", text="eventtype careunit"):
        module.events(f"""intime AS time, concat_ws('//', 'TRANSFER_TO', eventtype, careunit) AS code, 'visit' AS type,
            CASE WHEN eventtype = 'discharge' THEN '{STAY_ENDING}' END AS dropped""")
        module.describe("concat_ws('//', 'TRANSFER_TO', eventtype, careunit)",
                        "if(eventtype = 'transfer', 'Transfer to ', 'Admitted to ') || careunit")  # fmt: skip
    if module.load("services", times="transfertime", text="curr_service"):
        module.events("transfertime AS time, 'SERVICE//' || curr_service AS code, 'visit' AS type")


def _billing(module: Module) -> None:
    for noun, kind, nine, ten in (
        ("diagnoses", "condition", "ICD9CM/", "ICD10CM/"),
        ("procedures", "procedure", "ICD9Proc/", "ICD10PCS/"),
    ):
        code = f"CASE icd_version WHEN 9 THEN '{nine}' WHEN 10 THEN '{ten}' END || icd_code"
        if module.load(f"{noun}_icd", text="icd_code", integers="icd_version"):
            module.events(f"{code} AS code, '{kind}' AS type, true AS billed")
            module.lookup(f"d_icd_{noun}", icd_code=Kind.CODE, icd_version=Kind.INTEGER, long_title=Kind.TEXT)
            module.describe(code, "long_title", f"d_icd_{noun}")
    if module.load("drgcodes", text="drg_type drg_code description?"):
        code = "concat_ws('//', 'DRG', drg_type, drg_code, description)"
        module.events(f"{code} AS code, 'observation' AS type, true AS billed")
        module.describe(code, "drg_type || ' group: ' || lower(description)")
    if module.load("hcpcsevents", text="hcpcs_cd short_description?"):
        module.events("'HCPCS/' || hcpcs_cd AS code, 'procedure' AS type, true AS billed")
        module.extract.describe_from_rows("SELECT subject_id, 'HCPCS/' || hcpcs_cd, short_description FROM hcpcsevents")


def _labs(module: Module) -> None:
    numbers = "valuenum ref_range_lower? ref_range_upper?"
    if module.load(
        "labevents", times="charttime storetime?", text="itemid value? valueuom? comments?", numbers=numbers
    ):
        is_empty = "valuenum IS NULL AND nullif(value, '___') IS NULL"
        module.events(
            f"""charttime AS time, storetime AS stored, 'LAB//' || itemid AS code, 'measurement' AS type,
            coalesce(valuenum, phrase_number) AS numeric_value,
            if(valuenum IS NULL, coalesce(nullif(value, '___'), phrase_text), {with_comparator("value", "valuenum")})
                AS text_value,
            valueuom AS unit, ref_range_lower AS range_low, ref_range_upper AS range_high""",
            join=read_comments(module.extract.db, "labevents", "comments", is_empty),
        )
        module.lookup("d_labitems", itemid=Kind.CODE, label=Kind.TEXT, fluid=Kind.TEXT, category=Kind.TEXT)
        place = """CASE WHEN fluid <> 'Blood' AND NOT contains(label, fluid) THEN ' in ' || lower(fluid)
            WHEN category = 'Blood Gas' THEN ' in blood gas' END"""
        module.describe("'LAB//' || itemid", f"label || coalesce({place}, '')", "d_labitems")


def _cultures(module: Module) -> None:
    """A row with a result and no stored time cannot be placed: cultures are read days after they are taken."""
    text = "spec_type_desc test_name org_name? ab_name? interpretation? comments?"
    if module.load("microbiologyevents", times="chartdate charttime storedate? storetime?", text=text):
        code = """CASE WHEN ab_name IS NOT NULL THEN 'SUSCEPTIBILITY//' || ab_name
            ELSE concat_ws('//', 'MICROBIOLOGY', spec_type_desc, test_name) END"""
        module.events(
            f"""coalesce(charttime, chartdate) AS time, charttime IS NULL AS day_only,
            coalesce(storetime, day_end(storedate)) AS stored, {code} AS code, 'measurement' AS type,
            coalesce(if(ab_name IS NULL, org_name, interpretation), CASE WHEN stored IS NOT NULL THEN phrase_text END)
                AS text_value,
            CASE WHEN stored IS NULL AND org_name IS NOT NULL THEN 'result with no stored time' END AS dropped""",
            join=read_comments(module.extract.db, "microbiologyevents", "comments", "org_name IS NULL"),
        )
        # An organism that was tested against antibiotics has no row of its own.
        module.derived(
            """coalesce(charttime, chartdate) AS time, charttime IS NULL AS day_only, 'measurement' AS type,
            coalesce(storetime, day_end(storedate)) AS stored, org_name AS text_value,
            concat_ws('//', 'MICROBIOLOGY', spec_type_desc, test_name) AS code""",
            """source_row IN (SELECT min(source_row) FROM microbiologyevents
                WHERE ab_name IS NOT NULL AND coalesce(storetime, storedate) IS NOT NULL
                GROUP BY subject_id, chartdate, charttime, storedate, storetime, spec_type_desc, test_name, org_name
            )""",
        )


def _outpatient(module: Module) -> None:
    if module.load("omr", times="chartdate", text="result_name result_value"):
        shared = "chartdate AS time, true AS day_only, 'measurement' AS type"
        pressure = r"regexp_full_match(result_value, '\d+/\d+')"
        module.events(f"""{shared}, 'OMR//' || result_name || if({pressure}, '//systolic', '') AS code,
            try_cast(if({pressure}, split_part(result_value, '/', 1), result_value) AS DOUBLE) AS numeric_value,
            CASE WHEN numeric_value IS NULL THEN result_value END AS text_value""")
        module.derived(
            f"""{shared}, 'OMR//' || result_name || '//diastolic' AS code,
            try_cast(split_part(result_value, '/', 2) AS DOUBLE) AS numeric_value""",
            pressure,
        )
        for part in ("", "systolic", "diastolic"):
            part_name = f"nullif('{part}', '')"
            module.describe(
                f"concat_ws('//', 'OMR', result_name, {part_name})", f"concat_ws(', ', result_name, {part_name})"
            )


def _drugs(module: Module) -> None:
    if module.load("prescriptions", times="starttime stoptime", text="drug"):
        module.events(f"""starttime AS time, stoptime AS "end", 'MEDICATION//START//' || drug AS code, 'drug' AS type,
            CASE WHEN stoptime < starttime THEN '{CANCELLED}' END AS dropped""")
        module.describe("'MEDICATION//START//' || drug", "drug")
    if module.load("emar", times="charttime storetime?", text="medication event_txt"):
        code = "'MEDICATION//' || medication || '//' || coalesce(event_txt, 'UNK')"
        module.events(f"charttime AS time, storetime AS stored, {code} AS code, 'drug' AS type")
        module.describe(code, "medication || ', ' || lower(coalesce(event_txt, 'charted'))")


def _notes(module: Module) -> None:
    if module.load("discharge", times="charttime storetime?", text="text"):
        module.extract.db.run(f"""
            CREATE TABLE summaries AS
            SELECT subject_id, hadm_id, greatest(charttime, storetime), {hospital_course("text")} AS course
            FROM discharge;
            INSERT INTO hospital_courses FROM summaries WHERE course <> ''
        """)
        module.extract.count("discharge", "SELECT CASE WHEN course = '' THEN 'no hospital course' END FROM summaries")
