"""Lists of cases to ask about: those in a user's file, and regular times through each stay."""

from contextlib import closing
from datetime import timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..errors import InputError
from .dataset import PreparedDataset
from .etl.subjects import refuse_rounded_ids, subject_id
from .io.columns import Kind
from .io.database import Database
from .io.tables import load
from .settings import DataSettings

CASE_COLUMNS = {"source_id|subject_id|patient_id|person_id": Kind.ID, "prediction_time|time": Kind.TIME}
MAX_CASES = 50_000_000
SILENCE = np.timedelta64(24, "h")


def read_cases(file: Path, dataset: PreparedDataset, settings: DataSettings, scratch: Path) -> pa.Table:
    """`subject_id, prediction_time` from a table that is read as a label file is, on the dataset's clock."""
    if not file.is_file():
        raise InputError(f"There is no file {file}.")
    with closing(Database(scratch, settings)) as db:
        db.clock.resume(dataset.manifest)
        load(db, "listed", [file], CASE_COLUMNS, ["source_id", "prediction_time"])
        refuse_rounded_ids(db, "listed", "source_id", str(file))
        db.store("known", dataset.splits())
        db.run(f"""CREATE VIEW cases AS SELECT *, {subject_id("source_id")} AS subject_id FROM listed
                   WHERE source_id IS NOT NULL OR prediction_time IS NOT NULL""")
        if row := db.value("SELECT min(source_row) FROM cases WHERE source_id IS NULL OR prediction_time IS NULL"):
            raise InputError(f"Row {row} of {file} lacks a patient or a prediction time.")
        count, example = db.rows("SELECT count(*), min(source_id) FROM cases ANTI JOIN known USING (subject_id)")[0]
        if count:
            raise InputError(f"{count:,} rows of {file} name a patient that {dataset.name} lacks, such as {example}.")
        return db.arrow(f"SELECT subject_id, {db.clock.stored('prediction_time')} AS prediction_time FROM cases")


def stay_spans(dataset: PreparedDataset) -> pa.Table:
    """`subject_id, start, until` of each stay: until its end, a death or the end of observation.

    An open stay that has had no event for `SILENCE` by then may lack only its discharge, and ends at its last event.
    """
    stays = pq.read_table(dataset.path / "metadata" / "stays.parquet", columns=["subject_id", "start", "end", "until"])
    is_open, until = stays["end"].is_null().to_numpy(), stays["until"].to_numpy().copy()
    subjects = stays["subject_id"].to_numpy()
    last = {subject: pc.max(record["time"]).as_py() for subject, record in dataset.records(subjects[is_open])}
    seen = np.array([last.get(subject) for subject in subjects[is_open].tolist()], until.dtype)
    until[is_open] = np.where(until[is_open] - seen > SILENCE, seen, until[is_open])
    spans = pa.table({"subject_id": stays["subject_id"], "start": stays["start"], "until": until})
    return spans.filter(pc.field("start") <= pc.field("until")).sort_by([("start", "ascending")])


def cases_through_stays(dataset: PreparedDataset, every: timedelta) -> pa.Table:
    """`subject_id, prediction_time` at each admission, and then at each multiple of `every` while the stay lasts."""
    if not len(spans := stay_spans(dataset)):
        raise InputError(f"{dataset.name} has no stays to go through. Give the times with --cases.")
    start, step = spans["start"].to_numpy(), np.timedelta64(every, "us")
    counts = (spans["until"].to_numpy() - start) // step + 1
    if counts.sum() > MAX_CASES:
        raise InputError(f"That makes {counts.sum():,} cases, and the limit is {MAX_CASES:,}. Give a longer interval.")
    steps = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    subjects = np.repeat(spans["subject_id"].to_numpy(), counts)
    return pa.table({"subject_id": subjects, "prediction_time": np.repeat(start, counts) + steps * step})
