"""Telling what a column holds, from its header and its values."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ... import icd
from ...io.columns import Kind
from ...io.database import listed
from ...spelling import icd_code
from .cells import NO_NUMBER, Cells

_NUMBER = r"[<>≤≥=]* ?[+\-−(]?[\d.,''’\pZ]*\d[.,]?([eE][+-]?\d+)? ?[%)-]?"
_DATE = r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/. ](\d\d?|\pL{3,9})[-/. ]\d{2,4}|\pL{3,9} \d\d?,? \d{4})([ T].*)?"
_ICD = r"(?i)([A-Z]\d\w\.?\w{0,4}|E\d{3}\.?\d?|\d{1,3}(\.\d\d?)?|\d{4,5})([,;| ].*)?"
_DOTTED_ICD10 = r"[A-Z]\d\d\.\d\w{0,3}([,;| ].*)?"
_UNIT_WORDS = (
    "kg g mg ug mcg ng pg lb lbs oz m cm mm in inches l dl ml fl cc mmol umol meq mmhg cmh2o kpa bpm iu u units kcal "
    "c f celsius fahrenheit s sec seconds ms min minutes h hr hrs hours d days weeks months y yr yrs years points "
    "percent fraction ph"
)
_SUFFIXED_UNITS = "kg/m2 mg/dL ug/dL g/dL mg/L g/L mmol/L umol/L mEq/L ng/mL pg/mL IU/L U/L mmHg bpm kg cm years"
_UNIT = rf"(?i)(?!.*(=|yes|\b[my]/[fn]\b|\bf/m\b|\b\d/\d\b))(?=.{{1,20}}$)(.*[/%°^].*|{_UNIT_WORDS.replace(' ', '|')})"
#: Units as headers end in them when they may hold only letters and underscores.
_UNIT_SUFFIXES = {re.sub(r"\W", "_?", unit.lower()): unit for unit in _SUFFIXED_UNITS.split()}
_ID_WORDS = {"id", "mrn", "ssn", "uuid", "guid", "nbr", "key", "identifier", "accession", "seqn"}
_PERSONAL = r"((first|last|given|family|full|patient|sur) ?)?name|(tele)?phone( number)?|e ?mail|(street )?address"
_FOLLOW_UP = r"follow ?up|\bsurv(ival)?\b|\b(time|days|weeks|months|years) (to|until)\b|\bfu ?(time|days|months)|censor"
_PLAIN_BRACKETS = str.maketrans("（）［］", "()[]")
_ENOUGH_ROWS = 20


def words(header: str) -> str:
    """`patient id` for `PatientID` or `patient_id`."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", header).lower()))


def split_unit(header: str) -> tuple[str, str | None]:
    """`Sodium` and `mmol/L` for `Sodium (mmol/L)`, `Sodium [mmol/L]`, `Sodium, mmol/L` or `Sodium_mmol_l`."""
    header = header.translate(_PLAIN_BRACKETS)
    match = re.fullmatch(r"(.+?)[ _]*[(\[]([^()\[\]]+)[)\]]", header) or re.fullmatch(r"(.+), ([^,]+)", header)
    if match and re.fullmatch(_UNIT, unit := match[2].strip()):
        return match[1], unit
    for suffix, unit in _UNIT_SUFFIXES.items():
        if match := re.fullmatch(rf"(?i)(.+?)(?:[_ ]in)?[_ ]{suffix}", header):
            return match[1], unit
    return header, None


def readable(name: str) -> str:
    """`Heart rate` for `heart_rate`. A name with capitals of its own, such as `pH`, keeps them."""
    name = " ".join(name.replace("_", " ").split())
    return name.capitalize() if name.islower() else name


@dataclass(frozen=True)
class Profile:
    """Counts of a column's cells. `words` are those that hold a word such as "unknown" in place of a number."""

    header: str
    filled: int = 0
    distinct: int = 0
    words: int = 0
    numbers: int = 0
    whole: int = 0
    dates: int = 0
    icd_like: int = 0
    dotted_icd10: int = 0
    least: float | None = None
    greatest: float | None = None
    first_values: Sequence[str] = ()

    @property
    def kind(self) -> str:
        """`empty`, `date`, `icd`, `number` or `category`."""
        if not self.filled:
            return "empty"
        if self.dates >= 0.8 * self.filled:
            return "date"
        name, is_number = words(self.header), self.numbers and self.numbers >= 0.8 * (self.filled - self.words)
        # A count of diagnoses, or an age at diagnosis, is written like the ICD-9 codes under 100.
        names_codes = re.search(r"\bicd|\b(diag(nos[ie]s)?|dx|dgns)( ?\d+| codes?| cd)?$", name)
        is_amount = re.search(r"\b(n|no|num|number|count|age|year|years|days|months|time|since)\b", name)
        is_large = not is_number or (self.greatest or 0) >= 100
        if names_codes and not is_amount and is_large and self.icd_like >= 0.8 * self.filled:
            return "icd"
        if self.dotted_icd10 >= 0.5 * self.filled and self.icd_like >= 0.9 * self.filled:
            return "icd"
        if not is_number:
            return "category"
        return "category" if self.whole == self.numbers and re.search(r"\b(id|code|type)$", name) else "number"

    @property
    def is_age(self) -> bool:
        name, unit = split_unit(self.header)
        in_years = words(name) == "age" and (unit or "y").lower().startswith("y")
        return in_years and self.kind == "number" and 0 <= (self.least or 0) <= (self.greatest or 0) <= 130

    @property
    def is_sex(self) -> bool:
        spelled = {value.lower() for value in self.first_values}
        known = {"f", "m", "female", "male", "woman", "man"}
        others = {"u", "unknown", "unknown/invalid"}
        return words(self.header) in ("sex", "gender") and bool(spelled & known) and spelled <= known | others

    @property
    def is_birth(self) -> bool:
        return self.kind == "date" and bool(re.search(r"\bdob\b|birth", words(self.header)))

    def suspicion(self, patients: int) -> str | None:
        """Why the column should not be an input unless the user says so. `patients` is their number in the table."""
        name, has_unit = words(self.header), split_unit(self.header)[1]
        if self.kind == "number" and re.search(_FOLLOW_UP, name):
            return "looks like a time of follow-up, which is known only afterwards"
        if self.kind not in ("number", "category") or self.filled < _ENOUGH_ROWS or has_unit:
            return None
        if re.fullmatch(_PERSONAL, name):
            return "looks like a name or an address"
        is_whole = self.whole == self.filled
        is_named = bool(_ID_WORDS & set(name.split()[-1:]))
        is_varied = self.distinct > max(_ENOUGH_ROWS, self.filled / 2) or self.distinct == patients >= 200
        if is_varied and (self.kind == "category" or is_whole and is_named):
            return "looks like an id" if is_named else "looks like an id or free text"
        if is_whole and (self.distinct >= 0.99 * self.filled or self.distinct == patients):
            is_dense = (self.greatest or 0) - (self.least or 0) < 2 * self.distinct
            if self.distinct >= 200 or self.distinct >= _ENOUGH_ROWS and (is_named or is_dense):
                return "looks like an id"
        return None


