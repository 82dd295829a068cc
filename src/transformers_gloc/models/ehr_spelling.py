"""How units, codes, results and column names are spelled. `gloc prepare` and the pipeline both read them by this file.

It uses the standard library only and imports no sibling, so that `data/spelling.py` can load it without torch.
"""

import math
import re
import unicodedata
from functools import lru_cache

BIRTH, DEATH, ADMISSION, DISCHARGE = "MEDS_BIRTH", "MEDS_DEATH", "HOSPITAL_ADMISSION", "HOSPITAL_DISCHARGE"
FEMALE, MALE = "GENDER//F", "GENDER//M"

#: Each column of a record with the names that it may have, best first, as `canonical_column` writes them.
COLUMN_NAMES = {
    "subject_id": ("subject_id", "patient_id", "person_id"),
    "time": ("time",),
    "code": ("code",),
    "numeric_value": ("numeric_value", "value", "valuenum"),
    "text_value": ("text_value",),
    "unit": ("unit", "units", "valueuom"),
    "range_low": ("range_low",),
    "range_high": ("range_high",),
    "end": ("end",),
    "visit_id": ("visit_id", "hadm_id"),
    "omop_table": ("omop_table", "table"),
    "description": ("description",),
}


def canonical_column(name: object) -> str:
    """A column's name without letter case and padding, and with underscores between its words."""
    return re.sub(r"[\s-]+", "_", str(name).strip().strip('"').strip()).lower()


# Codes

_ICD_SYSTEMS = {
    **dict.fromkeys(["ICD9CM", "ICD9", "DIAGNOSISICD9"], "ICD9CM"),
    **dict.fromkeys(["ICD10CM", "DIAGNOSISICD10"], "ICD10CM"),
    "ICD10": "ICD10",
    **dict.fromkeys(["ICD9PROC", "PROCEDUREICD9"], "ICD9Proc"),
    **dict.fromkeys(["ICD10PCS", "PROCEDUREICD10"], "ICD10PCS"),
}
_MILESTONES = {
    **dict.fromkeys([BIRTH, "SNOMED/3950001", "SNOMED/184099003"], BIRTH),
    **dict.fromkeys([DEATH, "SNOMED/419620001", "SNOMED/397709008", "CONDITION TYPE/OMOP4822053"], DEATH),
    ADMISSION: ADMISSION,
    DISCHARGE: DISCHARGE,
}


def icd_code(system: str, code: str) -> str:
    """`ICD9CM/401.9` for `4019   `: dotted, as OMOP's vocabulary writes it. Leading zeros are part of a code."""
    code = code.strip().upper().removesuffix(".")
    dot = {"ICD9Proc": 2, "ICD10PCS": len(code)}.get(system, 4 if system == "ICD9CM" and code[:1] == "E" else 3)
    if "." not in code and len(code) > dot:
        code = f"{code[:dot]}.{code[dot:]}"
    return f"{system}/{code}"


def standard_icd(code: str) -> str:
    """An ICD code in anyone's spelling, such as `DIAGNOSIS//ICD//9//4019`, in ours. Any other code is unchanged."""
    match = re.fullmatch(r"(.+)[/:]\s*([A-Za-z0-9.]+)\s*", code)
    system = match and _ICD_SYSTEMS.get(re.sub(r"[\W_]", "", match[1]).upper())
    return icd_code(system, match[2]) if match and system else code


def milestone_of(code: str) -> str | None:
    """`BIRTH`, `DEATH`, `ADMISSION` or `DISCHARGE` if the code is a spelling of one, with or without `//details`."""
    code = code.strip().upper()
    return ADMISSION if code.startswith("MIMIC_IV_ADMISSION/") else _MILESTONES.get(code.partition("//")[0].strip())


def sex_of(code: str) -> str | None:
    """`FEMALE` or `MALE` for a code such as `Gender/F`, `SEX//male` or `MIMIC_IV_Gender/F`."""
    match = re.fullmatch(r"(?:MIMIC_IV_)?(?:GENDER|SEX)[/:_ ]+(?:(F)(?:EMALE)?|M(?:ALE)?)", code.strip().upper())
    return match and (FEMALE if match[1] else MALE)


@lru_cache(maxsize=1 << 17)
def canonical_code(code: str) -> str:
    """One key for a code, whatever its letter case, padding or ICD dots. The key is for comparing, not for showing.

    Example:
        >>> canonical_code(" icd9cm/4019") == canonical_code("DIAGNOSIS//ICD//9//401.9")
        True
    """
    code = re.sub(r" ?([/:]+) ?", r"\1", " ".join(code.split())).upper()
    if same := sex_of(code) or _MILESTONES.get(code):
        return same
    if (icd := standard_icd(code)).partition("/")[0] in _ICD_SYSTEMS.values():
        return icd
    if with_unit := re.fullmatch(r"((?:LAB|SUBJECT_FLUID_OUTPUT)//(?:\w+//)?\d+//)(.+)", code):
        return with_unit[1] + canonical_unit(with_unit[2]).upper()
    # An ICD code that names no system is known by its shape. Digits alone count only where a diagnosis is likely.
    start = max(code.rfind("/"), code.rfind(":")) + 1
    shape = r"[A-Z]\d\w\.\w{0,4}|E\d{3}\.\d?"
    if not start or re.match("ICD|DIAG|DX|CONDITION", code):
        shape += r"|\d{3}\.\d{0,2}"
    return code[:start] + code[start:].replace(".", "") if re.fullmatch(shape, code[start:]) else code


