"""Claiming the folder that a long command works in."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from ...distributed import on_main
from ...errors import InputError
from ...folders import require_ours


@contextmanager
def claimed(out: Path, marker: str) -> Iterator[None]:
    """Mark `out` as ours, unless it is someone else's folder, and keep other commands out of it meanwhile."""
    with ExitStack() as stack:
        _claim(out, marker, stack)
        yield


@on_main
def _claim(out: Path, marker: str, stack: ExitStack) -> None:
    require_ours(out, marker)
    out.mkdir(parents=True, exist_ok=True)
    (out / marker).touch()
    try:
        stack.enter_context(FileLock(out / "stages" / ".lock", timeout=0))
    except Timeout:
        raise InputError(f"Another process is running in {out}. Wait for it, or give another folder.") from None
