"""The steps from a source to the files of a prepared dataset, in order.

Each step names the tables that it reads and makes. This module adds the views `known_events` and `code_table`, of the
files that were written.
"""

import json
import os
import shutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ... import __version__
from ...errors import InputError
from ..aggregates import MIN_PATIENTS
from ..dataset import EVENT_SCHEMA, FORMAT_VERSION, MANIFEST, SPLITS, PreparedDataset, Task
from ..extract import Extract
from ..io.database import Database, identifier, parquet
from ..io.files import table_name, walk
from ..readers import read_source
from ..settings import DataSettings
from ..spelling import canonical_column
from . import labels, stays, subjects, timing
from .audit import account_for_rows
from .codes import build_codes
from .leakage import find_leakage, mark_allowed
from .recognition import as_stated, recognise
from .shards import Written, write_events
from .thresholds import threshold
from .units import unify_units

# Settings that shape the events, stays and built-in labels, and so cannot be applied to a dataset afterwards.
_FIXED_SETTINGS = {
    "inpatient_concepts",
    "chart_hours",
    "merge_gap_hours",
    "minimum_age",
    "end_of_source",
    "split_by_date",
    "keep_source_splits",
    "ignore",
}


def convert(db: Database, source: Path, folder: Path) -> None:
    """Read a raw source and write its dataset into `folder`."""
    settings, extract = db.settings, Extract(db)
    source_format = read_source(source, extract)
    extract.finish()
    timing.take_census(db)
    for table, reason, rows in db.rows(
        "SELECT source_table, dropped, sum(row_count) FROM tally WHERE dropped IS NOT NULL AND NOT derived GROUP BY ALL"
    ):
        extract.dropped[extract.tables[table], reason] += rows
    subjects.identify(db)
    name = extract.name or (source.name if source.is_dir() else source.name.split(".")[0])
    origin = as_stated(recognise(source, source_format, name, extract), settings)
    stays.collect_milestones(extract)
    end_of_source = stays.build_stays(extract)
    if not db.value("SELECT count(*) FROM visits"):
        billed = "SELECT count(*) FROM source_events WHERE billed AND dropped IS NULL"
        extract.remark("billed codes that may be known too early, as the source has no visits to time them by", billed)
    split_method = subjects.assign_splits(extract)
    codes = build_codes(extract)
    written = write_events(extract, codes, folder)
    if not written.files:
        reasons = "".join(f" Dropped from {table}: {n} ({why})." for (table, why), n in sorted(extract.dropped.items()))
        raise InputError(f"{source} holds no events.{reasons}")

    names = dict(zip(codes["code"].to_pylist(), codes["description"].to_pylist(), strict=True))
    units = unify_units(db, written.files, names)
    untimed = _untimed(codes, written)
    codes = codes.filter(pa.array(written.code_counts > 0))
    stored_end = _move_to_stored_clock(db, end_of_source)
    _write_metadata(db, folder, name, codes)
    patients = dict(db.rows("SELECT split, count(*) FROM subjects GROUP BY ALL"))
    audit = {
        "source": name,
        "format": source_format,
        "subjects": sum(patients.values()),
        "events": int(written.code_counts.sum()),
        "codes": len(codes),
        **account_for_rows(extract.rows_read, extract.kept, extract.moved, extract.dropped),
        "not_read": _not_read(source, extract),
        "columns": extract.columns,
        "untimed": untimed,
        **({"units": units} if units else {}),
        "clock": db.clock.describe(),
        "remarks": dict(extract.remarks),
        "stays": _count_stays(db),
        "end_of_source": {"date": str(end_of_source.date()), "set_by_user": settings.end_of_source is not None},
        "splits": {"method": split_method, "subjects": {split: patients.get(split, 0) for split in SPLITS}},
        "tasks": {task: {"skipped": reason} for task, reason in extract.skipped_tasks.items()},
    }
    manifest = {
        "format_version": FORMAT_VERSION,
        "name": name,
        "source_format": source_format,
        "origin": asdict(origin),
        "current_stay_only": False,
        "names_min_patients": MIN_PATIENTS,
        "end_of_source": stored_end.isoformat(),
        "clock": db.clock.describe(),
        "settings": settings.model_dump(mode="json", include=_FIXED_SETTINGS),
        "event_files": [file.relative_to(folder).as_posix() for file in written.files],
        "tasks": [],
    }
    _add_tasks(db, folder, manifest, audit, _source_cohorts(extract, stored_end))


