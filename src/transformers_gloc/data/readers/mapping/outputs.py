"""What a mapping adds to a dataset after the common steps: a check of its columns, and further metadata."""

import json
import shlex
from pathlib import Path

import pyarrow.parquet as pq

from ....errors import InputError
from ...dataset import MANIFEST
from ...etl.subjects import subject_id
from ...io.database import Database

_QUERIES = {
    "durations": f"""SELECT DISTINCT task, {subject_id("subject")} AS subject_id,
        {{time}} AS prediction_time, hours, observed FROM source_durations""",
    "patients": f"""SELECT subject_id, coalesce(patient_id, subject_id) AS patient_id FROM subjects LEFT JOIN (
            SELECT DISTINCT {subject_id("subject")} AS subject_id, {subject_id("patient")} AS patient_id
            FROM source_patients) USING (subject_id)
        WHERE EXISTS (FROM source_patients)""",
    "rows": f"SELECT DISTINCT {subject_id('subject')} AS subject_id, {{time}} AS prediction_time FROM source_rows",
}


def create_tables(db: Database) -> None:
    db.run("""
        CREATE TABLE mapped_stays (stay_visit VARCHAR, stay_subject VARCHAR, stay_start TIMESTAMP);
        CREATE TABLE source_durations (task VARCHAR, subject VARCHAR, time TIMESTAMP, hours DOUBLE, observed BOOLEAN);
        CREATE TABLE settled_mapping (text VARCHAR);
        CREATE TABLE source_rows (subject VARCHAR, time TIMESTAMP);
        CREATE TABLE unchosen_columns (header VARCHAR, code VARCHAR, suspicion VARCHAR)
    """)


def finish(db: Database, folder: Path) -> None:
    """Complete the dataset in `folder`, or refuse it. This does nothing for a source that no mapping has read."""
    if not db.value("SELECT count(*) FROM duckdb_tables WHERE table_name = 'unchosen_columns'"):
        return
    _refuse_suspect_columns(db, folder)
    manifest = json.loads((folder / MANIFEST).read_bytes())
    for name, query in _QUERIES.items():
        query = query.replace("{time}", db.clock.stored("time"))
        table = db.arrow(f"FROM ({query}) SEMI JOIN subjects USING (subject_id) ORDER BY ALL")
        if len(table):
            pq.write_table(table, folder / "metadata" / f"{name}.parquet")
            manifest.setdefault("further_metadata", []).append(name)
    if settled := db.value("FROM settled_mapping"):
        manifest["reading"] = {"format": manifest["source_format"], "mapping": json.loads(settled)}
    manifest["row_tasks"] = [task for (task,) in db.rows("SELECT DISTINCT task FROM source_labels ORDER BY task")]
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")


def _refuse_suspect_columns(db: Database, folder: Path) -> None:
    """Name, in one message, all the columns that look like ids or that the check for label leakage has found."""
    tasks = json.loads((folder / "audit.json").read_bytes())["tasks"]
    found = [(task, leak) for task, entry in tasks.items() for leak in entry.get("leakage", []) if not leak["allowed"]]
    leaks = {
        leak["code"]: f"gives away {task}. It {leak['finding']} in {leak['share_of_positives']:.0%} of positive and "
        f"{leak['share_of_negatives']:.0%} of negative cases"
        for task, leak in found
    }
    reasons = {
        header: suspicion or leaks[code]
        for header, code, suspicion in db.rows("FROM unchosen_columns")
        if suspicion or code in leaks
    }
    if reasons:
        lines = "".join(f"\n  {header}: {reason}" for header, reason in reasons.items())
        flags = " ".join(f"--ignore {shlex.quote(header)}" for header in reasons)
        raise InputError(
            f"These columns would make the model look better than it is:{lines}\nLeave them out with {flags}\n"
            "If one is a true input, known at the time of prediction, keep it with --allow."
        )
