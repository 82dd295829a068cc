"""The file in which a user reviews how a source's codes are read, and which the commands take back."""

import csv
from collections.abc import Container, Iterable, Iterator
from pathlib import Path

import pyarrow as pa

from ..errors import InputError
from ..models.ehr_vocabulary import EhrVocabulary
from .case_files import write_case_file
from .description_matching import Match

_TEXT = ("use", "match", "match_description", "status", "doubt", "alternatives")
SCHEMA = pa.schema(
    [("code", pa.string()), ("description", pa.string()), ("events", pa.int64())]
    + [(name, pa.string()) for name in _TEXT]
    + [("similarity", pa.float64())]
)
ORDER = ("doubtful", "likely", "none", "reviewed", "same")
ANSWERS = {"yes": True, "y": True, "true": True, "no": False, "n": False, "false": False, "": False}


def check_match_file(out: Path) -> None:
    if out.suffix.lower() != ".csv":
        raise InputError("The name of a file of matches must end in .csv.")
    if out.exists():
        raise InputError(f"{out} exists, and may hold your corrections. Give another name.")


def write_matches(
    out: Path, matches: Iterable[Match], sources: Iterable[tuple[str, str, int]], vocabulary: EhrVocabulary
) -> None:
    """What needs a decision comes first, the commonest first. `sources` gives codes, descriptions and events."""
    names = {concept.code: concept.name for concept in reversed(vocabulary.concepts)}
    described = {code: (name, events) for code, name, events in sources}
    rows = [
        {
            "code": match.code,
            "description": described[match.code][0],
            "events": described[match.code][1],
            "use": "yes" if match.is_used else "no",
            "match": match.known,
            "match_description": names.get(match.known or ""),
            "status": match.status,
            "doubt": match.doubt,
            "alternatives": "; ".join(f"{code} ({names[code]})" for code in match.alternatives),
            "similarity": match.similarity,
        }
        for match in sorted(matches, key=lambda match: (ORDER.index(match.status), -described[match.code][1]))
    ]
    write_case_file(out, SCHEMA, iter([pa.Table.from_pylist(rows, SCHEMA)]))


def read_matches(file: Path, known: Container[str]) -> dict[str, str | None]:
    """Each code of the file with the `known` code that it is read as, or with None if it is not to be matched."""
    decided: dict[str, str | None] = {}
    for line, code, use, match in _rows(file):
        if use.lower() not in ANSWERS:
            raise InputError(f"Line {line} of {file}: `use` is yes or no, and not {use!r}.")
        chosen = match if ANSWERS[use.lower()] else None
        if chosen is not None and chosen not in known:
            raise InputError(f"Line {line} of {file}: the model knows no code {chosen!r}.")
        if decided.setdefault(code, chosen) != chosen:
            raise InputError(f"Line {line} of {file} decides {code!r} differently from an earlier line.")
    return decided


def _rows(file: Path) -> Iterator[tuple[int, str, str, str]]:
    """A spreadsheet may have saved the file with a byte order mark, another encoding or another delimiter."""
    try:
        lines = file.read_text(encoding="utf-8-sig", errors="replace").splitlines(keepends=True) or [""]
        reader = csv.DictReader(lines, delimiter=max(",;\t", key=lines[0].count))
        if lacking := {"code", "use", "match"} - set(reader.fieldnames or ()):
            raise InputError(f"{file} has no column `{min(lacking)}`. `gloc match` writes such a file.")
        for row in reader:
            code, use, match = (_unquoted((row[name] or "").strip()) for name in ("code", "use", "match"))
            if code:
                yield reader.line_num, code, use, match
    except (OSError, csv.Error) as error:
        raise InputError(f"The matches in {file} cannot be read: {error}") from None


def _unquoted(cell: str) -> str:
    """Without the quote that keeps a spreadsheet from running it."""
    return cell[1:] if cell.startswith(("'=", "'+", "'-", "'@")) else cell