def extend(db: Database, source: PreparedDataset, folder: Path) -> None:
    """Copy a prepared dataset into `folder` and add the user's tasks. No rule is applied again."""
    asked, defaults = (each.model_dump(mode="json") for each in (db.settings, DataSettings()))
    for key, used in ({"ignore": []} | source.manifest["settings"]).items():
        if asked[key] not in (used, defaults[key]):
            raise InputError(
                f"{source.path} was prepared with {key} = {used}. To use {asked[key]}, prepare its raw source again."
            )
    if not db.settings.convert_units and any("converted" in test for test in source.mixed_units.values()):
        raise InputError(f"The units of {source.path} are already converted. Prepare its raw source again.")
    manifest = source.manifest | {"origin": asdict(as_stated(source.origin, db.settings))}
    manifest["format_version"] = FORMAT_VERSION
    db.clock.resume(manifest)
    db.settings = db.settings.model_copy(update={"minimum_age": source.manifest["settings"]["minimum_age"]})
    for part in ("metadata", "labels"):
        if (source.path / part).is_dir():
            shutil.copytree(source.path / part, folder / part, copy_function=shutil.copyfile, dirs_exist_ok=True)
            (folder / part).chmod(0o755)
    for file in source.event_files:
        copy = folder / file.relative_to(source.path)
        copy.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(file, copy)
        except OSError:  # Another file system, or one without hard links.
            shutil.copyfile(file, copy)
    for view, name in (("stays", "stays"), ("subjects", "subject_splits")):
        db.run(f"CREATE VIEW {view} AS FROM {parquet(folder / 'metadata' / f'{name}.parquet')}")
    _add_tasks(db, folder, manifest, source.audit, iter(()))


def _move_to_stored_clock(db: Database, end_of_source: datetime) -> datetime:
    """The rules ran on the local clock. From here on, times are those of the written events, which may be in UTC."""
    for table in ("stays", "hospital_courses") if db.clock.offset else ():
        times = [identifier(name) for name, kind in db.columns(f"FROM {table}").items() if kind == "TIMESTAMP"]
        db.run(f"UPDATE {table} SET {', '.join(f'{time} = {db.clock.stored(time)}' for time in times)}")
    return db.value("SELECT " + db.clock.stored(f"TIMESTAMP '{end_of_source}'"))


def _untimed(codes: pa.Table, written: Written) -> dict[str, int]:
    """The kept rows that have no time, and so are input at every prediction time, by the first part of their code."""
    rows: Counter[str] = Counter()
    for code, count in zip(codes["code"].to_pylist(), written.untimed_counts.tolist(), strict=True):
        rows[code.partition("//")[0]] += count
    return {name: count for name, count in rows.most_common() if count}


def _source_cohorts(extract: Extract, end_of_source: datetime) -> Iterator[labels.Cohort]:
    for cohort in labels.built_in(extract.db.settings.minimum_age, end_of_source):
        if cohort.task.name not in extract.tasks and cohort.task.name not in extract.skipped_tasks:
            yield cohort
    for task in extract.tasks.values():
        yield labels.from_source(extract.db, task)


def _user_cohorts(db: Database, mixed_units: dict[str, Any]) -> Iterator[labels.Cohort]:
    for name, limit in db.settings.threshold_tasks.items():
        yield threshold(db, name, limit, mixed_units)
    for name, file in db.settings.labels.items():
        yield labels.from_file(db, name, file)


def _add_tasks(
    db: Database, folder: Path, manifest: dict[str, Any], audit: dict[str, Any], own: Iterator[labels.Cohort]
) -> None:
    """Write the labels of the source's `own` tasks and of the user's, then the audit and the manifest."""
    event_files = [folder / name for name in manifest["event_files"]]
    db.run(f"CREATE VIEW known_events AS FROM {parquet(*event_files)}")
    db.run(f"CREATE VIEW code_table AS FROM {parquet(folder / 'metadata' / 'codes.parquet')}")
    (folder / "labels").mkdir(exist_ok=True)
    added: dict[str, Task] = {}
    for cohorts in (own, _user_cohorts(db, audit.get("units", {}))):
        for cohort in cohorts:
            entry = audit["tasks"][cohort.task.name] = labels.write_labels(db, cohort, folder)
            if "skipped" not in entry:
                added[cohort.task.name] = cohort.task
    every = {task["name"]: Task(**task) for task in manifest["tasks"]} | added
    for name in _unchosen(db.settings.tasks, list(every), audit):
        del every[name]
        (folder / "labels" / f"{name}.parquet").unlink()
        audit["tasks"][name] = {"skipped": "it was not among the chosen tasks when the source was prepared"}
        manifest["unchosen_tasks"] = [*manifest.get("unchosen_tasks", ()), name]
    manifest["current_stay_only"] |= db.settings.current_stay_only
    unchecked = [name for name in every if "leakage" not in audit["tasks"][name]]
    for name, leaks in find_leakage(db, folder, event_files, unchecked, manifest["current_stay_only"]).items():
        audit["tasks"][name].pop("giveaways", None)
        audit["tasks"][name]["leakage"] = leaks
    for name in every:
        mark_allowed(audit["tasks"][name]["leakage"], db.settings.allow)
    for name, question in db.settings.questions.items():
        if name in every:
            every[name] = replace(every[name], question=" ".join(question.split()))
        elif name not in audit["tasks"]:
            raise InputError(f"There is a question for {name}, but no such task. The tasks: {', '.join(every)}.")
    manifest["tasks"] = [asdict(task) for task in every.values()]
    _write_json(folder / "audit.json", audit)
    _write_json(folder / MANIFEST, manifest)


