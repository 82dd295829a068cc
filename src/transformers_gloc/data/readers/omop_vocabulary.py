"""OMOP's concepts: what they mean to the rules, and what a row is called, with or without a vocabulary."""

from collections.abc import Mapping
from pathlib import Path

import pyarrow as pa

from ...errors import InputError
from .. import icd
from ..extract import Extract
from ..io.columns import Kind
from ..io.database import Database, listed
from ..io.files import find_tables
from ..spelling import icd_code

TABLES = ("concept", "concept_ancestor")
INPATIENT = (9201, 262, 8717, 32037)
INPATIENT_IF_LONG = (9203, 8870, 581385, 8883)
DIED = (4216643, 32218)  # "Patient died", and the UB-04 form's "Expired".
STILL_PATIENT = 32220
# What a discharge destination says, for sources with no vocabulary to name it.
OUTCOMES = {
    **dict.fromkeys([*DIED, 4306655], "died"),
    STILL_PATIENT: "open",
    **dict.fromkeys([8536, 581476, 8546, 8863, 8676, 8920, 8971, 38004277, 38004279, 38004285], "survived"),
}
COMPARATORS = {4171756: "<", 4171754: "<=", 4172704: ">", 4171755: ">="}
# The units of common tests, for sources that have no vocabulary and never spell them out.
UNITS = {
    **{8753: "mmol/L", 9557: "mEq/L", 8749: "umol/L", 8840: "mg/dL", 8713: "g/dL", 8636: "g/L", 8751: "mg/L"},
    **{8848: "10*3/uL", 8961: "10*3/mm3", 9444: "10*9/L", 8842: "ng/mL", 8645: "U/L", 8554: "%", 8541: "/min"},
    **{8876: "mm[Hg]", 586323: "Cel", 9289: "[degF]", 9529: "kg", 8582: "cm"},
}
# Patient died, death, discharge details, and discharge to an establishment.
DISPOSITIONS = (*DIED, 4306655, 44813951, 4137274)
DISCHARGE_SUMMARIES = (32823, 32824, 44814637)

# Type concepts of bills, claims and discharge records, and those that they replaced in 2020.
_BILLED_TYPES = (
    *((32810, 32814), (32816, 32816), (32821, 32821), (32823, 32824), (32844, 32846), (32852, 32855), (32859, 32861)),
    *((32866, 32869), (32871, 32876), (32881, 32881), (32886, 32886)),
    *((32019, 32019), (257, 257), (38000183, 38000244), (38000248, 38000274), (44818709, 44818713)),
    (45756835, 45756912),  # Positions on carrier and outpatient claims, of conditions and then of procedures.
)
# Discharge and final diagnoses, and causes of death.
FINAL_STATUSES = (32896, 32903, 32909, 4230359, 32891, 32894, 32895, 32897, 32911)
# Admitting diagnoses; chief complaints and problem lists.
EARLY_STATUSES = (32890, 32901, 32907, 4203942)
EARLY_TYPES = (32822, 42894222, 32840, 38000245)

# For sources with no vocabulary.
_COMMON_CONCEPTS = {
    9201: ("Visit/IP", "Inpatient Visit"),
    9202: ("Visit/OP", "Outpatient Visit"),
    9203: ("Visit/ER", "Emergency Room Visit"),
    262: ("Visit/ERIP", "Emergency Room and Inpatient Visit"),
    8717: ("CMS Place of Service/21", "Inpatient Hospital"),
    8870: ("CMS Place of Service/23", "Emergency Room - Hospital"),
    8883: ("CMS Place of Service/24", "Ambulatory Surgical Center"),
    32037: ("OMOP/32037", "Intensive Care"),
    581385: ("OMOP/581385", "Observation Room"),
    38004207: ("OMOP/38004207", "Ambulatory Clinic"),
}
_ICD9CM_CONCEPTS = range(44819000, 44838100)


