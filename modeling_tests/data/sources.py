"""Tiny hand-made sources, and short ways to look at what became of them."""

import csv
import json
import os
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import pytest

from transformers_gloc.data import DataSettings, PreparedDataset, prepare

Rows = Sequence[Mapping[str, Any]]


def at(text: str) -> datetime:
    return datetime.fromisoformat(text)


def open_data(name: str) -> Path:
    if "GLOC_OPEN_DATA" not in os.environ:
        pytest.skip("GLOC_OPEN_DATA is not set")
    return Path(os.environ["GLOC_OPEN_DATA"]) / name


def write_csv(path: Path, rows: Rows) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)))
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_tables(folder: Path, **tables: Rows) -> Path:
    for name, rows in tables.items():
        write_csv(folder / f"{name}.csv", rows)
    return folder


def prepared(tmp_path: Path, source: Path, **settings: Any) -> PreparedDataset:
    return prepare(source, Path(mkdtemp(dir=tmp_path)) / "out", DataSettings(**settings))


def from_omop(tmp_path: Path, settings: Mapping[str, Any] | None = None, **tables: Rows) -> PreparedDataset:
    """Everyone who has a visit is an adult unless `person` is given."""
    people = dict.fromkeys(row["person_id"] for rows in tables.values() for row in rows if "person_id" in row)
    tables = {"person": [person(number) for number in people], **tables}
    return prepared(tmp_path, write_tables(Path(mkdtemp(dir=tmp_path)), **tables), **(settings or {}))


def from_table(tmp_path: Path, rows: Rows, **settings: Any) -> PreparedDataset:
    return prepared(tmp_path, write_csv(Path(mkdtemp(dir=tmp_path)) / "events.csv", rows), **settings)


def from_fhir(tmp_path: Path, resources: Rows, **settings: Any) -> PreparedDataset:
    file = Path(mkdtemp(dir=tmp_path)) / "export.ndjson"
    file.write_text("".join(json.dumps(each) + "\n" for each in resources))
    return prepared(tmp_path, file, **settings)


def coded(code: str, system: str = "urn:local", display: str | None = None) -> dict[str, Any]:
    return {"coding": [{"system": system, "code": code, "display": display}]}


def resource(kind: str, patient: Any, encounter: str | None = None, **fields: Any) -> dict[str, Any]:
    visit = {"encounter": {"reference": f"Encounter/{encounter}"}} if encounter else {}
    return {"resourceType": kind, "subject": {"reference": f"Patient/{patient}"}, **visit, **fields}


def write_files(folder: Path, files: Mapping[str, str]) -> Path:
    """Files of the given text, whose lines may be indented."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("\n".join(line.strip() for line in text.strip().splitlines()) + "\n")
    return folder


def _stamp(stem: str, time: str | None) -> dict[str, Any]:
    return {f"{stem}_date": time and time[:10], f"{stem}_datetime": time if time and len(time) > 10 else None}


def person(number: Any, born: int = 1950, sex: int = 8532) -> dict[str, Any]:
    return {"person_id": number, "year_of_birth": born, "gender_concept_id": sex}


def visit(number: Any, start: str, end: str | None, concept: int = 9201, **more: Any) -> dict[str, Any]:
    times = {**_stamp("visit_start", start), **_stamp("visit_end", end)}
    return {"person_id": number, "visit_concept_id": concept, **times, **more}


def death(number: Any, time: str) -> dict[str, Any]:
    return {"person_id": number, **_stamp("death", time)}


def row(stem: str, number: Any, time: str | None, value: str, **more: Any) -> dict[str, Any]:
    """A row of an OMOP table with no concept, named by its source value."""
    timed = {"condition": "condition_start", "drug": "drug_exposure_start"}.get(stem, stem)
    named = {f"{stem}_concept_id": 0, f"{stem}_source_value": value}
    return {"person_id": number, **_stamp(timed, time), **named, **more}


def event(subject: Any, time: str | None, code: str, value: Any = None, **more: Any) -> dict[str, Any]:
    return {"subject_id": subject, "time": time, "code": code, "numeric_value": value, **more}


def stay(subject: Any, start: str, end: str, **more: Any) -> list[dict[str, Any]]:
    return [event(subject, start, "HOSPITAL_ADMISSION", **more), event(subject, end, "HOSPITAL_DISCHARGE", **more)]


def events(dataset: PreparedDataset, code: str | None = None) -> list[dict[str, Any]]:
    rows = [row for _, record in sorted(dataset.records(), key=lambda pair: pair[0]) for row in record.to_pylist()]
    return [row for row in rows if code in (None, row["code"])]


def times(dataset: PreparedDataset) -> dict[str, str]:
    """When each code was last known."""
    return {row["code"]: str(row["time"]) for row in events(dataset)}


def labels(dataset: PreparedDataset, task: str) -> dict[int, list[bool]]:
    found: dict[int, list[bool]] = {}
    for label in dataset.labels(task).to_pylist():
        found.setdefault(label["subject_id"], []).append(label["boolean_value"])
    return found


def spans(dataset: PreparedDataset, subject: int) -> list[tuple[str, str]]:
    return [(str(s["start"]), str(s["end"])) for s in dataset.stays().to_pylist() if s["subject_id"] == subject]


def descriptions(dataset: PreparedDataset) -> dict[str, str]:
    return {row["code"]: row["description"] for row in dataset.codes().to_pylist()}
