"""The hospital course of a discharge summary."""

from ..io.database import quote

# The sections that can follow it. Its own sub-headings, such as "ACTIVE ISSUES:", are not among them.
_ADMISSION_MEDICATIONS = r"(?:___|medications?) on admission|(?:pre-?)?admission medications?"
_NEXT_SECTIONS = (
    rf"{_ADMISSION_MEDICATIONS}|medications? (?:on|at) discharge|follow[- ]?up instructions?"
    r"|discharge (?:medications?|disposition|diagnos[ie]s|condition|instructions?)"
)
_HEADING = r"(?:^|\n)[ \t]*(?:{})[ \t]*(?::|\r?\n)"
_LONE_HEADING = r"\n[ \t]*(?:{})[ \t]*:?[ \t]*\r?\n"
# Each list begins with the surest heading. A plain "Hospital course" may be another hospital's, within the history,
# and a "Discharge diagnosis: ..." may be one line of the course.
_STARTS = [_HEADING.format(name) for name in ("(?:brief|summary of) hospital course", "hospital course")]
_ENDS = [
    _LONE_HEADING.format("(?:___|medications?) on admission"),
    _LONE_HEADING.format(_NEXT_SECTIONS),
    _HEADING.format(_NEXT_SECTIONS),
]


def hospital_course(text: str) -> str:
    """SQL for the section's text in the note `text`, which is empty if it has none."""
    # Replacing is several times faster than extracting a group.
    rest = _without_first_found("note", [(start, f"^.*?{start}") for start in _STARTS], "''")
    course = _without_first_found("rest", [(end, f"{end}.*") for end in _ENDS], "rest")
    return f"coalesce(trim([{course} FOR rest IN [{rest} FOR note IN [{text}]]][1], ' \t\r\n'), '')"


def _without_first_found(text: str, cuts: list[tuple[str, str]], otherwise: str) -> str:
    """SQL for `text` less the part that goes with the first heading that it has, of pairs of a heading and a part."""
    branches = " ".join(
        f"WHEN regexp_matches({text}, {quote(heading)}, 'i') THEN regexp_replace({text}, {quote(part)}, '', 'is')"
        for heading, part in cuts
    )
    return f"CASE {branches} ELSE {otherwise} END"
