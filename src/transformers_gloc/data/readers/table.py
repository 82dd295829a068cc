"""A plain table of events."""

from pathlib import Path

from ..extract import Extract
from ..io.files import table_name, walk, without_copies
from ..io.table_files import open_table
from .event_stream import COLUMNS, read_events

LAYOUT = "one CSV or Parquet file with subject_id, time and code, alone or as events.* in its folder"


def _files(source: Path) -> list[Path]:
    if source.is_file():
        return [source] if table_name(source) else []
    tables = [file for file in walk(source) if table_name(file) and file.suffix.lower() != ".txt"]
    named = [file for file in tables if table_name(file) == "events" and file.parent == source]
    if named or len({table_name(file) for file in tables}) == 1:
        return without_copies(named or tables)
    return []


def recognises(source: Path) -> bool:
    return bool(_files(source))


def read(source: Path, extract: Extract) -> None:
    files = _files(source)
    read_events(extract, files)
    known = {name for names in COLUMNS for name in names.split("|")}
    if (header := open_table(files[0], known)) and (
        others := [name for name in header.names if name not in known and name]
    ):
        extract.remarks[f"columns not read ({', '.join(others)})"] = len(others)
