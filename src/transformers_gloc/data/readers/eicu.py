"""The eICU Collaborative Research Database, read by the shipped mapping `eicu.yaml`."""

from pathlib import Path

from .. import provenance
from ..etl.labels import READMISSION
from ..extract import Extract
from ..io.files import find_tables
from ..io.table_files import open_table, reading
from .mapping import read_mapping
from .mapping.language import SHIPPED, load_mapping
from .mapping.locating import locate

LAYOUT = "patient.csv.gz with patientunitstayid, and the other tables beside it"
MAPPING = SHIPPED / "eicu.yaml"
# SHA-256 of the sorted ids of the demo's 2,520 unit stays.
_DEMO_STAYS = "d23f9f651fe03a0b2ed66d2175c950e85dd53403e1b96772e04bb82b77beb3b8"


def recognises(source: Path) -> bool:
    for file in find_tables(source, ["patient"]).get("patient", [])[:1] if source.is_dir() else []:
        with reading(file):
            table = open_table(file, ["patientunitstayid", "uniquepid"])
        return table is not None and "patientunitstayid" in table.names
    return False


def read(source: Path, extract: Extract) -> None:
    mapping = load_mapping(MAPPING)
    tables = read_mapping(mapping, locate(source, mapping.files()), extract, settled=True)
    extract.skipped_tasks[READMISSION.name] = "eICU does not order a patient's hospital stays"
    # A medication's code is its ingredient's, so its name must not claim one order's strength.
    ingredient = r"regexp_replace(regexp_replace(description, '^.* : ', ''), '\s+[\d(].*', '')"
    named = f"SELECT subject, code, if(code LIKE 'MEDICATION//%', {ingredient}, description) AS description"
    extract.named_rows = [f"{named} FROM ({rows})" for rows in extract.named_rows]
    subjects = " UNION ".join(f"SELECT DISTINCT subject FROM {rows.view}" for rows in tables)
    stays = extract.db.value(f"SELECT sha256(string_agg(subject, ',' ORDER BY subject)) FROM ({subjects})")
    extract.origin = provenance.EICU_DEMO if stays == _DEMO_STAYS else provenance.EICU
