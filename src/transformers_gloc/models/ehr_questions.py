"""Questions about a test's next values: templates with slots for the test, a direction and a horizon in hours."""

import re
from collections.abc import Collection, Sequence
from functools import lru_cache

from .ehr_records import RecordError
from .ehr_vocabulary import words_of

DIRECTIONS = {"low": -1, "high": 1}
SLOTS = {"{test}": r"(?P<test>.+)", "{direction}": f"(?P<direction>{'|'.join(DIRECTIONS)})"}
SLOTS["{horizon}"] = r"(?P<horizon>\d+(?:\.\d+)?)"
MAX_LISTED = 12
OTHER_SPECIMENS = {"urine", "csf", "cerebrospinal", "pleural", "ascites", "peritoneal", "joint", "stool", "fluid"}


def fill_template(template: str, test: str, direction: str, horizon: float) -> str:
    return template.format(test=test, direction=direction, horizon=f"{horizon:g}")


def fit_template(question: str, templates: Sequence[str]) -> tuple[str, str, str, float] | None:
    """The template, test, direction and horizon of a question. Of several templates, the one that explains the most.

    >>> fit_template("will the  potassium be HIGH in 6 hours", ["Will {test} be {direction} in {horizon} hours?"])
    ('Will {test} be {direction} in {horizon} hours?', 'the potassium', 'high', 6.0)
    """
    text, fits = " ".join(words_of(question)), []
    for template in templates:
        if found := _pattern(template).fullmatch(text):
            fits.append((template, found["test"], found["direction"], float(found["horizon"])))
    return min(fits, key=lambda fit: len(fit[1]), default=None)


@lru_cache
def _pattern(template: str) -> re.Pattern:
    parts = [SLOTS.get(part) or " ".join(map(re.escape, words_of(part))) for part in re.split(r"({\w+})", template)]
    return re.compile(" ".join(filter(None, parts)))


def tests_called(name: str, tests: Collection[str]) -> list[str]:
    """The tests that have all the words of `name`.

    >>> tests_called("the platelets", ["Platelet count", "Mean platelet volume", "Sodium"])
    ['Platelet count', 'Mean platelet volume']
    """
    wanted = set(_stems(name))
    return [test for test in tests if wanted and wanted <= set(_stems(test))]


@lru_cache
def find_test(name: str, tests: tuple[str, ...]) -> str | None:
    """The one test that `name` is, or is short for. It is never a guess among several."""
    found = tests_called(name, tests)
    found += [test for test in tests if test not in found and [_initials(test)] == _stems(name)]
    for spelling in (_stems, words_of):
        found = [test for test in found if spelling(test) == spelling(name)] or found
    # A test's bare name means the test in blood, so a lone match in another specimen is a guess too.
    if len(found) == 1 and OTHER_SPECIMENS & set(words_of(found[0])) - set(words_of(name)):
        raise RecordError(f"{name!r} names no specimen. Give its whole name: {found[0]}")
    if len(found) > 1:
        listed = "; ".join(found[:MAX_LISTED]) + ("; ..." if len(found) > MAX_LISTED else "")
        raise RecordError(f"{name!r} could be any of {len(found)} tests. Give its whole name: {listed}")
    return found[0] if found else None


def _initials(test: str) -> str:
    """`wbc` for "White Blood Cells in blood"."""
    words = words_of(re.split(r" in |[,(]", test)[0])
    return "".join(word[0] for word in words) if len(words) > 2 else ""


def _stems(name: str) -> list[str]:
    words = words_of(name)
    return [word.removesuffix("s") or word for word in words[words[:1] == ["the"] :]]
