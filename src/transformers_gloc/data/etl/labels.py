"""Labels: the built-in tasks, a source's own labels, and label files.

Reads `stays`, `subjects`, `source_labels` and `known_events`. Makes `given_labels`, `first_events`, `cases` and the
files of labels.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ...errors import InputError
from ..dataset import SPLITS, Task
from ..io.columns import Kind
from ..io.database import Database, quote
from ..io.files import table_name, walk
from ..io.tables import load
from ..spelling import COLUMN_NAMES
from .subjects import refuse_rounded_ids, subject_id

MORTALITY = Task("mortality", "Will this patient die in hospital?", "admission", 24)
LONG_STAY = Task("long_stay", "Will this hospital stay last 7 days or more?", "admission", 24)
READMISSION = Task("readmission", "Will this patient be readmitted within 30 days of discharge?", "discharge", 0)

LABEL_COLUMNS = {
    "|".join(COLUMN_NAMES["subject_id"]): Kind.ID,
    "prediction_time": Kind.TIME,
    "boolean_value|label|value": Kind.FLAG,
}
_LABEL_SCHEMA = pa.schema(
    [("subject_id", pa.int64()), ("prediction_time", pa.timestamp("us")), ("boolean_value", pa.bool_())]
)


@dataclass(frozen=True)
class Cohort:
    """How a task's cases are chosen: rows of `candidates`, less each exclusion in turn, labelled by `label`.

    `candidates` gives `subject_id`, `prediction_time`, and whatever the other expressions use.
    """

    task: Task
    what: str
    candidates: str
    exclusions: dict[str, str]
    label: str
    requested: bool = False  # By the user, for whom a task with one class is an error.
    noted: dict[str, str] = field(default_factory=dict)  # Kinds of case that are kept, and counted in the audit.


def default_question(name: str) -> str:
    built_in_questions = {task.name: task.question for task in (MORTALITY, LONG_STAY, READMISSION)}
    return built_in_questions.get(name, f"Will this patient have {name.replace('_', ' ').replace('-', ' ')}?")


def stay_exclusions(minimum_age: int) -> dict[str, str]:
    return {
        "discharge before admission": "reversed",
        "stay begins after the patient's death": "after_death",
        f"patient under {minimum_age}": f"birth + INTERVAL {minimum_age} YEAR > start",
    }


def built_in(minimum_age: int, end_of_source: datetime) -> list[Cohort]:
    ended = {**stay_exclusions(minimum_age), "stay still open": '"end" IS NULL'}
    first_day = "SELECT *, start + INTERVAL 24 HOUR AS prediction_time FROM stays"
    two_days = {
        **ended,
        "died before the prediction time": "died AND death <= prediction_time",
        "stay under 48 hours": '"end" - start < INTERVAL 48 HOUR',
    }
    unknown = {"not known whether the patient left alive": "outcome_unknown AND NOT died"}
    returned = """coalesce(next_start <= "end" + INTERVAL 30 DAY AND (death < next_opens) IS NOT true, false)"""
    died_outside = f"""coalesce(death <= "end" + INTERVAL 30 DAY, false) AND NOT {returned}"""
    followed = {
        **ended,
        "died in the stay": "died",
        **unknown,
        "discharged within 30 days of the source's end": f""""end" + INTERVAL 30 DAY > TIMESTAMP '{end_of_source}'""",
        "observation ends within 30 days of discharge": f"""followed_until < "end" + INTERVAL 30 DAY AND NOT {returned}
            AND (CAST(death AS DATE) <= CAST(followed_until AS DATE) + 1) IS NOT true""",
    }
    at_discharge = 'SELECT *, "end" AS prediction_time FROM stays'
    noted = {"died within 30 days of discharge and was not readmitted, which counts as no": died_outside}
    return [
        Cohort(MORTALITY, "stays", first_day, two_days | unknown, "died"),
        Cohort(LONG_STAY, "stays", first_day, two_days, '"end" - start >= INTERVAL 7 DAY'),
        Cohort(READMISSION, "stays", at_discharge, followed, returned, noted=noted),
    ]


def from_source(db: Database, task: Task) -> Cohort:
    """A task whose labels come with the source. Its user cannot mend them, so those in conflict are left out."""
    return _given(db, task, f"FROM source_labels WHERE task = {quote(task.name)}")


def from_file(db: Database, name: str, file: Path) -> Cohort:
    """A label file, or a folder of them, as ACES writes one for each shard."""
    files = [part for part in walk(file) if table_name(part)] if file.is_dir() else [file]
    load(db, "label_file", files, LABEL_COLUMNS, ["subject_id", "prediction_time", "boolean_value"])
    refuse_rounded_ids(db, "label_file", "subject_id", str(file))
    rows = """SELECT subject_id AS subject, prediction_time AS time, boolean_value AS value FROM label_file
        WHERE subject_id IS NOT NULL OR prediction_time IS NOT NULL OR boolean_value IS NOT NULL"""
    cohort = _given(db, Task(name, default_question(name)), rows, requested=True)
    for subject, time in db.rows("SELECT subject, time FROM given_labels WHERE in_conflict ORDER BY ALL LIMIT 1"):
        raise InputError(f"{file} labels patient {subject} at {time} both true and false.")
    return cohort


def _given(db: Database, task: Task, rows: str, requested: bool = False) -> Cohort:
    """Labels that come ready-made, as `rows` of subject, time and value."""
    db.run(f"""
        CREATE OR REPLACE TABLE given_labels AS
        SELECT *, subject IS NOT NULL AND time IS NOT NULL AND bool_or(value) OVER same <> bool_and(value) OVER same
                   AS in_conflict, row_number() OVER (same ORDER BY value) > 1 AS repeated
        FROM (SELECT *, {subject_id("subject")} AS subject_id, {db.clock.stored("time")} AS prediction_time
              FROM ({rows}))
        WINDOW same AS (PARTITION BY subject_id, prediction_time);
        CREATE TABLE IF NOT EXISTS first_events AS
        SELECT subject_id, min(time) AS first_time FROM known_events GROUP BY ALL
    """)
    candidates = """SELECT *, first_events.subject_id IS NULL AS unknown
        FROM given_labels LEFT JOIN first_events USING (subject_id)"""
    exclusions = {
        "patient not in the source": "unknown",
        "no prediction time": "prediction_time IS NULL",
        "no label": "value IS NULL",
        "listed as both true and false": "in_conflict",
        "listed twice": "repeated",
        "no event by the prediction time": "(first_time <= prediction_time) IS NOT true",
    }
    return Cohort(task, "labels", candidates, exclusions, "value", requested)


def write_labels(db: Database, cohort: Cohort, folder: Path) -> dict[str, Any]:
    """Write `labels/<task>.parquet` and return the task's audit. That has `skipped` if there are not two classes."""
    reasons = " ".join(f"WHEN {condition} THEN {quote(reason)}" for reason, condition in cohort.exclusions.items())
    notes = "".join(f", {condition} AS noted_{number}" for number, condition in enumerate(cohort.noted.values()))
    db.run(f"""
        CREATE OR REPLACE TABLE cases AS
        SELECT subject_id, prediction_time, {cohort.label} AS boolean_value, CASE {reasons} END AS excluded {notes}
        FROM ({cohort.candidates})
    """)
    counts = dict(db.rows("SELECT excluded, count(*) FROM cases GROUP BY ALL"))
    by_split = db.rows("""
        SELECT split, count(*), count(*) FILTER (boolean_value) FROM cases JOIN subjects USING (subject_id)
        WHERE excluded IS NULL GROUP BY ALL
    """)
    total, positives = counts.get(None, 0), sum(row[2] for row in by_split)
    audit: dict[str, Any] = {
        "flow": {
            "from": cohort.what,
            "candidates": sum(counts.values()),
            "excluded": {reason: counts[reason] for reason in cohort.exclusions if reason in counts},
        },
        "cases": total,
        "positives": positives,
        "splits": prevalence_by_split(by_split),
    }
    for number, what in enumerate(cohort.noted):
        if cases := db.value(f"SELECT count(*) FROM cases WHERE excluded IS NULL AND noted_{number}"):
            audit.setdefault("noted", {})[what] = cases
    if positives in (0, total):
        audit["skipped"] = f"all {total} labels are {str(bool(positives)).lower()}" if total else "no cases"
        if cohort.requested:
            left_out = "".join(f" Left out: {n} ({reason})." for reason, n in audit["flow"]["excluded"].items())
            raise InputError(
                f"Task {cohort.task.name} needs two classes, not one class or none: {audit['skipped']}.{left_out}"
            )
        return audit
    labels = db.arrow(f"SELECT {', '.join(_LABEL_SCHEMA.names)} FROM cases WHERE excluded IS NULL ORDER BY ALL")
    pq.write_table(labels.cast(_LABEL_SCHEMA), folder / "labels" / f"{cohort.task.name}.parquet")
    return audit


def prevalence_by_split(by_split: Sequence[tuple[Any, ...]]) -> dict[str, dict[str, Any]]:
    found = {split: {"cases": n, "positives": yes, "prevalence": round(yes / n, 4)} for split, n, yes in by_split}
    return {split: found.get(split, {"cases": 0, "positives": 0, "prevalence": None}) for split in SPLITS}
