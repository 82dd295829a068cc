"""Finding a source's tables."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from ...errors import InputError

_TABLE_FILE = re.compile(r"(.+?)\.(?:(?:csv|tsv|psv|txt)(?:\.gz|\.zst)?|parquet|pq)", re.IGNORECASE)
_MAX_DEPTH = 5
_MAX_FILES = 200_000


def walk(folder: Path) -> Iterator[Path]:
    """The files under `folder` in name order, without hidden files and the markers that Spark and others leave."""
    count = 0
    for root, folders, files in os.walk(folder, followlinks=True):
        deep = len(Path(root).relative_to(folder).parts) >= _MAX_DEPTH
        folders[:] = [] if deep else sorted(name for name in folders if not name.startswith((".", "_")))
        count += len(files)
        if count > _MAX_FILES:
            raise InputError(f"{folder} holds more than {_MAX_FILES:,} files. Give the folder of the records alone.")
        yield from (Path(root, name) for name in sorted(files) if not name.startswith((".", "_", "~$")))


def table_name(file: Path) -> str | None:
    """`person` for `PERSON.csv.gz`; None for a file that is not a table."""
    match = _TABLE_FILE.fullmatch(file.name)
    return match[1].lower() if match else None


def is_parquet(file: Path) -> bool:
    return file.suffix.lower() in (".parquet", ".pq")


def find_tables(folder: Path, names: Collection[str]) -> dict[str, list[Path]]:
    """The files of each table in `names` that `folder` holds, as one file, numbered files or a folder of parts."""
    longest_first = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    pattern = re.compile(rf"(?:\d\w?_|cdm[_.]|omop[_.])??({longest_first})(?:[_.-](?:part[_-]?)?\d+)*")
    found: dict[str, list[Path]] = defaultdict(list)
    homes: dict[str, set[Path]] = defaultdict(set)
    for file in walk(folder):
        if (stem := table_name(file)) is None:
            continue
        # The nearest name wins: the file's own, then those of the folders that hold it.
        for place in [file, *file.parents][: len(file.relative_to(folder).parts)]:
            if match := pattern.fullmatch(stem if place == file else place.name.lower().removesuffix(".parquet")):
                found[match[1]].append(file)
                homes[match[1]].add(place.parent)
                break
    for name, files in found.items():
        if len(homes[name]) > 1:
            first, second = sorted(homes[name])[:2]
            raise InputError(f"Table {name} is in both {first} and {second}. Give a folder that holds it once.")
        found[name] = without_copies(files)
    return dict(found)


def without_copies(files: list[Path]) -> list[Path]:
    """`files`, less an archive that lies beside its unpacked copy. Other namesakes may differ, and are refused."""
    unpacked = {file.with_name(file.name + ending) for file in files for ending in (".gz", ".zst")}
    kept: dict[tuple[Path, str | None], Path] = {}
    for file in files:
        if file not in unpacked and (other := kept.setdefault((file.parent, table_name(file)), file)) != file:
            raise InputError(f"{other} and {file.name} are two copies of one table. Keep one of them.")
    return list(kept.values())
