"""Lexical matching of cited evidence against the findings of a record, precision first.

A finding reads "<name>" or "<name>, <qualifier>". Words are compared whole, never by characters: hyponatremia and
hypernatremia share 88% of theirs. Only the standard library is imported, because this file travels in checkpoints.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

Words = tuple[str, ...]

_WORD = re.compile(r"[<>]?(?:(?<!\w)-)?\d+(?:\.\d+)?(?!\w)\+*|\w+(?:[+-](?![\w ]))?|[,;()\[\]%#]")
NUMBER = re.compile(r"[<>]?-?\d+(?:\.\d+)?\+*")
_REWRITES: list[tuple[re.Pattern[str], Any]] = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\b(?:for|relative to) the cohort\b|'s\b", ""),
        (r",? (?:not elsewhere classified|(?:site )?not specified)\b", ""),
        (r"\[[#\w.]+/\w+\]|\bin (?:serum or plasma|serum, plasma or blood)\b", ""),
        (r"\bnon[- ]", "non"),
        (r"\b(type|stage|grade|class) (i{1,3})\b", lambda match: f"{match[1]} {len(match[2])}"),
        (r"(\.\d*?)0+\b", lambda match: match[1].rstrip(".")),
        (r"ae(?=m)|\boe", "e"),
    ]
]
_UNSPECIFIED_PART = re.compile(r", unspecified\b[^,]*", re.IGNORECASE)

_LEVELS = {"high": "high elevated raised increased", "low": "low reduced decreased"}
_OTHER_QUALIFIERS = {
    "normal": ["normal", "within normal range", "within the normal range"],
    "typical": ["typical"],
    "rising": ["rising", "increasing", "trending up"],
    "falling": ["falling", "decreasing", "declining", "dropping", "trending down"],
    "short course": ["short course", "short term"],
    "long course": ["long course", "long term"],
    "positive": ["positive"],
    "negative": ["negative"],
}
QUALIFIERS: dict[Words, str] = {
    **{(word,): level for level, words in _LEVELS.items() for word in words.split()},
    **{
        (adverb, word): f"very {level}"
        for level, words in _LEVELS.items()
        for word in words.split()
        for adverb in ("very", "markedly", "severely", "extremely", "critically")
    },
    **{tuple(wording.split()): name for name, wordings in _OTHER_QUALIFIERS.items() for wording in wordings},
}
_LONGEST_QUALIFIER = max(map(len, QUALIFIERS))


def word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_PUNCTUATION = word_set(", ; ( ) [ ]")
LINKS = word_set("is are was were remain of at")
STOP = _PUNCTUATION | LINKS | word_set("the an and or on to in by for with due has had patient unspecified")
_NEGATIONS = word_set("no not without never denie denied absent absence excluded ruled")
# Words that a bullet may add or leave out without changing its claim.
GENERIC = word_set("serum plasma blood level value count result measurement concentration score therapy use")
# Words that only narrow a name: a bullet that leaves them out says less, but nothing false.
_NARROWING = word_set(
    "acute chronic essential primary severe moderate mild invasive noninvasive systolic diastolic mean arterial "
    "total body left right bilateral mellitus initial encounter other personal"
)
# What follows one of these, or stands in brackets, is detail that a bullet may leave out.
_TAIL_OPENERS = word_set("with without due in by stage")
# A test with no specimen is read as a blood test, so any other specimen must be stated.
_SPECIMENS = word_set("urine csf cerebrospinal pleural peritoneal synovial stool sputum fluid")


@lru_cache(maxsize=1 << 16)
def claim_words(text: str) -> Words:
    """Lower-case singular words, numbers and the punctuation that divides a name."""
    text = text.casefold().strip().removesuffix(".")
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return tuple(re.sub(r"(?<=\w\w[^siu])s$", "", word) for word in _WORD.findall(text))


def qualifier_at(words: Words, *, end: bool) -> tuple[str | None, int]:
    """The qualifier that starts or ends `words`, and its length in words."""
    for size in range(min(_LONGEST_QUALIFIER, len(words)), 0, -1):
        if qualifier := QUALIFIERS.get(words[-size:] if end else words[:size]):
            return qualifier, size
    return None, 0


def split_qualifier(words: Words) -> tuple[Words, str | None]:
    """A finding's name and its closing qualifier: a level, a trend, a course, a result or a number."""
    if words[-2:-1] == (",",) and NUMBER.fullmatch(words[-1]):
        return words[:-2], words[-1]
    qualifier, size = qualifier_at(words[:-1] if words[-1:] == (")",) else words, end=True)
    if qualifier is None:
        return words, None
    name = words[: -size - (words[-1] == ")")]
    return (name[:-1] if name[-1:] in ((",",), ("(",)) else name), qualifier


