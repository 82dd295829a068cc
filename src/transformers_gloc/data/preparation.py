"""`prepare` turns a source into a dataset. It writes all of it or nothing, and never changes the source."""

import hashlib
import json
import re
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
from pydantic import ValidationError

from .. import __version__
from ..errors import InputError
from ..folders import replacing_whole
from .dataset import FORMAT_VERSION, MANIFEST, PreparedDataset, is_prepared
from .etl.conversion import convert, extend
from .io.database import Database
from .readers.mapping import outputs
from .settings import DataSettings
from .sources import Source, as_files, as_source, describe, digest

_OWN_FILE = (
    r"audit\.json|data/(train|tuning|held_out)/\d+\.parquet"
    r"|metadata/((gloc|dataset)\.json|(codes|subject_splits|stays|source_ids|durations|patients|rows)\.parquet)"
)
_FILE_SETTINGS = ("vocabulary", "notes", "mapping", "splits")
_RAW_SETTINGS = ("id_column", "target", "time_column", "split_column", "mapping", "splits")


def prepare(source: Any, out: Path | str, settings: DataSettings | None = None, **options: Any) -> PreparedDataset:
    """Turn hospital records into a MEDS dataset, with labels, splits and an audit.

    Args:
        source: The path of a folder, a table, a zip, or a SQLite or DuckDB file; a `postgresql://` URL; a data frame;
            or a dataset that is already prepared, which is copied with any further tasks.
        out: The dataset's folder. An earlier dataset there is replaced.
        settings: How to read the source.
        **options: Fields of `DataSettings`, which override those of `settings`.

    Returns:
        The dataset in `out`.

    Raises:
        InputError: If the source or a setting is wrong. `out` is then left as it was.

    Example:
        >>> dataset = prepare(frame, "prepared", id_column="patient", target="died", duration="months:months")
        >>> dataset.labels("died", "train")
    """
    source, out, settings = as_source(source), Path(out).resolve(), _with_options(settings, options)
    for path in _existing([source, *_other_inputs(settings).values()]):
        if out.is_relative_to(path) or path.is_relative_to(out):
            raise InputError(f"The output {out} and the input {path} overlap. Give an output folder elsewhere.")
    if is_prepared(source) and (given := [key for key in _RAW_SETTINGS if getattr(settings, key)]):
        raise InputError(f"{source} is already prepared. To set {given[0]}, give its raw source.")
    try:
        with replacing_whole(out, MANIFEST, _own_files(out)) as draft, closing(Database(draft.parent, settings)) as db:
            if isinstance(source, Path) and is_prepared(source):
                extend(db, PreparedDataset(source), draft)
            else:
                with as_files(source, db.scratch, settings) as files:
                    convert(db, files, draft)
                outputs.finish(db, draft)
    except duckdb.OutOfMemoryException as error:
        raise InputError(
            f"Preparing {describe(source)} needs more than {settings.memory_gb:g} GB of memory, or more disk beside "
            f"{out}. Raise memory_gb, or free some disk."
        ) from error
    except (OSError, duckdb.IOException) as error:
        raise InputError(f"{out} could not be written: {error}") from error
    except RuntimeError as error:
        if str(error) == "Query interrupted":  # As DuckDB reports Ctrl-C.
            raise KeyboardInterrupt from None
        raise
    return PreparedDataset(out)


def source_fingerprint(source: Any, settings: DataSettings | None = None) -> str:
    """A digest that changes when `prepare` could give another result.

    It follows the content of every input, and not the folder that it lies in or the time at which it was written.
    """
    source, settings = as_source(source), settings or DataSettings()
    others = _other_inputs(settings)
    _existing([source, *others.values()])
    name = None if isinstance(source, pa.Table) else source.name  # The dataset is named after it.
    inputs = [name, digest(source, settings), {key: digest(path, settings) for key, path in others.items()}]
    chosen = settings.model_dump(mode="json", exclude={"memory_gb", "labels", *_FILE_SETTINGS})
    content = [__version__, FORMAT_VERSION, inputs, chosen]
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _with_options(settings: DataSettings | None, options: dict[str, Any]) -> DataSettings:
    try:
        return DataSettings(**dict(settings or {}) | options)
    except ValidationError as error:
        problems = "".join(f"\n  {'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        raise InputError(f"The settings are wrong:{problems}") from None


def _own_files(out: Path) -> Callable[[str], bool]:
    """Tells the files of an earlier dataset in `out` from any that the user has put there."""
    try:
        labels = [f"labels/{task['name']}.parquet" for task in json.loads((out / MANIFEST).read_bytes())["tasks"]]
    except (OSError, ValueError, KeyError, TypeError):  # No earlier dataset, or a damaged one.
        labels = [f"labels/{file.name}" for file in out.glob("labels/*.parquet")]
    return lambda name: name in labels or bool(re.fullmatch(_OWN_FILE, name))


def _other_inputs(settings: DataSettings) -> dict[str, Path]:
    """The files and folders that the settings name."""
    named = {key: getattr(settings, key) for key in _FILE_SETTINGS}
    named |= {f"labels.{task}": path for task, path in settings.labels.items()}
    return {key: path.resolve() for key, path in named.items() if path}


def _existing(inputs: list[Source]) -> list[Path]:
    paths = [path for path in inputs if isinstance(path, Path)]
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist.")
    return paths
