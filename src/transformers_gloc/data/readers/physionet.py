"""The PhysioNet/CinC Challenge 2012: a text file for the first 48 hours of each ICU stay, and a table of outcomes."""

import re
import tarfile
import zlib
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import islice
from pathlib import Path

import pyarrow as pa

from ...errors import InputError
from ..etl.labels import LONG_STAY, MORTALITY
from ..extract import Extract
from ..io.columns import Kind
from ..io.database import quote
from ..spelling import ADMISSION, BIRTH, FEMALE, MALE

LAYOUT = "set-a/ or set-a.tar.gz, with Outcomes-a.txt"
# The records count time from ICU admission and have no dates.
ADMITTED = datetime(2000, 1, 1, 8)
HOURS = 48

PARAMETERS = {
    "Albumin": ("Serum albumin", "g/dL"),
    "ALP": ("Alkaline phosphatase", "IU/L"),
    "ALT": ("Alanine transaminase", "IU/L"),
    "AST": ("Aspartate transaminase", "IU/L"),
    "Bilirubin": ("Bilirubin", "mg/dL"),
    "BUN": ("Blood urea nitrogen", "mg/dL"),
    "Cholesterol": ("Cholesterol", "mg/dL"),
    "Creatinine": ("Serum creatinine", "mg/dL"),
    "DiasABP": ("Invasive diastolic blood pressure", "mmHg"),
    "FiO2": ("Fraction of inspired oxygen", "fraction"),
    "GCS": ("Glasgow Coma Scale", "points"),
    "Glucose": ("Serum glucose", "mg/dL"),
    "HCO3": ("Serum bicarbonate", "mmol/L"),
    "HCT": ("Hematocrit", "%"),
    "Height": ("Height", "cm"),
    "HR": ("Heart rate", "bpm"),
    "K": ("Serum potassium", "mEq/L"),
    "Lactate": ("Lactate", "mmol/L"),
    "MAP": ("Invasive mean arterial pressure", "mmHg"),
    "MechVent": ("Mechanical ventilation", None),
    "Mg": ("Serum magnesium", "mmol/L"),
    "Na": ("Serum sodium", "mEq/L"),
    "NIDiasABP": ("Cuff diastolic blood pressure", "mmHg"),
    "NIMAP": ("Cuff mean arterial pressure", "mmHg"),
    "NISysABP": ("Cuff systolic blood pressure", "mmHg"),
    "PaCO2": ("Arterial carbon dioxide pressure", "mmHg"),
    "PaO2": ("Arterial oxygen pressure", "mmHg"),
    "pH": ("Arterial pH", "pH"),
    "Platelets": ("Platelet count", "cells/nL"),
    "RespRate": ("Respiratory rate", "bpm"),
    "SaO2": ("Oxygen saturation", "%"),
    "SysABP": ("Invasive systolic blood pressure", "mmHg"),
    "Temp": ("Temperature", "°C"),
    "TroponinI": ("Troponin I", "µg/L"),
    "TroponinT": ("Troponin T", "µg/L"),
    "Urine": ("Urine output", "mL"),
    "WBC": ("White blood cell count", "cells/nL"),
    "Weight": ("Weight", "kg"),
    "ICUType//1": ("Coronary care unit", None),
    "ICUType//2": ("Cardiac surgery recovery unit", None),
    "ICUType//3": ("Medical ICU", None),
    "ICUType//4": ("Surgical ICU", None),
}
_RECORD_SCHEMA = pa.schema([("part", pa.string()), ("subject", pa.string()), ("text", pa.string())])


def _sets(source: Path) -> dict[str, Path]:
    """Each set's folder or else its archive, by letter."""
    entries = sorted(source.iterdir(), key=Path.is_dir) if source.is_dir() else []
    matches = [(re.fullmatch(r"set-([a-z])(\.tar\.gz|\.tgz)?", entry.name.lower()), entry) for entry in entries]
    return dict(sorted({match[1]: entry for match, entry in matches if match}.items()))


def recognises(source: Path) -> bool:
    return bool(_sets(source))


def _files(path: Path) -> Iterator[tuple[str, bytes]]:
    if path.is_dir():
        yield from ((file.name, file.read_bytes()) for file in sorted(path.rglob("*.txt")))
        return
    with tarfile.open(path) as archive:
        for member in archive:
            if member.isfile() and (content := archive.extractfile(member)):
                yield Path(member.name).name, content.read()


def _records(letter: str, path: Path) -> Iterator[dict[str, str]]:
    try:
        for name, content in _files(path):
            if match := re.fullmatch(r"(\d+)\.txt", name):
                yield {"part": letter, "subject": match[1], "text": content.decode("utf-8-sig")}
    except (OSError, EOFError, tarfile.TarError, zlib.error, UnicodeDecodeError) as error:
        raise InputError(f"{path} cannot be read: {error}") from error


