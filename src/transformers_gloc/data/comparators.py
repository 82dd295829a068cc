"""Existing scores, such as APACHE IV, which are reported beside the model and are never its input."""

from contextlib import closing
from pathlib import Path
from typing import Any

import pyarrow as pa

from ..errors import InputError
from .dataset import PreparedDataset, is_prepared
from .etl.subjects import refuse_rounded_ids, subject_id
from .extract import is_listed
from .io.columns import Kind
from .io.database import Database, listed, parquet
from .io.files import walk, without_copies
from .preparation import prepare
from .readers.mapping.cells import Cells
from .settings import Comparator, DataSettings
from .sources import source_path
from .spelling import COLUMN_NAMES, canonical_column

ID_COLUMNS = ("source_id", *COLUMN_NAMES["subject_id"], "patientunitstayid", "recordid", "id")
#: The columns of a label file or of a file of predictions that are no score.
_LABEL_COLUMNS = ("prediction_time", "time", "boolean_value", "predicted_boolean_value")
_APACHE = {"where": ["apacheversion=IV"], "missing": ["-1"], "tasks": ["mortality"]}
#: Scores that come with a known source, in files that its reader leaves alone: how those begin, and how to read them.
SUPPLIED: dict[str, tuple[str, dict[str, Any]]] = {
    "predictedhospitalmortality": ("apachepatientresult", _APACHE),
    "apachescore": ("apachepatientresult", _APACHE | {"tasks": []}),
    "saps_i": ("outcomes-", {"missing": ["-1"]}),
    "sofa": ("outcomes-", {"missing": ["-1"]}),
}


def without_scores(settings: DataSettings, comparators: dict[str, Comparator], source: Any) -> DataSettings:
    """`settings`, with each comparator's column of `source` left out of the input."""
    path, columns = source_path(source), []
    if source is None or is_prepared(path):
        return settings
    for each in comparators.values():
        is_own = each.file is None or (path and each.file.resolve().is_relative_to(path))
        if each.column and is_own and not _supplied_files(each, source):
            columns.append(each.column)
    return settings.model_copy(update={"ignore": list(dict.fromkeys([*settings.ignore, *columns]))})


def read_scores(
    name: str, comparator: Comparator, source: Any, dataset: PreparedDataset, settings: DataSettings, scratch: Path
) -> dict[str, pa.Table]:
    """By task, the labels of the cases of `dataset` that have the score, with a further column `score`."""
    files = _supplied_files(comparator, source)
    if files:
        usual = SUPPLIED[canonical_column(comparator.column)][1]
        usual = usual | {"tasks": [task for task in usual.get("tasks", ()) if task in dataset.tasks]}
        comparator = comparator.model_copy(update={key: getattr(comparator, key) or usual[key] for key in usual})
    if unknown := [task for task in comparator.tasks if task not in dataset.tasks]:
        raise InputError(f"Comparator {name} is for {unknown[0]}, but the tasks are {', '.join(dataset.tasks)}.")
    (scratch / "database").mkdir()
    with closing(Database(scratch / "database", settings)) as db:
        db.clock.resume(dataset.manifest)
        if comparator.file and comparator.file.resolve() != source_path(source):
            files = [comparator.file]
        if files:
            exact = dataset.tasks if _load_files(db, name, comparator, files, dataset) else ()
        else:
            _load_source(db, name, comparator, source, dataset, scratch)
            # A row of a wide table is a case, and a score that it lacks is not taken from an earlier row.
            exact = dataset.manifest.get("row_tasks", ()) if dataset.source_format == "wide" else ()
        tables = {task: _match(db, dataset.labels(task), task in exact) for task in comparator.tasks or dataset.tasks}
    if not (tables := {task: table for task, table in tables.items() if len(table)}):
        raise InputError(f"Comparator {name} has a score for no case of {dataset.name}. Are its ids and times right?")
    return tables


def _supplied_files(comparator: Comparator, source: Any) -> list[Path]:
    start, _ = SUPPLIED.get(canonical_column(comparator.column), ("", None))
    path = comparator.file or source_path(source)
    if not (start and path):
        return []
    files = walk(path) if path.is_dir() else [path]
    return without_copies([file for file in files if file.name.lower().startswith(start)])


