"""The hospital course of a discharge summary."""

from ..io.database import quote

# The sections that can follow it. Its own sub-headings, such as "ACTIVE ISSUES:", are not among them.
_NEXT_SECTIONS = (
    r"(?:___|medications?) on admission",
    r"(?:pre-?)?admission medications?",
    r"medications? (?:on|at) discharge",
    r"discharge (?:medications?|disposition|diagnos[ie]s|condition|instructions?)",
    r"follow[- ]?up instructions?",
)
_HEADING = r"(?i)(?:^|\n)[ \t]*(?:{})[ \t]*(?::|\r?\n)"
_START = quote(_HEADING.format("(?:brief |summary of )?hospital course"))
_END = quote(_HEADING.format("|".join(_NEXT_SECTIONS)))


def hospital_course(text: str) -> str:
    """SQL for the section's text in the note `text`, which is empty if it has none."""
    # Splitting is several times faster than a pattern with a group.
    rest = f"array_to_string(regexp_split_to_array({text}, {_START})[2:], '')"
    return f"coalesce(trim(regexp_split_to_array({rest}, {_END})[1], ' \t\r\n'), '')"
