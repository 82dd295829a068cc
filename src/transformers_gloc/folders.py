"""Writing files and folders: an output appears whole, and never replaces what another program wrote."""

import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from .errors import InputError

#: How the system, and torch's writer of checkpoints, word a write that found no room.
_FULL_DISK = re.compile(r"No space left|quota exceeded|PytorchStreamWriter failed|inline_container.*unexpected pos")


def require_ours(folder: Path, marker: str) -> None:
    """Refuse `folder` unless it is missing, empty, or holds `marker`, a file that only this kind of output has."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give a new or empty folder for the output.")
    if folder.is_dir() and any(folder.iterdir()) and not (folder / marker).is_file():
        raise InputError(f"{folder} holds files that this command did not write. Give a new or empty folder.")


@contextmanager
def locked(lock_file: Path, output: Path) -> Iterator[None]:
    """Keep other processes out of `output`. The lock ends with its process, however that ends."""
    try:
        lock = FileLock(lock_file, timeout=0).acquire()
    except Timeout:
        raise InputError(f"Another process is writing {output}. Wait for it, or give another folder.") from None
    with lock:
        yield


@contextmanager
def reporting_full_disk(folder: Path) -> Iterator[None]:
    """Turn the errors that libraries raise when the disk is full, each in its own way, into one message."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if _FULL_DISK.search(f"{error} {error.__context__}") or (
            folder.is_dir() and not shutil.disk_usage(folder).free
        ):
            raise InputError(
                f"The disk that holds {folder} is full. Free some space and run the command again. "
                "Nothing that was finished is lost."
            ) from error
        raise


@contextmanager
def scratch_folder(parent: Path, name: str | None = None) -> Iterator[Path]:
    """A private folder in `parent` that is removed at the end. Those that killed processes left there are too.

    Only one process at a time can have the scratch folder for the output called `name`.
    """
    root = parent / f".{name or f'gloc-{uuid.uuid4().hex[:8]}'}.preparing"
    with reporting_full_disk(parent):
        parent.mkdir(parents=True, exist_ok=True)
        for work in list(parent.glob(".*.preparing/work")):
            with suppress(InputError, OSError), locked(work.with_name("lock"), parent):
                _remove_scratch(work.parent)
        root.mkdir(mode=0o700, exist_ok=True)
    with locked(root / "lock", parent / (name or "")):
        try:
            with reporting_full_disk(parent):
                (root / "work").mkdir(exist_ok=True)
                yield root / "work"
        finally:
            _remove_scratch(root)


def _remove_scratch(root: Path) -> None:
    """An output that had been moved aside for a successor that never arrived is put back first."""
    output, replaced = root.with_name(root.stem[1:]), root / "work" / "replaced"
    if replaced.exists() and not output.exists():
        replaced.rename(output)
    shutil.rmtree(root, ignore_errors=True)


@contextmanager
def writing(file: Path) -> Iterator[Path]:
    """A path to write to, which takes the place of `file` in one step once the block has ended without an error."""
    with scratch_folder(file.parent) as scratch:
        yield (draft := scratch / f"draft{file.suffix}")
        draft.replace(file)


def write_text(file: Path, text: str) -> None:
    with writing(file) as draft:
        draft.write_text(text, encoding="utf-8")


def move(source: Path, target: Path) -> None:
    """Put a file or a folder in the place of `target`, which is kept if that is interrupted."""
    if not target.is_dir():
        source.replace(target)
        return
    with scratch_folder(target.parent, target.name) as scratch:
        target.rename(scratch / "replaced")
        source.rename(target)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def replacing(folder: Path, marker: str) -> Iterator[Path]:
    """A draft folder whose entries move into `folder` once it is whole. Files that the user added there stay."""
    require_ours(folder, marker)
    with scratch_folder(folder.resolve().parent) as draft:
        yield draft
        folder.mkdir(exist_ok=True)
        (folder / marker).touch()
        for entry in list(draft.iterdir()):
            move(entry, folder / entry.name)


@contextmanager
def replacing_whole(folder: Path, marker: str, is_ours: Callable[[str], bool]) -> Iterator[Path]:
    """A draft that takes the place of `folder` in one step, so `is_ours` must accept the name of every file there.

    The draft's parent is private scratch space on the same file system.
    """
    require_ours(folder, marker)
    for name in sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if not file.is_dir()):
        if Path(name).name != ".DS_Store" and not is_ours(name):
            raise InputError(f"{folder} holds {name}, which this command did not write. Move it, or give a new folder.")
    folder = folder.resolve()
    with scratch_folder(folder.parent, folder.name) as scratch:
        (draft := scratch / "draft").mkdir()
        yield draft
        if folder.exists():
            folder.rename(scratch / "replaced")
        draft.rename(folder)
