"""Other splits of a prepared dataset, such as the folds of a cross-validation."""

import copy
import hashlib
import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..errors import InputError
from .aggregates import patient_numbers
from .dataset import MANIFEST, SPLITS, PreparedDataset
from .etl.labels import prevalence_by_split
from .etl.shards import write_records

#: One in this many of a fold's other patients is a tuning patient, as in the usual split of 70, 10 and 20.
TUNING_EVERY = 8


def fold_splits(dataset: PreparedDataset, folds: int, seed: int) -> list[pa.Table]:
    """`subject_id, split` for each fold. Every patient is held out in one, with all their records.

    Patients are dealt out in the order of their outcomes, the rarest first, so that each fold has its share of each.
    """
    subjects = dataset.splits()["subject_id"]
    ids = np.unique(dataset.patients()["patient_id"].to_numpy())
    if len(ids) < 2 * folds:
        raise InputError(f"{dataset.name} has {len(ids)} patients, which is too few for {folds} folds.")
    outcomes = []
    for task in dataset.tasks:
        labels, outcome = dataset.labels(task), np.zeros(len(ids), np.int8)  # No case, only No, or a Yes.
        np.maximum.at(outcome, patient_numbers(dataset, labels["subject_id"]), 1 + labels["boolean_value"].to_numpy())
        outcomes.append(outcome)
    draws = np.array([hashlib.sha256(f"{seed}:{patient}".encode()).hexdigest() for patient in ids.tolist()])
    order = np.lexsort([draws, *sorted(outcomes, key=lambda outcome: -(outcome == 2).sum())])
    patient, tables = patient_numbers(dataset, subjects), []
    for fold in range(folds):
        splits = np.full(len(ids), "train", object)
        splits[order[fold::folds]] = "held_out"
        splits[order[splits[order] == "train"][::-TUNING_EVERY]] = "tuning"
        tables.append(pa.table({"subject_id": subjects, "split": pa.array(splits[patient], pa.string())}))
    return tables


def audit_of_splits(dataset: PreparedDataset, splits: pa.Table, method: str) -> dict[str, Any]:
    """The dataset's audit, with patients and cases counted by `splits`."""
    audit, names = copy.deepcopy(dataset.audit), splits["split"].to_pylist()
    audit["splits"] = {"method": method, "subjects": {split: names.count(split) for split in SPLITS}}
    for task in dataset.tasks:
        cases = dataset.labels(task).join(splits, "subject_id").group_by("split")
        counts = cases.aggregate([("boolean_value", "count"), ("boolean_value", "sum")])
        rows = [(row["split"], row["boolean_value_count"], row["boolean_value_sum"]) for row in counts.to_pylist()]
        audit["tasks"][task]["splits"] = prevalence_by_split(rows)
    return audit


def write_with_splits(dataset: PreparedDataset, splits: pa.Table, method: str, folder: Path) -> None:
    """Write into `folder` a copy of `dataset` whose subjects have `splits`, a table of `subject_id, split`."""
    for part in ("metadata", "labels"):
        shutil.copytree(dataset.path / part, folder / part, dirs_exist_ok=True)
    pq.write_table(splits, folder / "metadata" / "subject_splits.parquet")
    files = []
    for split in SPLITS:
        members = splits.filter(pc.field("split") == split)["subject_id"].combine_chunks()
        for number, file in enumerate(dataset.event_files):
            with pq.ParquetFile(file) as source:
                events = source.read()
            if len(events := events.filter(pc.is_in(events["subject_id"], members))):
                files.append(f"data/{split}/{number}.parquet")
                write_records(events, events["subject_id"].to_numpy(), folder / files[-1])
    manifest, audit = dataset.manifest | {"event_files": files}, audit_of_splits(dataset, splits, method)
    for name, content in ((MANIFEST, manifest), ("audit.json", audit)):
        (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