# Results

_COMPARATORS = {
    "": ("", "="),
    "<": ("<", "less than", "below", "under"),
    "<=": ("<=", "=<", "≤", "</=", "<or=", "< or =", "less than or equal to"),
    ">": (">", "greater than", "more than", "above", "over"),
    ">=": (">=", "=>", "≥", ">/=", ">or=", "> or =", "greater than or equal to"),
}
_COMPARATOR_OF = {written: sign for sign, spellings in _COMPARATORS.items() for written in spellings}


def parse_result(text: str) -> tuple[float, str] | None:
    """The number in a result, with its comparator ("", "<", "<=", ">" or ">="), or None if it is not a number.

    A comma that may mark either decimals or thousands, as in `1,234`, gives None.

    Example:
        >>> parse_result("> 15"), parse_result("4,5"), parse_result("NEG")
        ((15.0, '>'), (4.5, ''), None)
    """
    text = " ".join(unicodedata.normalize("NFKC", text).replace("−", "-").lower().split())
    match = re.fullmatch(r"([^\d.,+-]*)([+-]?[\d.,]*\d(?:e[+-]?\d+)?)\.?", text) if len(text) <= 60 else None
    if not match or (comparator := _COMPARATOR_OF.get(match[1].strip())) is None:
        return None
    digits = match[2]
    if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", digits) and not (comparator and digits.endswith("00")):
        return None  # The limits of an assay are round, so `>1,000` is the one case that is clear.
    is_grouped = re.fullmatch(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?", digits)
    try:
        number = float(digits.replace(",", "" if is_grouped else "."))
    except ValueError:
        return None
    return (number, comparator) if math.isfinite(number) else None


def convert_number(number: float, scale: float, offset: float) -> float:
    """`number * scale + offset` to six digits, so that 100.4 °F is exactly 38 °C also if it was stored as a float32."""
    converted = float(f"{number:.7g}") * scale + offset
    return float(f"{round(converted, 8) if offset else converted:.6g}")


def convert_result(text: str, scale: float, offset: float) -> str | None:
    """A result such as `<10` in another unit, or None if it is not a number."""
    result = parse_result(text)
    return result and f"{result[1]}{convert_number(result[0], scale, offset):.12g}"


# Units

_PREFIXES = {"": 0, "k": 3, "kilo": 3, "d": -1, "deci": -1, "c": -2, "centi": -2, "m": -3, "milli": -3, "u": -6}
_PREFIXES |= {"mc": -6, "micro": -6, "n": -9, "nano": -9, "p": -12, "pico": -12, "f": -15, "femto": -15}
#: Units that take a metric prefix, with their other names.
_METRIC = {
    "g": "gm gram gramme",
    "l": "liter litre",
    "m": "meter metre",
    "s": "sec second",
    "u": "iu unit ie",
    "mol": "mole",
    "eq": "equivalent val",
    "osm": "osmol osmole",
    "mhg": "",
    "mwater": "",
    "pa": "pascal",
    "kat": "katal",
}
#: Units that take none. The first holds the words for what is counted or has no dimension, which add nothing.
_PLAIN = {
    "": "# cell count beat breath insp resp respiration br time ratio score point index inr ph creat of",
    "min": "minute mn",
    "h": "hr hour",
    "d": "day",
    "wk": "week",
    "mo": "month",
    "yr": "a y year",
    "cel": "c degc celsius centigrade",
    "degf": "f fahrenheit",
    "lb": "pound",
    "oz": "ounce",
    "in": "inch inches",
    "%": "percent pct",
    "wbc": "",
}
_ATOMS = {
    prefix + name + plural: (power, unit)
    for plural in ("s", "")
    for unit, others in _METRIC.items()
    for name in (unit, *others.split())
    for prefix, power in _PREFIXES.items()
    if len(name) > 1 or not plural
} | {
    name + plural: (0, unit)
    for unit, others in _PLAIN.items()
    for name in (*unit.split(), *others.split())
    for plural in ("", "s")
    if len(name) > 1 or not plural
}
#: Idioms, rewritten in this order into the grammar of UCUM, which `canonical_unit` then parses.
_IDIOMS = {
    r"_(av|i|us)\]|[\[\]]": "",
    r"[{}_×·]": " ",
    r"\bper\b(?! cent)": "/",
    r"\bper cent\b": "%",
    r"\binternational ": "",
    r"(?:°|\bdeg(?:ree)?s?\b\.?) ?(?=[cf])": "",
    r"\b(mm|millimet(?:er|re)s?) ?(?:of )?(?:hg|mercury)\b|\btorr\b": "mmhg",
    r"\bcm ?(?:of )?(?:h2o|water)\b": "cmwater",
    r"\b[br]r?pm\b|\bb(?= ?/ ?min)": "/min",
    r"\blpm\b": "l/min",
    r"\bcc\b": "ml",
    r"\bcu\.? ?mm\b|\bcmm\b": "ul",
    r"\bsq\.? ?m\b": "m2",
    r"g ?%$": "g/dl",
    r"/ ?24 ?\.?(?:h|hrs?|hours?)\b|/ ?\(24\.h\)": "/d",
    r"(?<![\d.])(?:x ?)?10 ?(?:\*\*|[*^e(~]) ?\+?(-?\d+)\)?": r" 10^\1 ",
    r"(?<![\d.])(?:x ?)?1e\+?(-?\d+)": r" 10^\1 ",
    r"^x ?(?=\d)": "",
    # Before a volume these are counts, so that `m/uL` is millions and not metres.
    r"^(?:k|th|thou|thous|thousands?)(?: cells)? ?(?=/)": "10^3",
    r"^(?:m|mil|mill|mio|millions?)(?: cells)? ?(?=/ ?(?:[umc]{0,2}l|mm\^?3)\b)": "10^6",
    r"^(?:giga|billions?) ?(?=/)": "10^9",
    r"^(?:t|tera) ?(?=/ ?l\b)": "10^12",
}
_FACTOR = re.compile(r"[ .*]*(?:10\^(-?\d{1,2})|(\d+(?:\.\d+)?)|([^\W\d]+|[%#])(?:\^?(-?\d)(?!\d))?)[ .*]*")
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
#: One equivalent of these ions is one mole. The codes are LOINC's and MIMIC's, for sources that name no test.
_MONOVALENT = re.compile(
    r"sodium|natrium|potassium|kalium|chlorid|bicarb|lactate|lactic|lithium|ammoni|anion.?gap|base.?(excess|deficit)"
    r"|carbon.dioxide|(?<![a-z0-9])(na|k|cl|li|hco3|t?co2|2951-2|2947-0|2823-3|6298-4|2075-0|2069-3|1963-8|2028-9"
    r"|2524-7|32693-4|50983|50824|50971|50822|50902|50806|50882|50868|50813)(?![a-z0-9])"
)
_CELL_COUNT = re.compile(r"platelet|thrombocyte|leu[ck]ocyte|white.blood|neutrophil|lymphocyte|\b(wbc|plt|777-3)\b")


@lru_cache(maxsize=1 << 14)
def canonical_unit(text: str, test: str = "") -> str:
    """One key for all spellings of a unit: those in which the same quantity has the same number.

    Nothing is converted, so mg/dL and mmol/L stay apart. Letter case is ignored. The key is for comparing, not showing.

    Args:
        text: The unit as it was written. Empty text gives an empty key.
        test: The name or the code of the test, or both. With it, mEq/L is mmol/L for an ion of valence one, such as
            sodium, and G/L is 10^9/L for a count of cells.

    Example:
        >>> {canonical_unit(unit) for unit in ("K/uL", "10*3/uL", "x10^9/L", "/nL")}
        {'10^9/l'}
    """
    text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", lambda raised: "^" + raised[0].translate(_SUPERSCRIPTS), text.replace("º", "°"))
    written = text = " ".join(unicodedata.normalize("NFKC", text).lower().replace("μ", "u").split())
    if not text or len(text) > 60:
        return text
    for idiom, plain in _IDIOMS.items():
        text = re.sub(idiom, plain, text).strip()
    if (parsed := _parse_unit(text)) is None:
        return written.replace(" ", "")
    power, above, below = parsed
    if _MONOVALENT.search(test := test.lower()) and not re.search("calcium|magnesium|phosph|sul(f|ph)", test):
        above = ["mol" if unit == "eq" else unit for unit in above]
    if (power, above, below) == (0, ["g"], ["l"]) and _CELL_COUNT.search(test):
        power, above = 9, []
    return "/".join([" ".join([f"10^{power}"] * bool(power) + sorted(above)) or "1", *sorted(below)])


def _parse_unit(text: str) -> tuple[int, list[str], list[str]] | None:
    """A unit as a power of ten, with the base units above and below the line. An unknown word is its own base unit."""
    power = 0
    above: list[str] = []
    below: list[str] = []
    for index, part in enumerate(re.sub("[()]", " ", text).split("/")):
        if _FACTOR.sub("", part).strip():
            return None
        for exponent, number, word, raised in _FACTOR.findall(part):
            times = int(raised or 1) * (-1 if index else 1)
            if exponent or re.fullmatch("10*", number):
                scale, unit = int(exponent or len(number) - 1), ""
            else:
                scale, unit = _ATOMS.get(word, (0, word or number))
            if unit == "m" and abs(times) == 3:  # A cubic metre is a thousand litres.
                scale, unit, times = 3 * scale + 3, "l", times // 3
            power += scale * times
            (above if times > 0 else below).extend([unit] * abs(times) if unit else [])
    return power, above, below
