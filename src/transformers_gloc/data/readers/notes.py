"""The hospital course of a discharge summary."""

from ..database import quote

# The sections that can follow it. Its own sub-headings, such as "ACTIVE ISSUES:", are not among them.
_NEXT_SECTIONS = (
    r"(?:___|medications?) on admission",
    r"(?:pre-?)?admission medications?",
    r"medications? (?:on|at) discharge",
    r"discharge (?:medications?|disposition|diagnos[ie]s|condition|instructions?)",
    r"follow[- ]?up instructions?",
)
_COURSE = quote(
    r"(?is)(?:^|\n)[ \t]*(?:brief |summary of )?hospital course[ \t]*(?::|\r?\n)(.*?)"
    rf"(?:\n[ \t]*(?:{'|'.join(_NEXT_SECTIONS)})[ \t]*(?::|\r?\n)|$)"
)


def hospital_course(text: str) -> str:
    """SQL for the section's text in the note `text`, or null if it has none."""
    return rf"nullif(regexp_replace(regexp_extract({text}, {_COURSE}, 1), '^\s+|\s+$', '', 'g'), '')"
