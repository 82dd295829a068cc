"""Claiming the folder that a long command works in."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from ..errors import InputError
from ..folders import require_ours


@contextmanager
def claimed(out: Path, marker: str) -> Iterator[None]:
    """Mark `out` as ours, unless it is someone else's folder, and keep other processes out of it meanwhile."""
    require_ours(out, marker)
    out.mkdir(parents=True, exist_ok=True)
    (out / marker).touch()
    try:
        with FileLock(out / "stages" / ".lock", timeout=0):
            yield
    except Timeout:
        raise InputError(f"Another process is running in {out}. Wait for it, or give another folder.") from None
