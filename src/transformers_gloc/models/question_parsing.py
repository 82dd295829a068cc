"""A sentence as the exact form of a question: an event, perhaps a limit, and a horizon.

Every word must be accounted for, as filler, the limit, the horizon or part of the event's name. So a word that changes
the meaning leads to a refusal, and never to the answer of another question.
"""

import re
from collections.abc import Container
from dataclasses import dataclass
from datetime import timedelta

from .ehr_records import RecordError
from .forecast_targets import DAY, YEAR
from .question_words import (
    ABOVE,
    BELOW,
    FALLING,
    FILLER,
    IN_HOSPITAL,
    NUMBER_WORDS,
    OUT_OF_RANGE,
    PHRASES,
    REFUSED,
    RISING,
    words_in,
)

MAX_QUESTION_LENGTH = 1000
UNITS_OF_TIME = {
    "year": (YEAR, "y|yrs?|years?"),
    "month": (YEAR / 12, "mos?|months?"),
    "week": (7 * DAY, "w|wks?|weeks?"),
    "day": (DAY, "d|days?"),
    "hour": (1, "h|hrs?|hours?"),
    "minute": (1 / 60, "mins?|minutes?"),
}
_UNIT = "|".join(f"(?P<{name}>{spellings})" for name, (_, spellings) in UNITS_OF_TIME.items())
_SPAN = rf"(?P<count>\d+(?:\.\d+)?|(?:an?|{'|'.join(NUMBER_WORDS)})\b)?[ -]?(?<![a-z/])(?:{_UNIT})\b"
_NEXT = r"(?:the )?(?:next|coming|following|upcoming) "
_HORIZONS = (
    rf"(?<!for )(?<!for the )\b(?:(?:within|in|over|during) {_NEXT}|{_NEXT}|(?:within|in) ){_SPAN}(?: from now)?",
    rf"\b(?=\w+[ -]?\w){_SPAN}(?= (?:risk|probability|chance|mortality|death|readmission))",
)
_NUMBER = r"(?P<limit>-?(?:\d+(?:\.\d+)?|\.\d+))(?P<unit> ?(?:%|(?:°|deg(?:rees?)? )? ?[^\s?,;]+(?: per \w+)?))?"
_PLACEHOLDER = "§"


class NotUnderstoodError(RecordError):
    """A sentence that is none of the questions that a forecast or a task answers."""


@dataclass(frozen=True)
class Question:
    """The exact form of a question.

    Attributes:
        direction: -1 for a test going below `limit`, 1 for above, and 0 for any other event.
        limit: With None, the test's own bound of low or high. `is_inclusive` counts a value at the limit too.
        hours: The horizon, or None if none was given.
        in_hospital: The question is about the current stay alone.
    """

    event: str
    direction: int = 0
    limit: float | None = None
    unit: str = ""
    is_inclusive: bool = False
    hours: float | None = None
    in_hospital: bool = False


def parse_horizon(within: object) -> float:
    """The hours in a `timedelta`, or in text such as "12h", "7 days" or "5y"."""
    if isinstance(within, timedelta):
        return within / timedelta(hours=1)
    if isinstance(within, str) and (span := re.fullmatch(_SPAN, within.strip().lower())) and span["count"]:
        return _hours(span)
    raise RecordError(f"`within` is {within!r}. Give a number with its unit, such as '12h', '7d', '6mo' or '5y'.")


def _hours(span: re.Match) -> float:
    count = span["count"] or "a"
    number = NUMBER_WORDS.index(count) if count in NUMBER_WORDS else 1 if count.isalpha() else float(count)
    return number * next(hours for name, (hours, _) in UNITS_OF_TIME.items() if span[name])


def word_horizon(hours: float) -> str:
    """A horizon in the largest unit that it is a whole number of, such as "36 hours", "7 days" or "5 years"."""
    for name in ("year", "month", "day", "hour"):
        count = round(hours / UNITS_OF_TIME[name][0], 6)
        if name == "hour" or (count.is_integer() and count > 2 * (name == "day")):
            break
    return f"{count:g} {name}{'s' * (count != 1)}"


