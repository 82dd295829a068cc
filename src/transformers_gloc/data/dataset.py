"""Reading a prepared dataset."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import Any, Literal
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..errors import InputError
from .provenance import Origin

# Format 2 adds results at a bound ("<10"), times to event, and patients with several records.
FORMAT_VERSION = 2
MANIFEST = "metadata/gloc.json"
SPLITS = ("train", "tuning", "held_out")
EVENT_SCHEMA = pa.schema(
    [
        ("subject_id", pa.int64()),
        ("time", pa.timestamp("us")),
        ("code", pa.string()),
        ("numeric_value", pa.float32()),
        ("text_value", pa.large_string()),
        ("unit", pa.string()),
        ("range_low", pa.float32()),
        ("range_high", pa.float32()),
        ("end", pa.timestamp("us")),
        ("source_table", pa.string()),
        ("source_row", pa.int64()),
    ]
)


@dataclass(frozen=True)
class Task:
    """A yes-or-no question that a dataset has labels for.

    Attributes:
        anchor, hours: It is asked `hours` after the `anchor`. Labels that bring their own times have no anchor.
        horizon_hours: For a time to event, the time within which the event counts as Yes. Otherwise None.
    """

    name: str
    question: str
    anchor: Literal["admission", "discharge"] | None = None
    hours: float = 0.0
    horizon_hours: float | None = None


def is_prepared(source: object) -> bool:
    """Whether `source` is a dataset that `prepare` wrote, or the path of one."""
    if isinstance(source, str | Path):
        return os.path.isfile(Path(source) / MANIFEST)  # noqa: PTH113  # `Path.is_file` may raise, quoting a URL.
    return isinstance(source, PreparedDataset)


class PreparedDataset:
    """A folder written by `prepare`: MEDS 0.4 with labels, stays and an audit. Its methods return Arrow tables.

    Args:
        path: The folder.

    Attributes:
        tasks: Each `Task` that has labels, by name.
        reading: For a wide table or a user's mapping, how its columns were read. A model keeps this for new rows.
        audit: What became of every row, column and case, as in `audit.json`.
        mixed_units: For each test that had several units: those that were `converted`, and those left `apart`.

    Example:
        >>> dataset = PreparedDataset("prepared")
        >>> dataset.labels("mortality", "train").to_pandas()
        >>> subject_id, record = next(dataset.records())
    """

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        if not is_prepared(self.path):
            raise InputError(f"{self.path} is not a prepared dataset. Make one with `gloc prepare SOURCE --out DIR`.")
        try:
            self.manifest: dict[str, Any] = json.loads((self.path / MANIFEST).read_text(encoding="utf-8"))
            version = self.manifest["format_version"]
            if version in range(1, FORMAT_VERSION + 1):
                self._open()
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"The dataset in {self.path} is damaged ({error}). Prepare it again.") from error
        if version not in range(1, FORMAT_VERSION + 1):
            raise InputError(
                f"{self.path} has dataset format {version}, and this version of transformers_gloc reads formats "
                f"up to {FORMAT_VERSION}. Upgrade the package, or prepare the source again."
            )

    def _open(self) -> None:
        self.name: str = self.manifest["name"]
        self.source_format: str = self.manifest["source_format"]
        self.origin = Origin(**self.manifest.get("origin", {"title": self.name}))
        self.reading: dict[str, Any] | None = self.manifest.get("reading")
        self.terms = self.origin.terms
        self.current_stay_only: bool = self.manifest["current_stay_only"]
        self.end_of_source = datetime.fromisoformat(self.manifest["end_of_source"])
        self.tasks = {task["name"]: Task(**task) for task in self.manifest["tasks"]}
        self.event_files = [self.path / name for name in self.manifest["event_files"]]
        self.audit: dict[str, Any] = json.loads((self.path / "audit.json").read_text(encoding="utf-8"))
        self.mixed_units: dict[str, dict[str, Any]] = self.audit.get("units", {})
        self._check_files()

    @property
    def follows_patients(self) -> bool:
        """Whether the source shows what happens after a discharge, even if `readmission` is not a chosen task."""
        return "readmission" in (*self.tasks, *self.manifest.get("unchosen_tasks", ()))

    def _check_files(self) -> None:
        """Each file must be whole, and those of patients must have as many rows as the audit counted."""
        for name in ("codes", "source_ids", *self.manifest.get("further_metadata", ())):
            pq.read_metadata(self.path / "metadata" / f"{name}.parquet")
        if sum(pq.read_metadata(file).num_rows for file in self.event_files) != self.audit["events"]:
            raise ValueError("the events are not those of its audit")
        counted = {
            "metadata/subject_splits": self.audit["subjects"],
            "metadata/stays": self.audit["stays"]["stays"],
            **{f"labels/{name}": self.audit["tasks"][name]["cases"] for name in self.tasks},
        }
        for name, rows in counted.items():
            if pq.read_metadata(self.path / f"{name}.parquet").num_rows != rows:
                raise ValueError(f"{name}.parquet is not that of its audit")

    def _table(self, name: str, split: str | None = None, columns: list[str] | None = None) -> pa.Table:
        with pq.ParquetFile(self.path / f"{name}.parquet") as file:
            table = file.read(columns)
        if split is None:
            return table
        members = self.splits().filter(pc.field("split") == _checked(split))["subject_id"]
        return table.filter(pc.is_in(table["subject_id"], members.combine_chunks()))

    def event_files_of(self, split: str) -> list[Path]:
        return [file for file in self.event_files if file.parent.name == _checked(split)]

    def labels(self, task: str | Task, split: str | None = None) -> pa.Table:
        """`subject_id, prediction_time, boolean_value`, sorted by subject and time."""
        name = task if isinstance(task, str) else task.name
        if name not in self.tasks:
            raise InputError(f"{self.name} has no labels for {name!r}. Its tasks: {', '.join(self.tasks) or 'none'}.")
        return self._table(f"labels/{name}", split)

    def durations(self, task: str | Task, split: str | None = None) -> pa.Table:
        """`subject_id, prediction_time, hours, observed` of a time to event, for censored cases too.

        `hours` runs from the prediction time to the event if that was `observed`, and else to the end of follow-up.
        """
        name = task if isinstance(task, str) else task.name
        if name not in self.tasks or self.tasks[name].horizon_hours is None:
            raise InputError(f"{self.name} has no times to event for {name!r}. Prepare it with --duration.")
        return self._table("metadata/durations", split).filter(pc.field("task") == name).drop_columns(["task"])

    def patients(self) -> pa.Table:
        """`subject_id, patient_id` of every subject. They differ where a patient has records that share no timeline."""
        if "patients" in self.manifest.get("further_metadata", ()):
            return self._table("metadata/patients")
        subjects = self.splits()["subject_id"]
        return pa.table({"subject_id": subjects, "patient_id": subjects})

    def splits(self) -> pa.Table:
        """`subject_id, split`."""
        return self._table("metadata/subject_splits")

    def codes(self) -> pa.Table:
        """`code, description, parent_codes, type`, for every code in the events."""
        return self._table("metadata/codes")

    def stays(self, split: str | None = None) -> pa.Table:
        """`subject_id, start, end, hospital_course`. `end` is null where the source gives none that can be true."""
        return self._table("metadata/stays", split, ["subject_id", "start", "end", "hospital_course"])

    def stay_outcomes(self, split: str | None = None) -> pa.Table:
        """`subject_id, start, end, until, died, birth, followed_until` of the stays whose times can be true."""
        stays = self._table("metadata/stays", split).filter(~pc.field("reversed") & ~pc.field("after_death"))
        if "followed_until" not in stays.column_names:  # Format 1 follows every patient to the end of the source.
            stays = stays.append_column("followed_until", pa.repeat(self.end_of_source, len(stays)))
        return stays.select(["subject_id", "start", "end", "until", "died", "birth", "followed_until"])

    def records(self, subject_ids: Iterable[int] | None = None) -> Iterator[tuple[int, pa.Table]]:
        """Each subject's whole record, static rows first and then by time. Subjects come by split, then by id."""
        if isinstance(subject_ids, pa.Array | pa.ChunkedArray):
            subject_ids = subject_ids.to_pylist()
        wanted = None if subject_ids is None else np.unique(np.fromiter(subject_ids, np.int64))
        for path in self.event_files:
            with pq.ParquetFile(path) as file:
                # A row group holds whole records, so it can be read, or passed over, by itself.
                for group in range(file.num_row_groups):
                    span = file.metadata.row_group(group).column(0).statistics
                    if wanted is None or wanted.searchsorted(span.min) < wanted.searchsorted(span.max, "right"):
                        yield from _split_records(file.read_row_group(group), wanted)

    def on_clock(self, time: datetime) -> datetime:
        """A time that a user gives, on the clock of this dataset's events. It is refused if that would be a guess."""
        clock = self.manifest.get("clock", {"time_zone": "UTC", "utc_offset": None})
        is_utc = clock["utc_offset"] is not None
        if time.tzinfo is None and is_utc:
            raise InputError(
                f"The times of {self.name} have a zone. Give {time} one too, such as +09:00, or Z for UTC."
            )
        if time.tzinfo is None:
            return time
        if not is_utc and not clock["time_zone"]:
            raise InputError(
                f"The times of {self.name} have no zone. Give the hospital's local time without one, or prepare the "
                "source with the setting time_zone."
            )
        return time.astimezone(UTC if is_utc else ZoneInfo(clock["time_zone"])).replace(tzinfo=None)

    def prediction_points(self, task: Task, at: datetime | None = None) -> pa.Table:
        """`subject_id, prediction_time` of the cases to ask `task` about, whether or not their outcome is known.

        Without `at`: every stay that has reached the task's prediction time, or, for a task with no anchor, the times
        in its label file or the rows of a wide table. With `at`: every patient who is in hospital at that time.
        """
        if at is None and task.anchor is None:
            has_own_times = task.name in self.tasks and task.name not in self.manifest.get("row_tasks", ())
            if "rows" in self.manifest.get("further_metadata", ()) and not has_own_times:
                return self._table("metadata/rows")
            if task.name not in self.tasks:
                raise InputError(
                    f"Task {task.name!r} has no fixed point in a stay, and {self.name} has no labels for it. "
                    "Give a time to ask at (--at), or prepare the data with a label file for it."
                )
            return self.labels(task).select(["subject_id", "prediction_time"])
        stays = self._table("metadata/stays", columns=["subject_id", "start", "end", "until", "died"])
        if at is not None:
            moment = pa.scalar(self.on_clock(at) if at.tzinfo else at, pa.timestamp("us"))
            times = pa.repeat(moment, len(stays))
            reached = pc.and_(pc.less_equal(stays["start"], times), pc.less_equal(times, stays["until"]))
        elif task.anchor == "admission":
            times = pc.add(stays["start"], timedelta(hours=task.hours))
            reached = pc.less_equal(times, stays["until"])
        else:
            times = pc.add(stays["end"], timedelta(hours=task.hours))
            reached = pc.and_(pc.is_valid(times), pc.invert(stays["died"]))
        return pa.table({"subject_id": stays["subject_id"], "prediction_time": times}).filter(reached)

    @cached_property
    def _text_ids(self) -> dict[int, str]:
        table = self._table("metadata/source_ids")
        return dict(zip(table["subject_id"].to_pylist(), table["source_id"].to_pylist(), strict=True))

    def subject_id(self, text: str | int) -> int:
        """The `subject_id` of the patient whom the source calls `text`."""
        text = re.sub(r"^(-?\d+)\.0+$", r"\1", str(text).strip())
        for subject_id, source_id in self._text_ids.items():
            if source_id == text:
                return subject_id
        if re.fullmatch(r"-?\d{1,19}", text) and int(text) in self.splits()["subject_id"].to_pylist():
            return int(text)
        raise InputError(f"{self.name} has no patient {text!r}.")

    def source_ids(self, subject_ids: Iterable[int]) -> list[str]:
        """The ids as the source writes them."""
        return [self._text_ids.get(subject_id, str(subject_id)) for subject_id in map(int, subject_ids)]


