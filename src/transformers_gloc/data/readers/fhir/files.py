"""The resources in a source's files: NDJSON from a bulk export, bundles, or single resources."""

import gzip
import json
import unicodedata
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

from ....errors import InputError
from ...io.files import walk

Resource = dict[str, Any]

_ENDINGS = tuple(f".{kind}{packed}" for kind in ("ndjson", "jsonl", "json") for packed in ("", ".gz"))
_MAX_CHARACTERS = 1 << 29  # Of one bundle, which is parsed whole.


def json_files(source: Path) -> list[Path]:
    return [file for file in (walk(source) if source.is_dir() else [source]) if file.name.lower().endswith(_ENDINGS)]


def has_resources(source: Path) -> bool:
    """Whether one of the first JSON files begins as FHIR does."""
    for file in islice(json_files(source), 20):
        try:
            with _opened(file) as text:
                if '"resourceType"' in text.read(1 << 16):
                    return True
        except (OSError, EOFError, zlib.error, UnicodeDecodeError):
            return file == source or ".ndjson" in file.name.lower()  # Reading it will name the fault.
    return False


def resources(file: Path) -> Iterator[tuple[int, Resource, dict[str, str]]]:
    """Each resource with the line that it begins on, and the references that its bundle's `fullUrl`s stand for."""
    line = 1
    try:
        with _opened(file) as text:
            for line, document in _documents(file, text):
                yield from ((line, resource, links) for resource, links in _unbundled(document, {}))
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is not UTF-8 text, as FHIR requires.") from error
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{file} cannot be read: {error}") from error
    except (AttributeError, TypeError, RecursionError) as error:
        raise InputError(f"{file}, line {line}: the bundle is not shaped as in FHIR R4.") from error


def type_of(resource: Resource) -> str:
    """A resource's type, in letters alone. An export's manifest and log have none."""
    written = unicodedata.normalize("NFKC", str(resource.get("resourceType") or ""))
    return "".join(filter(str.isalpha, written)) or "JSON with no resourceType"


def _opened(file: Path) -> IO[str]:
    if file.suffix.lower() == ".gz":
        return gzip.open(file, "rt", encoding="utf-8-sig")
    return file.open(encoding="utf-8-sig")


def _documents(file: Path, text: IO[str]) -> Iterator[tuple[int, Any]]:
    """A document for each line or, if the first line is not a whole one, one for the file."""
    is_first = True
    for number, line in enumerate(iter(lambda: text.readline(_MAX_CHARACTERS + 1), ""), 1):
        if line.isspace():
            continue
        try:
            document = _parsed(file, number, line)
        except InputError:
            if not is_first:
                raise
            document = _parsed(file, number, line + text.read(_MAX_CHARACTERS))
        is_first = False
        yield number, document


def _parsed(file: Path, line: int, text: str) -> Any:
    if len(text) > _MAX_CHARACTERS:
        raise InputError(f"{file} holds a bundle of over 512 MB. Export the records as NDJSON, or in several bundles.")
    try:
        return json.loads(text.rstrip().removeprefix("\ufeff"))  # Files that were joined keep their byte order marks.
    except ValueError as error:
        place = line + getattr(error, "lineno", 1) - 1
        raise InputError(f"{file}, line {place}: this is not JSON. Is the file cut short?") from error


def _unbundled(document: Any, links: dict[str, str]) -> Iterator[tuple[Resource, dict[str, str]]]:
    if isinstance(document, list):
        for item in document:
            yield from _unbundled(item, links)
    elif isinstance(document, dict) and type_of(document).lower() == "bundle":
        entries = [entry for entry in document.get("entry") or () if entry.get("resource")]
        links = dict(links)
        for entry in entries:
            if url := entry.get("fullUrl"):
                resource = entry["resource"]
                resource.setdefault("id", url.replace(":", "/").rpartition("/")[2])
                links[url] = f"{type_of(resource)}/{resource['id']}"
        for entry in entries:
            yield from _unbundled(entry["resource"], links)
    elif isinstance(document, dict):
        yield document, links