def exact_question(event: object, below: object, above: object, within: object) -> Question:
    """The question of the pipeline's keywords. A limit is a number, or text that also has its unit."""
    if not isinstance(event, str) or not 0 < len(event.strip()) <= MAX_QUESTION_LENGTH:
        raise RecordError("`event` is a code or a name, such as 'LOINC/2951-2', 'norepinephrine' or 'death'.")
    if within is None:
        raise RecordError("A forecast needs a horizon, such as within='24h'.")
    if below is not None and above is not None:
        raise RecordError("Give either `below` or `above`. Both make two questions.")
    if (given := above if below is None else below) is None:
        return Question(event.strip(), hours=parse_horizon(within))
    if not (found := re.fullmatch(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*((?![,.]).*)", str(given).strip())):
        raise RecordError(f"The limit is {given!r}. Give a number, or text such as '130 mmol/L'.")
    return Question(event.strip(), 1 if below is None else -1, float(found[1]), found[2], hours=parse_horizon(within))


def parse_question(sentence: str, names: Container[tuple[str, ...]] = ()) -> Question:
    """Read a question as it is ordinarily worded. `names` are the words of the events' whole names.

    Example:
        >>> parse_question("How likely is sodium to fall under 130 within 12 hours?")
        Question(event='sodium', direction=-1, limit=130.0, unit='', is_inclusive=False, hours=12.0, in_hospital=False)
    """
    if len(sentence) > MAX_QUESTION_LENGTH:
        raise NotUnderstoodError(f"It is longer than {MAX_QUESTION_LENGTH:,} characters")
    text = " ".join(sentence.casefold().replace("’", "'").replace("≤", "<=").replace("≥", ">=").split())
    text, name = _set_name_aside(text, names)
    if re.search(r"[?;] *\w|\bif\b.*\bif\b|(?<!know )(?<!me )(?<!predict )\bif (?!(?:it is )?measured)", text):
        raise NotUnderstoodError("It joins two questions or conditions")
    for phrase, plain in PHRASES.items():
        text = re.sub(phrase, plain, text)
    text, in_hospital = re.subn(IN_HOSPITAL, " ", text)
    hours = None
    for pattern in _HORIZONS:
        if hours is None and (span := re.search(pattern, text)):
            hours, text = _hours(span), f"{text[: span.start()]} {text[span.end() :]}"
    text, limit = _take_limit(" ".join(text.split()))
    words = [word for word in re.findall(rf"{_PLACEHOLDER}|[<>=%]|[\w./:-]*\w", text) if word not in FILLER]
    event = " ".join(words).replace(_PLACEHOLDER, name)
    for listed, reason in REFUSED.items() if event not in ("long stay", "prolonged stay") else ():
        if set(words) & set(listed.split()):
            raise NotUnderstoodError(reason)
    if not event or set(words) & set("<>=%"):
        raise NotUnderstoodError("It names no event, or no limit, that could be read")
    return Question(event, hours=hours, in_hospital=bool(in_hospital), **limit)


def _set_name_aside(text: str, names: Container[tuple[str, ...]]) -> tuple[str, str]:
    """Take out the longest whole name of several words, since it may hold any word: "low back pain", "type 2"."""
    spans = [found.span() for found in re.finditer(r"\d+(?:\.\d+)?(?!\w)|\w+", text)]
    words = words_in(text)
    for count in range(min(len(words), 40), 1, -1):
        for first in range(len(words) - count + 1):
            if tuple(words[first : first + count]) in names:
                start, end = spans[first][0], spans[first + count - 1][1]
                return f"{text[:start]}{_PLACEHOLDER}{text[end:].lstrip(')]%')}", text[start:end]
    return text, ""


def _take_limit(text: str) -> tuple[str, dict]:
    """The text without the limit and the verbs that lead to it, and the limit's fields of a `Question`."""
    if re.search(rf"\b(?:{FALLING}|{RISING}|up) (?:by|of|(?:more|less|greater) than|at least|\d)", text):
        raise NotUnderstoodError("It asks about a change. Name the value that the test would pass")
    for direction, passed, reached, verbs, opposite, level, prefix in (
        (-1, BELOW, "<=|at most|at or below", FALLING, RISING, "low|decreased|reduced", "hypo"),
        (1, ABOVE, ">=|at least|at or above", RISING, FALLING, "high|elevated|raised|increased", "hyper"),
    ):
        text = text.replace("thrombocytopenia", "low platelets").replace("thrombocytopenic", "low platelets")
        text = re.sub(
            rf"\b{prefix}({'|'.join(OUT_OF_RANGE)})i[ac]\b",
            lambda found, level=level: f"{level.partition('|')[0]} {OUT_OF_RANGE[found[1]]}",  # type: ignore[misc]
            text.replace("aemi", "emi"),
        )
        comparison = rf"(?<![a-z])(?:(?P<reached>{reached}|(?:{verbs}) to)|{passed}) ?{_NUMBER}"
        limit: dict = {"direction": direction}
        if found := re.search(comparison, text):
            unit = (found["unit"] or "").strip().rstrip(".")
            is_unit = unit and not re.search(rf"^(?:{'|'.join([*FILLER, *' '.join(REFUSED).split()])})$|§", unit)
            limit |= {
                "limit": float(found["limit"]),
                "unit": unit * bool(is_unit),
                "is_inclusive": bool(found["reached"]),
            }
            text = f"{text[: found.start()]} {text[found.end() if is_unit else found.end('limit') :]}"
        elif re.search(rf"(?<![a-z])(?:{BELOW}|{ABOVE}) ?-?\.?\d", text) or not re.search(rf"\b(?:{level})\b", text):
            continue
        if re.search(rf"\b(?:{opposite})\b", text):
            raise NotUnderstoodError("Its verb and its limit point in opposite directions")
        return re.sub(rf"\b(?:{verbs}|(?:too |abnormally )?(?:{level}))\b", " ", text), limit
    return text, {}