class HeldOutDataset(PreparedDataset):
    """A dataset in which every subject counts as held out, but for those that a model has `seen`, who train."""

    def __init__(self, path: Path | str, seen: Iterable[int] = ()) -> None:
        super().__init__(path)
        self._seen = pa.array(seen, pa.int64())

    def splits(self) -> pa.Table:
        subjects = super().splits()["subject_id"]
        splits = pc.if_else(pc.is_in(subjects, self._seen), "train", "held_out")
        return pa.table({"subject_id": subjects, "split": splits})

    def event_files_of(self, split: str) -> list[Path]:
        return self.event_files if _checked(split) == "held_out" else []


def _checked(split: str) -> str:
    if split not in SPLITS:
        raise InputError(f"There is no split {split!r}. The splits are {', '.join(SPLITS)}.")
    return split


def _split_records(events: pa.Table, wanted: np.ndarray | None) -> Iterator[tuple[int, pa.Table]]:
    subjects, starts, counts = np.unique(events["subject_id"].to_numpy(), return_index=True, return_counts=True)
    chosen = np.ones(len(subjects), bool) if wanted is None else np.isin(subjects, wanted)
    for subject, start, count in zip(subjects[chosen].tolist(), starts[chosen], counts[chosen], strict=True):
        yield subject, events.slice(start, count)
