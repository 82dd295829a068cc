"""EHRSHOT, with the labels and splits of its benchmark."""

import re
from pathlib import Path

from ..dataset import Task
from ..etl.labels import default_question
from ..extract import Extract
from ..io.columns import Kind
from ..io.database import quote
from ..io.files import find_tables, table_name, walk
from .event_stream import COLUMNS, read_events

LAYOUT = "data/ehrshot.csv, and usually splits/ and benchmark/"
_QUESTIONS = {
    "guo_los": "Will this hospital stay last 7 days or more?",
    "guo_readmission": "Will this patient be readmitted within 30 days of discharge?",
    "guo_icu": "Will this patient be transferred to intensive care during this stay?",
    **{
        f"lab_{finding}": f"Will the next result show {finding}?"
        for finding in ("anemia", "hyperkalemia", "hypoglycemia", "hyponatremia", "thrombocytopenia")
    },
    **{
        f"new_{name}": f"Will this patient be first diagnosed with {disease} within a year?"
        for name, disease in {
            "acutemi": "acute myocardial infarction",
            "celiac": "celiac disease",
            "hyperlipidemia": "hyperlipidemia",
            "hypertension": "hypertension",
            "lupus": "lupus",
            "pancan": "pancreatic cancer",
        }.items()
    },
}


def source_task(name: str) -> Task:
    """A task that a source ships. One of the benchmark's gets its question, in whatever format it comes."""
    return Task(name, _QUESTIONS.get(name) or default_question(name))


def is_graded(name: str) -> bool:
    """The laboratory tasks grade a result from 0 (normal) to 3, and the benchmark scores normal against the rest."""
    return name.startswith("lab_") and name in _QUESTIONS


def _events(source: Path) -> list[Path]:
    return find_tables(source / "data", ["ehrshot"]).get("ehrshot", [])


def recognises(source: Path) -> bool:
    return bool(_events(source))


def read(source: Path, extract: Extract) -> None:
    renamed = {"time": "time|start", "text_value": "text_value|value", "numeric_value": "numeric_value"}
    columns = {renamed.get(names.split("|")[0], names): kind for names, kind in COLUMNS.items()}
    read_events(extract, _events(source), columns)
    columns = {"omop_person_id": Kind.ID, "split": Kind.TEXT}
    files = find_tables(source / "splits", ["person_id_map"]).get("person_id_map", [])
    extract.load_lookup("person_id_map", files, columns, list(columns))
    extract.db.run("INSERT INTO source_splits SELECT omop_person_id, split FROM person_id_map")
    for file in walk(source / "benchmark"):
        if table_name(file) == "labeled_patients":
            _read_labels(re.sub(r"[^A-Za-z0-9_-]", "_", file.parent.name), file, extract)


def _read_labels(name: str, file: Path, extract: Extract) -> None:
    db = extract.db
    columns = {"patient_id": Kind.ID, "prediction_time": Kind.TIME, "value": Kind.TEXT, "label_type": Kind.TEXT}
    extract.load_lookup("labeled_patients", [file], columns, ["patient_id", "prediction_time", "value"])
    graded = "try_cast(value AS DOUBLE) > 0"
    binary = (
        "coalesce(try_cast(value AS BOOLEAN), CASE try_cast(value AS DOUBLE) WHEN 0 THEN false WHEN 1 THEN true END)"
    )
    label = f"coalesce({graded}, {binary})" if is_graded(name) else binary
    if name == "chexpert" or db.value(f"SELECT count(value) - count({label}) FROM labeled_patients"):
        extract.skipped_tasks[name] = "its labels are not yes or no"
        return
    extract.tasks[name] = source_task(name)
    db.run(
        f"INSERT INTO source_labels SELECT {quote(name)}, patient_id, prediction_time, {label} FROM labeled_patients"
    )