@dataclass(frozen=True, slots=True)
class _Claim:
    qualifier: str | None
    terms: frozenset[str]  # the qualifier and the name's words; a negated word carries a mark
    specific: frozenset[str]  # the name's words that say what it is about
    required: frozenset[str]  # those that a bullet citing it cannot leave out
    negated: bool


@lru_cache(maxsize=1 << 17)
def _parse(text: str) -> _Claim:
    name, qualifier = split_qualifier(claim_words(_UNSPECIFIED_PART.sub("", text)))
    if qualifier is None:
        qualifier, size = qualifier_at(name, end=False)
        name = name[size:]
    terms: set[str] = set()
    required: set[str] = set()
    in_brackets = in_tail = in_negation = negated = False
    for word in name:
        if word in (",", ";"):
            in_tail = in_negation = False
        elif word in _PUNCTUATION:
            in_brackets = word in "(["
        in_tail |= word in _TAIL_OPENERS and bool(terms)
        in_detail = in_brackets or in_tail
        if word in _NEGATIONS:
            in_negation, negated = True, negated or not in_detail
        elif word not in STOP:
            term = f"not {word}" if in_negation else word
            terms.add(term)
            if word in _SPECIMENS or not (in_detail or word in _NARROWING):
                required.add(term)
    specific = frozenset(terms - GENERIC)
    if qualifier is not None:
        terms.add(f"={qualifier}")
    return _Claim(qualifier, frozenset(terms), specific, specific & required, negated)


def _support(bullet: _Claim, finding: _Claim, threshold: float, containment: bool) -> float:
    """Token F1 if `finding` supports `bullet`, else 0."""
    if bullet.negated != finding.negated or not (bullet.specific & finding.specific) - _NARROWING:
        return 0.0
    f1 = 2 * len(bullet.terms & finding.terms) / (len(bullet.terms) + len(finding.terms))
    if containment and (bullet.terms <= finding.terms or finding.terms <= bullet.terms):
        return f1
    # A drug is a claim without its duration; a test is none without its result.
    course_left_out = bullet.qualifier is None and finding.qualifier in ("short course", "long course")
    if bullet.qualifier != finding.qualifier and not course_left_out:
        return 0.0
    # One test vetoes a clash of side, number, site or negation, a stuffed bullet, and a name that is half of another.
    return f1 if f1 >= threshold and finding.required <= bullet.specific <= finding.specific else 0.0


def match_bullets(
    bullets: Sequence[str], findings: Sequence[str], threshold: float = 0.6, containment: bool = False
) -> list[int | None]:
    """For each bullet, the index of the finding that supports it best, or None.

    A finding's own text always matches it. Any other bullet needs a token F1 of `threshold`, the same qualifier, no
    specific word that the finding lacks, and every word that tells the finding from others. With `containment`, the
    paper's rule, it is enough that the words of one are among those of the other, which credits one-word bullets.

    >>> match_bullets(["Elevated lactate", "Serum sodium, high"], ["Serum potassium, high", "Serum lactate, high"])
    [1, None]
    """
    exact = {text.strip(): index for index, text in reversed(list(enumerate(findings)))}

    def best(bullet: str) -> int | None:
        if bullet.strip() in exact:
            return exact[bullet.strip()]
        claim = _parse(bullet)
        scores = [_support(claim, _parse(finding), threshold, containment) for finding in findings]
        return scores.index(max(scores)) if any(scores) else None

    return [best(bullet) for bullet in bullets]
