"""The code table: one spelling, a type and a readable description for every code."""

import re
from collections import defaultdict
from collections.abc import Iterable
from textwrap import shorten

import pyarrow as pa

from .. import icd
from ..extract import ADMISSION, BIRTH, DEATH, DISCHARGE, FEMALE, MALE
from ..io.database import Database
from ..spelling import canonical_code

_MAX_DESCRIPTION = 120
_MILESTONES = {
    BIRTH: ("Birth", "demographic"),
    FEMALE: ("Female", "demographic"),
    MALE: ("Male", "demographic"),
    ADMISSION: ("Hospital admission", "visit"),
    DISCHARGE: ("Hospital discharge", "visit"),
    DEATH: ("Death", "observation"),
}
# Events of one moment are ordered by code, except that a stay's own events lie between its admission and discharge.
_ORDER = {BIRTH: -2, ADMISSION: -1, DISCHARGE: 1, DEATH: 2}
CODE_SCHEMA = pa.schema(
    [
        ("code", pa.string()),
        ("description", pa.string()),
        ("parent_codes", pa.list_(pa.string())),
        ("type", pa.string()),
    ]
)


def is_listed(code: str, listed: Iterable[str]) -> bool:
    """Whether a setting's list names `code` in any spelling. `LAB//1` also names `LAB//1//unit`."""
    return any(f"{canonical_code(code)}//".startswith(f"{canonical_code(name)}//") for name in listed)


def from_code(code: str) -> str:
    """A description made from the code itself: `Transfer to: ED, Emergency Department`."""
    head, *rest = [part.strip() for part in re.split(r"//", code) if part.strip() not in ("", "UNK")] or [code]
    if not rest and "/" in head and " " not in head:
        return head.replace("/", " ", 1)
    head = head.replace("_", " ")
    head = head.capitalize() if head.isupper() and (len(head) > 4 or head in ("LAB", "DRUG", "RACE")) else head
    head = re.sub(r"^(Icu|Ed)\b", lambda match: match[0].upper(), head)
    return f"{head}: {', '.join(rest)}" if rest else head


def tidy(description: str) -> str:
    """One short line. LOINC's property, as in `Sodium [Moles/volume] in Serum`, is left to the unit."""
    text = re.sub(r" \[(?:[^\]]*/[^\]]*|Presence|Ratio|Entitic \w+|Partial pressure)\]", "", description)
    text = " ".join("".join(char if char.isprintable() else " " for char in text).split())
    if len(text) <= _MAX_DESCRIPTION:
        return text
    short = shorten(text, _MAX_DESCRIPTION, placeholder="")
    return short.rstrip(",;: ") or text[:_MAX_DESCRIPTION]


def tell_apart(descriptions: dict[str, str]) -> dict[str, str]:
    """Where codes share a description, add the first part in which the codes differ, or else a number."""
    namesakes: dict[str, list[str]] = defaultdict(list)
    for code, text in descriptions.items():
        namesakes[text.casefold()].append(code)
    distinct = dict(descriptions)
    for codes in (codes for codes in namesakes.values() if len(codes) > 1):
        parts = zip(*(re.split("//" if "//" in code else "/", code) for code in codes), strict=False)
        telling = (part for part in parts if len({p.casefold() for p in part if 0 < len(p) <= 12}) == len(codes))
        marks = next(telling, ("", *map(str, range(2, len(codes) + 1))))
        for code, mark in zip(codes, marks, strict=True):
            if mark and code not in _MILESTONES:
                distinct[code] += f" ({tidy(mark)})"
    return distinct


def build_codes(db: Database) -> pa.Table:
    """Create `codes` and `numbered_census`, and return the code table, whose row numbers are the `code_number`s."""
    found = db.rows("""
        SELECT code, CAST(min(type) AS VARCHAR), min(one_line(description)),
               list_sort(list_distinct(flatten(list(parent_codes))))
        FROM census LEFT JOIN dictionary USING (code) GROUP BY code ORDER BY code
    """)
    spelled = {code: icd.canonical(code) for code, *_ in found}
    described = {code: description for code, (description, _) in _MILESTONES.items()}
    types = {code: kind for code, (_, kind) in _MILESTONES.items()}
    parents: dict[str, set[str]] = {code: set() for code in _MILESTONES}
    for source_code, kind, description, parent_codes in found:
        code = spelled[source_code]
        types.setdefault(code, kind)
        parents.setdefault(code, set()).update({icd.canonical(parent) for parent in parent_codes or []} - {code})
        if description:
            described.setdefault(code, description)
    codes = sorted(types, key=lambda code: (_ORDER.get(code, 0), code))
    texts = tell_apart(
        {code: tidy(described.get(code) or icd.title(code) or from_code(code)) or code for code in codes}
    )
    table = pa.table(
        [codes, [texts[code] for code in codes], [sorted(parents[code]) for code in codes], [types[c] for c in codes]],
        schema=CODE_SCHEMA,
    )
    db.store("codes", pa.table({"code": table["code"], "code_number": pa.array(range(len(codes)), pa.int32())}))
    names = pa.schema([("spelling", pa.string()), ("code", pa.string())])
    db.store("spellings", pa.table([list(spelled), list(spelled.values())], schema=names))
    db.run("""
        CREATE TABLE numbered_census AS
        SELECT source_table, census.code, code_number, dates, never_timed
        FROM census JOIN spellings ON spelling = census.code JOIN codes ON codes.code = spellings.code
    """)
    return table
