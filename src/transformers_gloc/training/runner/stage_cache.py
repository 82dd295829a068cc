"""A stage's folder, which is made anew only when what it was made from has changed.

A stage works in `<folder>.partial`, where a killed run finds its checkpoints, and takes the place of its folder only
when it is done. So a wrong setting loses nothing that was finished.
"""

import hashlib
import json
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ... import __version__
from ...distributed import on_main
from ...folders import move, remove, write_text
from ...progress import say
from ..trainers.loop import WEIGHTS_FILE

STAMP_FILE = "stage.json"


def update_stage(folder: Path, inputs: list[Any], work: Callable[[Path], object], is_damaged: bool = False) -> None:
    """Unless `folder` was made from `inputs`, every process does `work` in a draft, which then takes its place."""
    key = hashlib.sha256(json.dumps([__version__, *inputs], sort_keys=True).encode()).hexdigest()
    partial, start = folder.with_suffix(".partial"), time.monotonic()
    if _begin(folder, partial, key, is_damaged):
        work(partial)
        _finish(folder, partial, finished_stamp(key, start))


@on_main
def _begin(folder: Path, partial: Path, key: str, is_damaged: bool) -> bool:
    is_stale = announce(folder, key, is_damaged)
    if is_stale and read_stamp(partial).get("key") != key:
        remove(partial)
        write_stamp(partial, {"key": key})
    return is_stale


@on_main
def _finish(folder: Path, partial: Path, stamp: dict[str, Any]) -> None:
    write_stamp(partial, stamp)
    move(partial, folder)
    for weights in list(folder.rglob(WEIGHTS_FILE)):
        weights.unlink()


def announce(folder: Path, key: str, is_damaged: bool) -> bool:
    """Print the stage's name, and return whether it has to run."""
    is_stale = is_damaged or read_stamp(folder).get("key") != key
    say(folder.name if is_stale else f"{folder.name}: up to date", "bold" if is_stale else "dim")
    return is_stale


def finished_stamp(key: str, start: float) -> dict[str, Any]:
    """The id is new each time, so every stage that read an earlier output is stale, even under the same settings."""
    return {"key": key, "id": uuid.uuid4().hex, "seconds": round(time.monotonic() - start, 1)}


def read_stamp(folder: Path) -> dict[str, Any]:
    file = folder / STAMP_FILE
    return json.loads(file.read_text()) if file.exists() else {}


def write_stamp(folder: Path, stamp: dict[str, Any]) -> None:
    write_text(folder / STAMP_FILE, json.dumps(stamp))
