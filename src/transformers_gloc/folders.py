"""Output folders: one that another program wrote is never overwritten."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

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
