"""Finding the tables that a mapping names."""

from collections.abc import Collection
from pathlib import Path

from ...io.files import find_tables, table_name, walk
from ...io.workbooks import is_workbook


def table_files(source: Path) -> list[Path]:
    """The files in `source` that may hold a table, workbooks included."""
    return [file for file in (walk(source) if source.is_dir() else [source]) if table_name(file) or is_workbook(file)]


def locate(source: Path, names: Collection[str]) -> dict[str, list[Path]]:
    """The files of each named table, which are none if the source lacks it. A name may also be a path in the source."""
    every = table_files(source)
    if len(every) == 1 and len(set(names)) == 1:
        return dict.fromkeys(names, every)
    found = find_tables(source, [name.lower() for name in names]) if source.is_dir() else {}

    def named(name: str) -> list[Path]:
        return [
            file for file in every if file == source / name or is_workbook(file) and file.stem.lower() == name.lower()
        ]

    return {name: found.get(name.lower()) or named(name) for name in names}