def load_vocabulary(extract: Extract, tables: Mapping[str, list[Path]]) -> None:
    """Create `concepts` (concept_id, code, name, vocabulary, concept_code) and load `concept_ancestor`."""
    db = extract.db
    if (folder := db.settings.vocabulary) is not None:
        tables = find_tables(folder, TABLES) if folder.is_dir() else {"concept": [folder]}
        if "concept" not in tables:
            raise InputError(f"The vocabulary folder {folder} has no concept table, such as Athena's CONCEPT.csv.")
    names = {"concept_id": Kind.INTEGER, **dict.fromkeys(["concept_name", "vocabulary_id", "concept_code"], Kind.CODE)}
    extract.load_lookup("concept", tables.get("concept", []), names, list(names), quoted_tabs=False)
    ancestry = dict.fromkeys(["ancestor_concept_id", "descendant_concept_id", "min_levels_of_separation"], Kind.INTEGER)
    extract.load_lookup("concept_ancestor", tables.get("concept_ancestor", []), ancestry, list(ancestry)[:2])
    codes, titles = zip(*_COMMON_CONCEPTS.values(), strict=True)
    db.store("common_concepts", pa.table({"concept_id": list(_COMMON_CONCEPTS), "code": codes, "name": titles}))
    db.run("""
        CREATE TABLE repeated_concepts AS
        SELECT concept_id, min(source_row) AS first_row FROM concept GROUP BY ALL HAVING count(*) > 1;
        DELETE FROM common_concepts
        WHERE concept_id IN (SELECT concept_id FROM concept SEMI JOIN common_concepts USING (concept_id));
        CREATE VIEW concepts AS
        SELECT concept_id, coalesce(vocabulary_id || '/' || concept_code, 'OMOP/' || concept_id) AS code,
               concept_name AS name, vocabulary_id AS vocabulary, concept_code
        FROM concept LEFT JOIN repeated_concepts USING (concept_id)
        WHERE concept_id <> 0 AND source_row = coalesce(first_row, source_row)
        UNION ALL BY NAME FROM common_concepts
    """)
    extract.remark("concepts listed twice", "SELECT count(*) FROM repeated_concepts")


def with_descendants(db: Database, concepts: tuple[int, ...]) -> str:
    found = db.rows(
        f"SELECT descendant_concept_id FROM concept_ancestor WHERE ancestor_concept_id IN {listed(concepts)}"
    )
    return listed(sorted({*concepts, *(concept for (concept,) in found if concept)}))


def billed_types(db: Database, table: str) -> str:
    """Which of the type concepts in `table` mark a bill or a claim, by id or by name."""
    by_id = " OR ".join(f"type_id BETWEEN {low} AND {high}" for low, high in _BILLED_TYPES)
    found = db.rows(rf"""
        SELECT type_id FROM (SELECT DISTINCT type_id FROM {table}) LEFT JOIN concepts ON concept_id = type_id
        WHERE {by_id} OR regexp_matches(name, '(?i)\bclaim|billing|patient (header|detail)|facility header')
    """)
    return listed([-1, *(type_id for (type_id,) in found)])


