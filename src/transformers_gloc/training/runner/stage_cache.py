"""A stage's folder, which is made anew only when what it was made from has changed.

A stage works in `<folder>.partial`, where a killed run finds its checkpoints, and takes the place of its folder only
when it is done. So a wrong setting loses nothing that was finished.
"""

import hashlib
import json
import shutil
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rich.console import Console

from ... import __version__
from ...distributed import on_main
from ..trainers.loop import WEIGHTS_FILE

STAMP_FILE = "stage.json"
console = Console(stderr=True, highlight=False, markup=False)


def update_stage(
    folder: Path,
    inputs: list[Any],
    work: Callable[[Path], object],
    publish: Callable[[Path], None] | None = None,
    is_damaged: bool = False,
) -> None:
    """Unless `folder` was made from `inputs`, every process does `work` in a draft, and the main one puts it in place.

    `publish` is given the finished draft first.
    """
    key = hashlib.sha256(json.dumps([__version__, *inputs], sort_keys=True).encode()).hexdigest()
    partial, start = folder.with_suffix(".partial"), time.monotonic()
    if _begin(folder, partial, key, is_damaged):
        work(partial)
        _finish(folder, partial, finished_stamp(key, start), publish)


@on_main
def _begin(folder: Path, partial: Path, key: str, is_damaged: bool) -> bool:
    is_stale = announce(folder, key, is_damaged)
    if is_stale and read_stamp(partial).get("key") != key:
        remove(partial)
        write_stamp(partial, {"key": key})
    return is_stale


@on_main
def _finish(folder: Path, partial: Path, stamp: dict[str, Any], publish: Callable[[Path], None] | None) -> None:
    (folder / STAMP_FILE).unlink(missing_ok=True)
    if publish:
        publish(partial)
    remove(folder)
    write_stamp(partial, stamp)
    partial.rename(folder)
    for weights in list(folder.rglob(WEIGHTS_FILE)):
        weights.unlink()


def announce(folder: Path, key: str, is_damaged: bool) -> bool:
    """Say, and tell, whether the stage has to run."""
    is_stale = is_damaged or read_stamp(folder).get("key") != key
    console.print(folder.name if is_stale else f"{folder.name}: up to date", style="bold" if is_stale else "dim")
    return is_stale


def finished_stamp(key: str, start: float) -> dict[str, Any]:
    """The id is new each time, so that all that read an earlier output is stale, even under the same settings."""
    return {"key": key, "id": uuid.uuid4().hex, "seconds": round(time.monotonic() - start, 1)}


def read_stamp(folder: Path) -> dict[str, Any]:
    file = folder / STAMP_FILE
    return json.loads(file.read_text()) if file.exists() else {}


def write_stamp(folder: Path, stamp: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "stage.part").write_text(json.dumps(stamp))
    (folder / "stage.part").replace(folder / STAMP_FILE)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
