"""The PhysioNet/CinC Challenge 2019: a file for each ICU stay, with a row for each hour.

The files are joined into two tables, `stays` and `hours`, which the shipped mapping `physionet2019.yaml` reads.
"""

import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from ...errors import InputError
from .. import provenance
from ..etl.labels import LONG_STAY, MORTALITY, READMISSION
from ..extract import Extract
from ..io.files import walk
from .mapping import read_mapping
from .mapping.language import SHIPPED, load_mapping

LAYOUT = "training_setA and training_setB or either one, as folders or archives of files such as p000001.psv"
MAPPING = SHIPPED / "physionet2019.yaml"
_RECORD = re.compile(r"(?i)p0*(\d+)\.psv")
_ARCHIVE = re.compile(r"(?i)training_set[a-z]\.(tar\.gz|tgz|zip)")


def _inputs(source: Path) -> Iterator[Path]:
    files = walk(source) if source.is_dir() else [source]
    return (file for file in files if _RECORD.fullmatch(file.name) or _ARCHIVE.fullmatch(file.name))


def recognises(source: Path) -> bool:
    return any(_inputs(source))


def _members(path: Path) -> Iterator[tuple[str, bytes]]:
    try:
        if _RECORD.fullmatch(path.name):
            yield path.name, path.read_bytes()
        elif path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as zipped:
                yield from ((Path(name).name, zipped.read(name)) for name in zipped.namelist())
        else:
            with tarfile.open(path) as archive:
                for member in archive:
                    if member.isfile() and (content := archive.extractfile(member)):
                        yield member.name.rpartition("/")[2], content.read()
    except (OSError, EOFError, tarfile.TarError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {error}") from error


def _join(source: Path, stays: Path, hours: Path, extract: Extract) -> None:
    """Write all rows to `hours` and each file's first row to `stays`, with the file's number as `subject_id`."""
    first_header = None
    seen: dict[bytes, int] = {}
    with stays.open("wb") as stays_file, hours.open("wb") as hours_file:
        for path in _inputs(source):
            extract.files_read.add(path)
            for name, content in _members(path):
                if not (match := _RECORD.fullmatch(name)):
                    continue
                lines = content.removeprefix(b"\xef\xbb\xbf").replace(b"NaN", b"").replace(b" ", b"").split()
                number, checksum = match[1].encode(), zlib.crc32(content)
                if number in seen and seen[number] != checksum:
                    raise InputError(f"{source} holds two different files named {name}. Keep one of them.")
                if number in seen or len(lines) < 2:  # An archive may lie beside its unpacked copy.
                    continue
                seen[number] = checksum
                if first_header is None:
                    if b"iculos" not in lines[0].lower().split(b"|"):
                        raise InputError(f"{name} in {source} does not begin with the challenge's header, HR|O2Sat|...")
                    first_header = lines[0]
                    for file in (stays_file, hours_file):
                        file.write(b"subject_id|" + first_header)
                width = first_header.count(b"|")
                if lines[0].lower() != first_header.lower() or content.count(b"|") != width * len(lines):
                    raise InputError(f"{name} in {source} does not have the columns of the other files on every row.")
                new_row = b"\n" + number + b"|"
                stays_file.write(new_row + lines[1])
                hours_file.write(new_row + new_row.join(lines[1:]))
    if not seen:
        raise InputError(f"{source} holds no records, which are files such as p000001.psv.")


def read(source: Path, extract: Extract) -> None:
    stays, hours = extract.db.scratch / "stays.psv", extract.db.scratch / "hours.psv"
    _join(source, stays, hours, extract)
    read_mapping(load_mapping(MAPPING), {"stays": [stays], "hours": [hours]}, extract, settled=True)
    extract.origin = provenance.PHYSIONET_2019
    for task in (MORTALITY, LONG_STAY, READMISSION):
        extract.skipped_tasks[task.name] = "the source does not say how or when a stay ended"
