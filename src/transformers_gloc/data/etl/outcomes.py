"""How a stay ended, read from the words of a discharge disposition. Every reader asks here. It uses no tables."""

import re
from typing import Literal

from ...errors import InputError

Outcome = Literal["died", "survived", "open"]
#: Why a disposition is dropped: it makes labels, and is never an input.
STAY_ENDING = "says how a stay ended"

_DEATH = r"died?|dead|death|deceased|expired?|mortality"
_LIFE = r"alive|surviv(?:ed?|or|al)"
_NO = r"(?:0|false)\b|(?:no|n|f)(?=$| ;)"
_UNKNOWN = r"unknown|unk|missing|null|none|nan|na|n a|\?"
# A word of life or death, perhaps with a negation before it, or as the name of a flag with its value after it.
_STATEMENT = re.compile(
    rf"(?P<negated>\b(?:not|no|non|never|without) (?:(?:a|yet|in|hospital|known|to|have|be) )*)?"
    rf"\b(?:(?P<death>{_DEATH})|{_LIFE})\b(?: (?:flag|flg|indicator|ind|status|yn|in|at|hospital|discharge)\b)*"
    rf"(?:(?: ;)? (?:(?P<no>{_NO})|(?P<unknown>{_UNKNOWN})(?=$| ;)))?"
)
_OPEN = re.compile(r"\bstill (?:a |an |in )?(?:patient|inpatient|hospital|admitted)|\bnot (?:yet )?discharged")
_DESTINATION = re.compile(
    r"\b(?:home|hospice|rehab\w*|nursing|snf|ltach?|facility|transfer\w*|against|ama|acute|living|term care|psych\w*)\b"
)


def discharge_outcome(text: str) -> Outcome | None:
    """What a disposition such as `Expired`, `Death: No`, `HOSPICE` or `Still patient` says, or None if it says nothing.

    Raises:
        InputError: If it says both that the patient died and that they lived.
    """
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower()
    words = " ".join(re.findall(r"[a-z]+|\d+|[?;]", re.sub(r"//|[,|]| - ", ";", spaced)))
    said = {
        bool(found["death"]) ^ bool(found["negated"]) ^ bool(found["no"])
        for found in _STATEMENT.finditer(words)
        if not found["unknown"]
    }
    if len(said) > 1:
        raise InputError(
            f"The discharge {text.strip()[:100]!r} does not say plainly whether the patient died. Write the discharges "
            "that are deaths as DIED, and the others as ALIVE."
        )
    if True in said:
        return "died"
    if _OPEN.search(words):
        return "open"
    return "survived" if said or _DESTINATION.search(words) else None


def names_an_outcome(code: str) -> bool:
    """Whether a code such as `hospital_expire_flag` or `LOS_DAYS` names what is known only once a stay has ended."""
    name = " ".join(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", code.partition("//")[0]).lower()))
    ending = rf"\b(?:{_DEATH}|{_LIFE}|dod|outcome|discharged?|readmi\w+|los|length of stay)\b"
    return re.search(ending, name) is not None and not re.search(r"\b(?:family|history|prior|previous|with)\b", name)