def _load_records(sets: dict[str, Path], extract: Extract) -> None:
    db = extract.db
    db.store("record_files", _RECORD_SCHEMA.empty_table())
    for letter, path in sets.items():
        records, count = _records(letter, path), 0
        while batch := list(islice(records, 1000)):
            db.store("record_batch", pa.Table.from_pylist(batch, _RECORD_SCHEMA))
            db.run("INSERT INTO record_files FROM record_batch")
            count += len(batch)
        if not count:
            raise InputError(f"{path} holds no records, which are files such as 132539.txt.")
    db.run(f"""
        CREATE TABLE records AS
        WITH files AS (SELECT subject, string_split(replace(text, chr(13), ''), chr(10)) AS lines FROM record_files),
        cells AS (
            SELECT subject, string_split(unnest(lines), ',') AS cell, generate_subscripts(lines, 1) - 1 AS source_row
            FROM files
        )
        SELECT subject, source_row, trim(cell[2]) AS parameter, try_cast(cell[3] AS DOUBLE) AS value,
               TIMESTAMP '{ADMITTED}' + to_minutes(try_cast(split_part(cell[1], ':', 1) AS INTEGER) * 60
                                                   + try_cast(split_part(cell[1], ':', 2) AS INTEGER)) AS time
        FROM cells WHERE cell <> [''] AND lower(cell[1]) <> 'time'
    """)
    extract.rows_read["records"] = db.value("SELECT count(*) FROM records")


def read(source: Path, extract: Extract) -> None:
    db, sets = extract.db, _sets(source)
    _load_records(sets, extract)
    names, units = zip(*PARAMETERS.values(), strict=True)
    db.store("parameters", pa.table({"parameter": list(PARAMETERS), "description": names, "unit": units}))
    db.run("INSERT INTO dictionary SELECT 'PHYSIONET//' || parameter, description, NULL FROM parameters")
    extract.add_events(
        "records",
        f"""
        SELECT subject, source_row, unit,
               -- Half a year past the birthday, so that the age in whole years holds throughout the stay.
               CASE parameter WHEN 'Age' THEN time - to_days(try_cast((value + 0.5) * 365.25 AS INTEGER))
                              ELSE time END AS time,
               CASE parameter WHEN 'RecordID' THEN '{ADMISSION}' WHEN 'Age' THEN '{BIRTH}'
                              WHEN 'Gender' THEN CASE value WHEN 0 THEN '{FEMALE}' WHEN 1 THEN '{MALE}' END
                              WHEN 'ICUType' THEN 'PHYSIONET//ICUType//' || try_cast(value AS INTEGER)
                              ELSE 'PHYSIONET//' || nullif(parameter, '') END AS code,
               CASE parameter WHEN 'ICUType' THEN 'visit' WHEN 'MechVent' THEN 'procedure'
                              ELSE 'measurement' END AS type,
               CASE WHEN parameter NOT IN ('ICUType', 'MechVent') THEN value END AS numeric_value,
               CASE WHEN value = -1 THEN 'unknown, written as -1' WHEN value IS NULL THEN 'no value'
                    WHEN parameter = 'MechVent' AND value = 0 THEN 'not ventilated' END AS dropped
        FROM records LEFT JOIN parameters USING (parameter)
        """,
    )
    extract.end_of_source = ADMITTED + timedelta(hours=HOURS)
    if len(sets) > 1:
        held_out = f"if(part = {quote(max(sets))}, 'held_out', 'train')"
        db.run(f"INSERT INTO source_splits SELECT subject, {held_out} FROM record_files")
    _read_outcomes([file for file in sorted(source.iterdir()) if _is_outcomes(file, sets)], extract)


def _is_outcomes(file: Path, sets: dict[str, Path]) -> bool:
    return file.name.lower() in [f"outcomes-{letter}.txt" for letter in sets]


def _read_outcomes(files: list[Path], extract: Extract) -> None:
    """Outcomes make labels only: the severity scores beside them are not events."""
    columns = {"recordid": Kind.ID, "length_of_stay": Kind.NUMBER, "in_hospital_death": Kind.FLAG}
    extract.load_lookup("outcomes", files, columns, list(columns))
    labels = {MORTALITY: "in_hospital_death", LONG_STAY: "CASE WHEN length_of_stay >= 0 THEN length_of_stay >= 7 END"}
    for task, label in labels.items():
        extract.tasks[task.name] = replace(task, hours=HOURS)
        extract.db.run(f"""
            INSERT INTO source_labels SELECT {quote(task.name)}, recordid, '{extract.end_of_source}', {label}
            FROM outcomes
        """)
