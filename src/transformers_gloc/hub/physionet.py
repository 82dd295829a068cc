"""A bundle to submit to PhysioNet as a project. It is written on this machine, and sent nowhere."""

import hashlib
from pathlib import Path
from tempfile import gettempdir

from ..errors import InputError
from ..folders import replacing_whole, scratch_folder
from .card import Access, project_description
from .checkpoint import Checkpoint
from .export import export, files_of
from .repos import Release

DESCRIPTION_FILE, CHECKSUMS_FILE = "PROJECT_DESCRIPTION.md", "SHA256SUMS.txt"


def write_bundle(checkpoint: Checkpoint, out: Path, dry_run: bool = False) -> Release:
    """Write the bundle into `out`. It replaces an earlier one, unless the user has added or edited a file there."""
    if out.resolve().is_relative_to(checkpoint.folder):
        raise InputError(f"{out} lies in the checkpoint. Give a folder elsewhere.")

    def is_unchanged(name: str) -> bool:
        listed = (out / CHECKSUMS_FILE).read_text(encoding="utf-8") if (out / CHECKSUMS_FILE).is_file() else ""
        return name == CHECKSUMS_FILE or _checksum_line(name, out / name) in listed

    place = scratch_folder(Path(gettempdir())) if dry_run else replacing_whole(out, DESCRIPTION_FILE, is_unchanged)
    with place as folder:
        export(checkpoint, folder, Access())
        (folder / DESCRIPTION_FILE).write_text(project_description(checkpoint), encoding="utf-8")
        lines = [_checksum_line(name, file) for name, file in files_of(folder).items()]
        (folder / CHECKSUMS_FILE).write_text("".join(lines), encoding="utf-8", newline="\n")
        return Release.of(folder, str(out))


def _checksum_line(name: str, file: Path) -> str:
    with file.open("rb") as stream:
        return f"{hashlib.file_digest(stream, 'sha256').hexdigest()}  {name}\n"
