"""Output folders: one that another program wrote is never overwritten."""

from pathlib import Path

from .errors import InputError


def require_ours(folder: Path, marker: str) -> None:
    """Refuse `folder` unless it is missing, empty, or holds `marker`, a file that only this kind of output has."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give a new or empty folder for the output.")
    if folder.is_dir() and any(folder.iterdir()) and not (folder / marker).is_file():
        raise InputError(f"{folder} holds files that this command did not write. Give a new or empty folder.")
