"""The code table: one spelling, a type and a readable description for every code.

Reads `census`, `dictionary`, `spelled_subjects` and the names that readers offer from patients' rows. Makes
`row_names`, `shared_names`, `codes`, `spellings` and `numbered_census`.
"""

import re
from collections import defaultdict
from textwrap import shorten

import pyarrow as pa

from .. import icd
from ..aggregates import MIN_PATIENTS
from ..extract import Extract
from ..spelling import ADMISSION, BIRTH, DEATH, DISCHARGE, FEMALE, MALE, canonical_code, standard_icd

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


def _share_names(extract: Extract) -> None:
    """Create `shared_names`: for each code, the name that most patients' rows give it, if enough of them agree.

    A code of fewer patients than that never enters a checkpoint, so it may keep a name on which all of them agree.
    """
    rows = " UNION ALL ".join(extract.named_rows) or "SELECT '' AS subject, '' AS code, '' AS description WHERE false"
    extract.db.run(f"""
        CREATE TABLE row_names AS
        SELECT DISTINCT patient_id, code, one_line(description) AS description
        FROM (SELECT DISTINCT * FROM ({rows})) JOIN spelled_subjects USING (subject);
        CREATE TABLE shared_names AS
        WITH counted AS (
            SELECT code, description, count(*) AS patients FROM row_names WHERE description IS NOT NULL GROUP BY ALL
        ), sizes AS (SELECT code, count(DISTINCT patient_id) AS with_code FROM row_names GROUP BY code)
        SELECT code, arg_min(description, (-patients, description)) AS shared_name, max(patients) AS patients
        FROM counted JOIN sizes USING (code)
        WHERE patients >= least({MIN_PATIENTS}, with_code) GROUP BY code
    """)
    extract.remark(
        f"codes whose description was not used, as the rows of fewer than {MIN_PATIENTS} patients share it",
        """SELECT count(DISTINCT code) FROM row_names ANTI JOIN shared_names USING (code)
        ANTI JOIN (FROM dictionary WHERE description <> '') USING (code) WHERE description IS NOT NULL""",
    )


def build_codes(extract: Extract) -> pa.Table:
    """Create `codes` and `numbered_census`, and return the code table, whose row numbers are the `code_number`s."""
    db = extract.db
    _share_names(extract)
    found = db.rows(f"""
        SELECT code, CAST(min(type) AS VARCHAR), coalesce(min(one_line(description)), min(shared_name)),
               list_sort(list_distinct(flatten(list(parent_codes)))),
               count(one_line(description)) = 0 AND min(patients) < {MIN_PATIENTS}
        FROM census LEFT JOIN dictionary USING (code) LEFT JOIN shared_names USING (code)
        GROUP BY code ORDER BY max(row_count) DESC, code
    """)
    # Spellings of one code become the commonest of them.
    spellings: dict[str, list[str]] = defaultdict(list)
    for code, _, description, *_ in found:
        family = code.partition("//")[0]
        by_name = description and family in extract.merged_by_name
        spellings[f"{family} named {description.casefold()}" if by_name else canonical_code(code)].append(code)
    spelled = {code: standard_icd(same[0]) for same in spellings.values() for code in same}
    described = {code: description for code, (description, _) in _MILESTONES.items()}
    types = {code: kind for code, (_, kind) in _MILESTONES.items()}
    parents: dict[str, set[str]] = {code: set() for code in _MILESTONES}
    for source_code, kind, description, parent_codes, is_rare_name in found:
        code = spelled[source_code]
        types.setdefault(code, kind)
        parents.setdefault(code, set()).update({standard_icd(parent) for parent in parent_codes or []} - {code})
        # A rare spelling's name must not become that of a common code.
        if description and not (is_rare_name and len(spellings.get(canonical_code(source_code), ())) > 1):
            described.setdefault(code, description)
    for code in types.keys() - described.keys():
        family, _, number = code.partition("//")
        if family in extract.merged_by_name and number.isdigit():
            described[code] = f"Unnamed {family.lower()} {number}"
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
