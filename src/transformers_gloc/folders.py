"""Output folders: one that another program wrote is never overwritten."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock, Timeout

from .errors import InputError


def require_ours(folder: Path, marker: str) -> None:
    """Refuse `folder` unless it is missing, empty, or holds `marker`, a file that only this kind of output has."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give a new or empty folder for the output.")
    if folder.is_dir() and any(folder.iterdir()) and not (folder / marker).is_file():
        raise InputError(f"{folder} holds files that this command did not write. Give a new or empty folder.")


@contextmanager
def replacing(folder: Path, marker: str) -> Iterator[Path]:
    """A draft folder whose entries move into `folder` once it is whole. Files that the user added there stay."""
    require_ours(folder, marker)
    folder.resolve().parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".gloc-", dir=folder.resolve().parent) as scratch:
        (draft := Path(scratch) / "draft").mkdir()
        yield draft
        folder.mkdir(exist_ok=True)
        (folder / marker).touch()
        for entry in list(draft.iterdir()):
            if (folder / entry.name).is_dir():
                (folder / entry.name).rename(Path(scratch) / f"old-{entry.name}")
            entry.replace(folder / entry.name)


@contextmanager
def replacing_whole(folder: Path, marker: str, is_ours: Callable[[str], bool]) -> Iterator[Path]:
    """A draft that takes the place of `folder` in one step, so `is_ours` must accept the name of every file there.

    The draft's parent is private scratch space on the same file system. What a killed run left in it is cleared.
    """
    require_ours(folder, marker)
    for name in sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if not file.is_dir()):
        if Path(name).name != ".DS_Store" and not is_ours(name):
            raise InputError(f"{folder} holds {name}, which this command did not write. Move it, or give a new folder.")
    folder = folder.resolve()
    root = folder.with_name(f".{folder.name}.preparing")
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        lock = FileLock(root / "lock", timeout=0).acquire()
    except Timeout:
        raise InputError(f"Another process is writing {folder}.") from None
    draft, replaced = root / "work" / "draft", root / "work" / "replaced"
    with lock:
        try:
            shutil.rmtree(root / "work", ignore_errors=True)
            draft.mkdir(parents=True)
            yield draft
            if folder.exists():
                folder.rename(replaced)
            draft.rename(folder)
        finally:
            if not folder.exists() and replaced.exists():
                replaced.rename(folder)
            shutil.rmtree(root, ignore_errors=True)
