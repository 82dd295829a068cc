"""The eICU Collaborative Research Database, read by the shipped mapping `eicu.yaml`."""

from pathlib import Path

from .. import provenance
from ..etl.labels import READMISSION
from ..extract import Extract
from ..io.columns import Kind
from ..io.database import quote
from ..io.files import find_tables
from ..io.table_files import open_table, reading
from .mapping import read_mapping
from .mapping.cells import Cells
from .mapping.language import SHIPPED, load_mapping
from .mapping.locating import locate

LAYOUT = "patient.csv.gz with patientunitstayid, and the other tables beside it"
MAPPING = SHIPPED / "eicu.yaml"
# SHA-256 of the sorted ids of the demo's 2,520 unit stays.
_DEMO_STAYS = "d23f9f651fe03a0b2ed66d2175c950e85dd53403e1b96772e04bb82b77beb3b8"
# What a table's names get added: always for drugs, and for the rest where another table has the same name.
_DRUG_TABLES = {"ADMISSIONDRUG": "taken at home", "INFUSIONDRUG": "infusion"}
_OTHER_TABLES = {
    "ADMISSIONDX": "on admission",
    "CAREPLANGENERAL": "care plan",
    "CUSTOMLAB": "other laboratory",
    "NURSEASSESSMENT": "nursing assessment",
    "NURSECARE": "nursing care",
    "NURSECHARTING": "nursing chart",
    "PASTHISTORY": "past history",
    "PHYSICALEXAM": "examination",
    "RESPIRATORYCHARTING": "respiratory chart",
    "TREATMENT": "treatment",
}


def recognises(source: Path) -> bool:
    for file in find_tables(source, ["patient"]).get("patient", [])[:1] if source.is_dir() else []:
        with reading(file):
            table = open_table(file, ["patientunitstayid", "uniquepid"])
        return table is not None and "patientunitstayid" in table.names
    return False


def read(source: Path, extract: Extract) -> None:
    mapping = load_mapping(MAPPING)
    files = locate(source, mapping.files())
    tables = read_mapping(mapping, files, extract, settled=True)
    extract.skipped_tasks[READMISSION.name] = "eICU does not order a patient's hospital stays"
    _name_medications(extract, files["admissionDrug"])
    _name_tables(extract)
    subjects = " UNION ".join(f"SELECT DISTINCT subject FROM {rows.view}" for rows in tables)
    stays = extract.db.value(f"SELECT sha256(string_agg(subject, ',' ORDER BY subject)) FROM ({subjects})")
    extract.origin = provenance.EICU_DEMO if stays == _DEMO_STAYS else provenance.EICU


def _name_medications(extract: Extract, home_drugs: list[Path]) -> None:
    """Name an order by its ingredient, as its HICL code does not stand for one strength, and join codes of one name.

    Many orders have a code and no name. The drugs taken at home have the same codes, so their rows name them too.
    """
    columns = ["patientunitstayid", "drughiclseqno", "drugname"]
    cells = Cells(extract.db, "admissionDrug", home_drugs, columns)
    if all(map(cells.has, columns)):
        subject, code = (cells.raw(column, Kind.CODE) for column in columns[:2])
        name = cells.text("drugname")
        cells.load()
        extract.describe_from_rows(f"""SELECT {subject}, 'MEDICATION//' || try_cast({code} AS BIGINT), {name}
            FROM {cells.view} WHERE {code} NOTNULL AND {name} NOTNULL""")
    unpacked = r"regexp_replace(upper(description), '^[\d.,]+ ?(ML|EACH)\b[^:]*?(:| - )\s*', '')"
    ingredient = rf"regexp_replace({unpacked}, '\s+[\d(*:].*', '')"
    named = f"SELECT subject, code, if(code LIKE 'MEDICATION//%', {ingredient}, description) AS description"
    extract.named_rows = [f"{named} FROM ({rows})" for rows in extract.named_rows]
    extract.merged_by_name.add("MEDICATION")


def _name_tables(extract: Extract) -> None:
    family = "split_part(code, '//', 1)"
    labels = " ".join(f"WHEN {quote(table)} THEN {quote(label)}" for table, label in _OTHER_TABLES.items())
    for table, label in _DRUG_TABLES.items():
        extract.db.run(f"UPDATE dictionary SET description = description || ', {label}' WHERE {family} = '{table}'")
    extract.db.run(f"""
        UPDATE dictionary SET description = concat_ws(', ', description, CASE {family} {labels} END)
        WHERE lower(description) IN (
            SELECT lower(description) FROM dictionary GROUP BY ALL HAVING count(DISTINCT {family}) > 1)
    """)