def name_rows(extract: Extract, table: str, prefix: str, icd_systems: tuple[str, ...] = ()) -> str:
    """Give each row of `table` a code, and return the join that adds `code`, `is_drg` and `is_icd` to it.

    The code is that of the row's standard concept, else of its source concept, else its ICD code, else its concept
    id, else `prefix//source value`. A row is never lost for want of a vocabulary.
    """
    db = extract.db
    db.run(f"""
        CREATE OR REPLACE TABLE used_keys AS
        SELECT DISTINCT coalesce(concept_id, 0) AS key_concept, coalesce(source_concept_id, 0) AS key_source,
               coalesce(source_value, '') AS key_value
        FROM {table};
        -- Athena's table has millions of rows, too many to be the lookup side of a join.
        CREATE OR REPLACE TABLE used_concepts AS
        FROM concepts WHERE concept_id IN (SELECT key_concept FROM used_keys UNION SELECT key_source FROM used_keys);
        CREATE TABLE {table}_keys AS
        SELECT k.*, coalesce(s.code, o.code) AS known_code, if(s.code IS NULL, o.name, s.name) AS name,
               concat(s.vocabulary, o.vocabulary) ILIKE '%drg%' AS is_drg,
               o.vocabulary IN {listed(icd.DIAGNOSIS_SYSTEMS)} AS is_icd
        FROM used_keys k
        LEFT JOIN used_concepts s ON s.concept_id = key_concept LEFT JOIN used_concepts o ON o.concept_id = key_source
    """)
    unnamed = f"SELECT DISTINCT key_value, key_source FROM {table}_keys WHERE known_code IS NULL AND key_value <> ''"
    db.store("icd_codes", _icd_codes(db.rows(unnamed) if icd_systems else [], icd_systems))
    db.run(f"""
        CREATE TABLE {table}_names AS
        SELECT key_concept, key_source, key_value, is_drg, is_icd OR icd_code IS NOT NULL AS is_icd,
               known_code IS NULL AND icd_code IS NULL AS unnamed,
               coalesce(known_code, icd_code, 'OMOP/' || nullif(key_concept, 0), 'OMOP/' || nullif(key_source, 0),
                        '{prefix}//' || nullif(key_value, ''), '{prefix}//UNKNOWN') AS code,
               unnamed AND code LIKE 'OMOP/%' AS named_by_rows,
               CASE WHEN NOT unnamed THEN name WHEN NOT named_by_rows THEN nullif(key_value, '') END AS description
        FROM {table}_keys LEFT JOIN icd_codes USING (key_value, key_source);
        INSERT INTO dictionary SELECT code, description, NULL FROM {table}_names;
        INSERT INTO dictionary
        SELECT named.code, NULL, list(DISTINCT parent.code) FROM {table}_names named
        JOIN concept_ancestor ON descendant_concept_id = key_concept AND min_levels_of_separation = 1
        JOIN concepts parent ON parent.concept_id = ancestor_concept_id GROUP BY named.code
    """)
    extract.remark(
        "codes in no vocabulary, named by their source value",
        f"SELECT count(DISTINCT code) FROM {table}_names WHERE unnamed",
    )
    join = f"""LEFT JOIN {table}_codes ON key_concept = coalesce({table}.concept_id, 0)
        AND key_source = coalesce(source_concept_id, 0)"""
    # Where the concepts alone decide the code, as they mostly do, the join spares itself a comparison of text.
    by_concepts = f"SELECT DISTINCT key_concept, key_source, code, is_drg, is_icd, named_by_rows FROM {table}_names"
    if db.value(f"SELECT count(*) = count(DISTINCT (key_concept, key_source)) FROM ({by_concepts})"):
        db.run(f"CREATE TABLE {table}_codes AS {by_concepts}")
    else:
        db.run(f"CREATE VIEW {table}_codes AS FROM {table}_names")
        join += " AND key_value = coalesce(source_value, '')"
    if db.value(f"SELECT count(*) FROM {table}_names WHERE named_by_rows AND key_value <> ''"):
        extract.describe_from_rows(f"SELECT person_id, code, source_value FROM {table} {join} WHERE named_by_rows")
    return join


def _icd_codes(unnamed: list[tuple[str, int]], systems: tuple[str, ...]) -> pa.Table:
    """The source values that are ICD codes of one system. None unless most are: local codes can look like ICD-9."""
    rows, resembling = [], 0
    for value, source_concept in unnamed:
        spellings = [icd_code(system, value) for system in systems]
        codes = [code for code in spellings if icd.billable_title(code)]
        if not codes and value[0].isalpha():
            codes = [code for code in spellings if icd.title(code)]
        resembling += bool(codes)
        if len(codes) > 1 and source_concept:  # V and E codes exist in both ICD-9 and ICD-10.
            codes = [code for code in codes if code.startswith("ICD9") == (source_concept in _ICD9CM_CONCEPTS)]
        if len(codes) == 1:
            rows.append({"key_value": value, "key_source": source_concept, "icd_code": codes[0]})
    schema = pa.schema([("key_value", pa.string()), ("key_source", pa.int64()), ("icd_code", pa.string())])
    return pa.Table.from_pylist(rows if 2 * resembling >= len(unnamed) else [], schema)
