"""Labels: the built-in tasks, threshold tasks, a source's own labels, and label files."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ...errors import InputError
from ..dataset import SPLITS, Task
from ..io.columns import Kind
from ..io.database import Database, listed, quote
from ..io.files import table_name, walk
from ..io.tables import load
from ..settings import Threshold
from .subjects import refuse_rounded_ids, subject_id

MORTALITY = Task("mortality", "Will this patient die in hospital?", "admission", 24)
LONG_STAY = Task("long_stay", "Will this hospital stay last 7 days or more?", "admission", 24)
READMISSION = Task("readmission", "Will this patient be readmitted within 30 days of discharge?", "discharge", 0)

LABEL_COLUMNS = {
    "subject_id|patient_id|person_id": Kind.ID,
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


def default_question(name: str) -> str:
    built_in_questions = {task.name: task.question for task in (MORTALITY, LONG_STAY, READMISSION)}
    return built_in_questions.get(name, f"Will this patient have {name.replace('_', ' ').replace('-', ' ')}?")


def _stay_exclusions(minimum_age: int) -> dict[str, str]:
    return {
        "discharge before admission": "reversed",
        "stay begins after the patient's death": "after_death",
        f"patient under {minimum_age}": f"birth + INTERVAL {minimum_age} YEAR > start",
    }


def built_in(minimum_age: int, end_of_source: datetime) -> list[Cohort]:
    ended = {**_stay_exclusions(minimum_age), "stay still open": '"end" IS NULL'}
    first_day = "SELECT *, start + INTERVAL 24 HOUR AS prediction_time FROM stays"
    two_days = {
        **ended,
        "stay under 48 hours": '"end" - start < INTERVAL 48 HOUR',
        "died before the prediction time": "death <= prediction_time",
    }
    followed = {
        **ended,
        "died in the stay": "died",
        "discharged within 30 days of the source's end": f""""end" + INTERVAL 30 DAY > TIMESTAMP '{end_of_source}'""",
    }
    returned = """coalesce(next_start <= "end" + INTERVAL 30 DAY AND (death < next_opens) IS NOT true, false)"""
    return [
        Cohort(MORTALITY, "stays", first_day, two_days, "died"),
        Cohort(LONG_STAY, "stays", first_day, two_days, '"end" - start >= INTERVAL 7 DAY'),
        Cohort(READMISSION, "stays", 'SELECT *, "end" AS prediction_time FROM stays', followed, returned),
    ]


def threshold(db: Database, name: str, limit: Threshold) -> Cohort:
    """Will the test cross the limit within the horizon? Only stays in which it is measured then can say."""
    matches = " OR ".join(f"code = {quote(code)} OR starts_with(code, {quote(code + '//')})" for code in limit.codes)
    codes = db.rows(f"SELECT code, description FROM code_table WHERE {matches} ORDER BY code")
    if not codes:
        raise InputError(f"Task {name}: the source has none of the codes {', '.join(limit.codes)}.")
    values = f"FROM known_events WHERE code IN {listed(code for code, _ in codes)} AND numeric_value IS NOT NULL"
    units = [unit for (unit,) in db.rows(f"SELECT min(unit) {values} AND unit IS NOT NULL GROUP BY lower(unit)")]
    accepted = [unit.lower() for unit in limit.units or units[:1]]
    if units and (not {unit.lower() for unit in units} & set(accepted) or len(units) > 1 and not limit.units):
        raise InputError(
            f"Task {name}: the test is recorded in {', '.join(sorted(units))}. "
            "State it as a threshold task whose `units` lists those that the limit holds in."
        )
    values += f" AND (unit IS NULL OR lower(unit) IN {listed(accepted or [''])})"
    direction, sign, bound = ("low", "<", limit.below) if limit.above is None else ("high", ">", limit.above)
    crossed = f"numeric_value {sign} CAST({bound} AS FLOAT)"
    test = limit.test or codes[0][1]
    question = f"Will this patient's {test} be {direction} in the next {limit.horizon_hours:g} hours?"
    candidates = f"""
        WITH asked AS (SELECT *, start + span_of({limit.hours}) AS prediction_time FROM stays), seen AS (
            SELECT stay, bool_or({crossed}) FILTER (time > prediction_time) AS crosses,
                   arg_max({crossed}, (time, source_row)) FILTER (time <= prediction_time) AS already
            FROM asked JOIN ({values}) USING (subject_id)
            WHERE time BETWEEN opens AND least(prediction_time + span_of({limit.horizon_hours}), until) GROUP BY stay
        )
        FROM asked LEFT JOIN seen USING (stay)
    """
    exclusions = {
        **_stay_exclusions(db.settings.minimum_age),
        "not in hospital at the prediction time": "prediction_time > until",
        f"last value already {direction}": "already",
        "not measured within the horizon": "crosses IS NULL",
    }
    return Cohort(Task(name, question, "admission", limit.hours), "stays", candidates, exclusions, "crosses", True)


def from_source(db: Database, task: Task) -> Cohort:
    return _given(db, task, f"FROM source_labels WHERE task = {quote(task.name)}", f"The source's task {task.name}")


def from_file(db: Database, name: str, file: Path) -> Cohort:
    """A label file, or a folder of them, as ACES writes one for each shard."""
    files = [part for part in walk(file) if table_name(part)] if file.is_dir() else [file]
    load(db, "label_file", files, LABEL_COLUMNS, ["subject_id", "prediction_time", "boolean_value"])
    refuse_rounded_ids(db, "label_file", "subject_id", str(file))
    rows = """SELECT subject_id AS subject, prediction_time AS time, boolean_value AS value FROM label_file
        WHERE subject_id IS NOT NULL OR prediction_time IS NOT NULL OR boolean_value IS NOT NULL"""
    task = Task(name, default_question(name))
    return replace(_given(db, task, rows, str(file)), requested=True)


def _given(db: Database, task: Task, rows: str, origin: str) -> Cohort:
    """Labels that come ready-made, as `rows` of subject, time and value."""
    db.run(f"""
        CREATE OR REPLACE TABLE given_labels AS
        SELECT subject, {subject_id("subject")} AS subject_id, time AS prediction_time, value FROM ({rows});
        CREATE TABLE IF NOT EXISTS first_events AS
        SELECT subject_id, min(time) AS first_time FROM known_events GROUP BY ALL
    """)
    for subject, time in db.rows("""
        SELECT min(subject), prediction_time FROM given_labels WHERE subject IS NOT NULL AND prediction_time IS NOT NULL
        GROUP BY subject_id, prediction_time HAVING count(DISTINCT value) > 1 ORDER BY ALL LIMIT 1
    """):
        raise InputError(f"{origin} labels patient {subject} at {time} both true and false.")
    candidates = """
        SELECT *, first_events.subject_id IS NULL AS unknown,
               row_number() OVER (PARTITION BY subject_id, prediction_time ORDER BY value) > 1 AS repeated
        FROM given_labels LEFT JOIN first_events USING (subject_id)
    """
    exclusions = {
        "patient not in the source": "unknown",
        "no prediction time": "prediction_time IS NULL",
        "no label": "value IS NULL",
        "listed twice": "repeated",
        "no event by the prediction time": "(first_time <= prediction_time) IS NOT true",
    }
    return Cohort(task, "labels", candidates, exclusions, "value")


def write_labels(db: Database, cohort: Cohort, folder: Path) -> dict[str, Any]:
    """Write `labels/<task>.parquet` and return the task's audit. That has `skipped` if there are not two classes."""
    reasons = " ".join(f"WHEN {condition} THEN {quote(reason)}" for reason, condition in cohort.exclusions.items())
    db.run(f"""
        CREATE OR REPLACE TABLE cases AS
        SELECT subject_id, prediction_time, {cohort.label} AS boolean_value, CASE {reasons} END AS excluded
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
        "splits": _prevalence(by_split),
    }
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


def _prevalence(by_split: Sequence[tuple[Any, ...]]) -> dict[str, dict[str, Any]]:
    found = {split: {"cases": n, "positives": yes, "prevalence": round(yes / n, 4)} for split, n, yes in by_split}
    return {split: found.get(split, {"cases": 0, "positives": 0, "prevalence": None}) for split in SPLITS}