def profile(table: Cells, columns: Sequence[str], limit: int | None = None) -> dict[str, Profile]:
    """The profile of each of `columns`, from all rows or the first `limit`."""
    if not columns:
        return {}
    cells = Cells(table.db, table.name, table.paths, table.expected, table.missing)
    texts = ", ".join(f'{cells.raw(column, Kind.TEXT)} AS "{number}"' for number, column in enumerate(columns))
    cells.load(limit)

    def matching(pattern: str) -> str:
        return f"coalesce(sum(n) FILTER (regexp_full_match(value, '{pattern}')), 0)"

    whole = r"-?\d+([.,]0+)?"
    found = cells.db.rows(f"""
        SELECT CAST(cell AS INTEGER), sum(n), count(*),
               coalesce(sum(n) FILTER (lower(value) IN {listed(NO_NUMBER)}), 0),
               {", ".join(map(matching, (_NUMBER, whole, _DATE, _ICD, _DOTTED_ICD10)))},
               min(number), max(number), min(value, 12)
        FROM (SELECT cell, value, count(*) AS n, try_cast(replace(value, ',', '.') AS DOUBLE) AS number
              FROM (UNPIVOT (SELECT {texts} FROM {cells.view}) ON COLUMNS(*) INTO NAME cell VALUE value)
              GROUP BY cell, value)
        WHERE {cells.unless_missing("value")} IS NOT NULL GROUP BY cell
    """)
    counts = {columns[number]: rest for number, *rest in found}
    return {column: Profile(cells.header(column), *counts.get(column, ())) for column in columns}


def icd_system(header: str) -> str:
    """The revision of ICD that a header names, or `ICD` if it names none."""
    match = re.search(r"(?i)icd[ _-]?(9|10)", header)
    return f"ICD{match[1]}CM" if match else "ICD"


def icd_codes(cells: Sequence[str], system: str) -> dict[str, list[str]]:
    """The diagnosis codes that each cell lists, in `system`. For `ICD` each code's revision is told by its shape."""
    pieces = {cell: re.split(r"[,;|\s]+", cell.upper().strip("[]{} ").replace("'", "")) for cell in cells}
    every = {piece for listed_ in pieces.values() for piece in listed_}
    # V and E codes exist in both revisions. They follow the column's other codes, unless only one revision has them.
    mostly_ninth = sum(p[:1].isdigit() for p in every) >= sum(p[:1].isalpha() and p[0] not in "VE" for p in every)

    def read(piece: str) -> str | None:
        if digits := re.fullmatch(r"(\d{1,5})(\.\d{0,2})?", piece):  # Spreadsheets drop the zero of 038.9.
            return None if system == "ICD10CM" else icd_code("ICD9CM", digits[1].zfill(3) + (digits[2] or ""))
        ninth = icd_code("ICD9CM", piece) if re.fullmatch(r"V\d\d\.?\d{0,2}|E\d{3}\.?\d?", piece) else None
        tenth = icd_code("ICD10CM", piece) if re.fullmatch(r"[A-Z]\d\w\.?\w{0,4}", piece) else None
        if "." in piece and piece[0] == "E":
            ninth, tenth = (ninth, None) if piece.index(".") == 4 else (None, tenth)
        if system != "ICD":
            return ninth if system == "ICD9CM" else tenth
        if ninth and tenth:
            usual, other = (ninth, tenth) if mostly_ninth else (tenth, ninth)
            return other if len(piece) > 3 and not icd.title(usual) and icd.billable_title(other) else usual
        return ninth or tenth

    codes = {piece: read(piece) for piece in every}
    return {cell: list(dict.fromkeys(filter(None, map(codes.get, listed_)))) for cell, listed_ in pieces.items()}