def _unchosen(chosen: list[str], tasks: list[str], audit: dict[str, Any]) -> list[str]:
    """Those of `tasks` that `chosen` does not name, in any letter case. With no choice, every task is wanted."""
    known = {canonical_column(name): name for name in [*audit["tasks"], *tasks]}
    wanted = [name if name in tasks else known.get(canonical_column(name), name) for name in chosen]
    for name in (name for name in wanted if name not in tasks):
        why = f" ({audit['tasks'][name]['skipped']})" if name in audit["tasks"] else ""
        raise InputError(f"There is no task {name}{why}. The tasks to choose from: {', '.join(tasks) or 'none'}.")
    return [name for name in tasks if wanted and name not in wanted]


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _write_metadata(db: Database, folder: Path, name: str, codes: pa.Table) -> None:
    metadata = folder / "metadata"
    metadata.mkdir()
    pq.write_table(codes, metadata / "codes.parquet")
    queries = {
        "subject_splits": "SELECT subject_id, split FROM subjects ORDER BY subject_id",
        "source_ids": """SELECT DISTINCT subject_id, plain_id(subject) AS source_id FROM spelled_subjects
            WHERE source_id <> CAST(subject_id AS VARCHAR) ORDER BY subject_id""",
        # A stay's summary is the last one written for any of its visits or, failing a link, up to the next stay.
        "stays": f"""
            WITH notes AS (
                SELECT rowid AS note, visit, time, {subjects.subject_id("subject")} AS subject_id FROM hospital_courses
            ), chosen AS (
                SELECT coalesce(v.stay, s.stay) AS stay, arg_max(note, (n.time, note)) AS note
                FROM notes n LEFT JOIN visit_links v ON v.subject_id = n.subject_id AND v.visit = plain_id(n.visit)
                LEFT JOIN stays s ON s.subject_id = n.subject_id AND v.visit IS NULL AND n.time >= s.opens
                    AND n.time < coalesce(s.next_opens, 'infinity') AND n.time <= s."end" + INTERVAL 30 DAY
                GROUP BY ALL
            ), courses AS (SELECT stay, text AS hospital_course FROM chosen JOIN hospital_courses h ON h.rowid = note)
            SELECT subject_id, start, "end", hospital_course, until, died, stay, opens, birth, reversed, after_death,
                   followed_until
            FROM stays LEFT JOIN courses USING (stay) ORDER BY stay""",
    }
    for file, query in queries.items():
        batches = db.connection.sql(query).to_arrow_reader(1 << 14)
        with pq.ParquetWriter(metadata / f"{file}.parquet", batches.schema) as writer:
            for batch in batches:
                writer.write_batch(batch)
    description = {
        "dataset_name": name,
        "etl_name": "transformers_gloc",
        "etl_version": __version__,
        "meds_version": "0.4.1",
        "code_modifier_columns": ["unit"],
        "other_extension_columns": EVENT_SCHEMA.names[EVENT_SCHEMA.names.index("unit") + 1 :],
    }
    _write_json(metadata / "dataset.json", description)


def _count_stays(db: Database) -> dict[str, int]:
    return db.arrow("""
        SELECT (SELECT count(*) FROM visits) AS visits, (SELECT count(*) FROM visit_stays) AS inpatient_visits,
               count(*) AS stays, count(*) FILTER ("end" IS NULL AND NOT reversed) AS open,
               count(*) FILTER (reversed) AS discharge_before_admission, count(*) FILTER (died) AS died
        FROM stays
    """).to_pylist()[0]


def _not_read(source: Path, extract: Extract) -> list[str]:
    """The names of the source's tables that no reader opened."""
    files = walk(source) if source.is_dir() else []
    read = {(file.parent, table_name(file)) for file in extract.files_read}
    names = {
        table_name(file) for file in files if (file.parent, table_name(file)) not in read and file.suffix != ".txt"
    }
    return sorted(name for name in names if name)[:100]