def _load_files(db: Database, name: str, comparator: Comparator, files: list[Path], dataset: PreparedDataset) -> bool:
    """Create table `scores`, and return whether its times are the cases' own prediction times."""
    ids = [*filter(None, [db.settings.id_column]), *ID_COLUMNS]
    cells = Cells(db, str(files[0]), files, [*ids, comparator.column], comparator.missing)
    if not (id_column := next(filter(cells.has, ids), None)):
        raise InputError(f"Comparator {name}: {files[0]} needs rows, and a column subject_id that names the patient.")
    known = {*map(canonical_column, ids), *_LABEL_COLUMNS, ""}
    others = [header for column, header in cells.headers.items() if column not in known]
    others = ["predicted_boolean_probability"] if cells.has("predicted_boolean_probability") else others
    if not comparator.column and len(others) != 1:
        raise InputError(
            f"Comparator {name}: which column of {files[0]} is the score? Write {name}={files[0]}:COLUMN. "
            f"It has: {', '.join(cells.headers.values())[:400]}"
        )
    column = comparator.column or others[0]
    if _codes_of(column, dataset):
        raise InputError(f"Comparator {name}: the model reads {column} too. Leave it out of the source with --ignore.")
    time_column = next(filter(cells.has, ("prediction_time", "time")), None)
    time = db.clock.stored(cells.raw(time_column, Kind.TIME)) if time_column else "CAST(NULL AS TIMESTAMP)"
    patient, score = cells.raw(id_column, Kind.ID), cells.number(column, strict=True)
    conditions = [f"{score} IS NOT NULL", *(cells.holds(cells.parse(text)) for text in comparator.where)]
    conditions += [f"{time} IS NOT NULL"] * bool(time_column)
    cells.load()
    refuse_rounded_ids(db, cells.view, patient, str(files[0]))
    db.run(f"""CREATE TABLE scores AS SELECT DISTINCT {subject_id(patient)} AS subject_id, {time} AS time,
        {score} AS score FROM {cells.view} WHERE {patient} IS NOT NULL AND {" AND ".join(conditions)}""")
    if count := db.value("SELECT count(*) FROM (SELECT 1 FROM scores GROUP BY subject_id, time HAVING count(*) > 1)"):
        raise InputError(
            f"Comparator {name}: {count:,} patients have several scores for one time in {files[0]}. Give the file a "
            f"column prediction_time, or choose rows with --set comparators.{name}.where=COLUMN=VALUE."
        )
    return time_column == "prediction_time"


def _load_source(
    db: Database, name: str, comparator: Comparator, source: Any, dataset: PreparedDataset, scratch: Path
) -> None:
    """Create table `scores` from a second reading of the source, which gives the column its ids and times."""
    column = comparator.column
    if column is None:
        raise InputError(f"Comparator {name} is the source itself. Name its column: {name}=COLUMN.")
    if source is None or is_prepared(source_path(source)):
        raise InputError(f"Comparator {name} needs the raw source, to read {column} from. Give that, or a file.")
    if comparator.where or comparator.missing:
        raise InputError(f"Comparator {name}: `where` and `missing` are for a file other than the source.")
    ignore = [each for each in db.settings.ignore if canonical_column(each) != canonical_column(column)]
    whole = prepare(source, scratch / "data", db.settings, ignore=ignore, allow=[*db.settings.allow, column])
    if not (codes := _codes_of(column, whole)):
        raise InputError(
            f"Comparator {name}: {dataset.name} has no column or code {column} among its inputs. "
            f"For a column of another table, write {name}=FILE:{column}."
        )
    db.run(f"""CREATE TABLE scores AS SELECT subject_id, time,
            arg_max(coalesce(CAST(numeric_value AS DOUBLE), try_cast(text_value AS DOUBLE)), source_row) AS score
        FROM {parquet(*whole.event_files)} WHERE code IN {listed(codes)} GROUP BY ALL HAVING score IS NOT NULL""")


def _codes_of(column: str, dataset: PreparedDataset) -> list[str]:
    """The codes that hold a column of the source, or that `column` names."""
    tables = (dataset.reading or {}).get("mapping", {}).get("tables", {})
    names = [column] + [
        spec["code"]
        for table in tables.values()
        for header, spec in table.get("columns", {}).items()
        if canonical_column(header) == canonical_column(column) and spec.get("code")
    ]
    return [code for code in dataset.codes()["code"].to_pylist() if is_listed(code, names)]


def _match(db: Database, labels: pa.Table, is_exact: bool) -> pa.Table:
    """Each case with the latest score that was known by then. A score with no time holds at every time."""
    db.connection.register("labelled", labels)
    return db.arrow(f"""
        SELECT l.*, score FROM labelled l
        ASOF JOIN (SELECT *, coalesce(time, TIMESTAMP '0001-01-01') AS known FROM scores) s
            ON l.subject_id = s.subject_id AND prediction_time >= known
        WHERE NOT {is_exact} OR time IS NULL OR time = prediction_time ORDER BY l.subject_id, prediction_time""")
