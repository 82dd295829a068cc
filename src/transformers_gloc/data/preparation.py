"""`prepare`: all or nothing, and never a change to the source."""

import hashlib
import json
import re
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import duckdb

from .. import __version__
from ..errors import InputError
from ..folders import replacing_whole
from .dataset import FORMAT_VERSION, MANIFEST, PreparedDataset, is_prepared
from .etl.conversion import convert, extend
from .io.database import Database
from .io.files import walk
from .settings import DataSettings

_OWN_FILE = (
    r"audit\.json|data/(train|tuning|held_out)/\d+\.parquet"
    r"|metadata/((gloc|dataset)\.json|(codes|subject_splits|stays|source_ids)\.parquet)"
)


def prepare(source: Path | str, out: Path | str, settings: DataSettings | None = None) -> PreparedDataset:
    """Turn `source`, raw or already prepared, into the dataset `out`. An earlier dataset there is replaced."""
    source, out, settings = Path(source).resolve(), Path(out).resolve(), settings or DataSettings()
    for path in _inputs(source, settings):
        if out.is_relative_to(path) or path.is_relative_to(out):
            raise InputError(f"The output {out} and the input {path} overlap. Give an output folder elsewhere.")
    try:
        with replacing_whole(out, MANIFEST, _own_files(out)) as draft, closing(Database(draft.parent, settings)) as db:
            if is_prepared(source):
                extend(db, PreparedDataset(source), draft)
            else:
                convert(db, source, draft)
    except duckdb.OutOfMemoryException as error:
        raise InputError(
            f"Preparing {source} needs more than {settings.memory_gb:g} GB of memory, or more disk beside {out}. "
            "Raise memory_gb, or free some disk."
        ) from error
    except (OSError, duckdb.IOException) as error:
        raise InputError(f"{out} could not be written: {error}") from error
    except RuntimeError as error:
        if str(error) == "Query interrupted":  # As DuckDB reports Ctrl-C.
            raise KeyboardInterrupt from None
        raise
    return PreparedDataset(out)


def source_fingerprint(source: Path | str, settings: DataSettings | None = None) -> str:
    """A digest that changes when `prepare` could give another result. It reads no file's contents."""
    settings = settings or DataSettings()
    files = []
    for path in _inputs(Path(source).resolve(), settings):
        for file in walk(path) if path.is_dir() else [path]:
            if file.exists():
                status = file.stat()
                files.append((str(file.relative_to(path.parent)), status.st_size, status.st_mtime_ns))
    chosen = settings.model_dump(mode="json", exclude={"memory_gb", "vocabulary", "notes", "labels"})
    content = [__version__, FORMAT_VERSION, files, chosen, list(settings.labels)]
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _own_files(out: Path) -> Callable[[str], bool]:
    """Tells the files of an earlier dataset in `out` from any that the user has put there."""
    try:
        labels = [f"labels/{task['name']}.parquet" for task in json.loads((out / MANIFEST).read_bytes())["tasks"]]
    except (OSError, ValueError, KeyError, TypeError):  # No earlier dataset, or a damaged one.
        labels = [f"labels/{file.name}" for file in out.glob("labels/*.parquet")]
    return lambda name: name in labels or bool(re.fullmatch(_OWN_FILE, name))


def _inputs(source: Path, settings: DataSettings) -> list[Path]:
    paths = [path for path in (source, settings.vocabulary, settings.notes, *settings.labels.values()) if path]
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist.")
    return [path.resolve() for path in paths]
