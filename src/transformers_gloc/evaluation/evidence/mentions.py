"""Whether a model's own reasoning names only the findings that it cited."""

from collections.abc import Iterable, Iterator, Sequence

from ...models.evidence_matching import (
    GENERIC,
    LINKS,
    NUMBER,
    QUALIFIERS,
    STOP,
    Words,
    claim_words,
    qualifier_at,
    split_qualifier,
    word_set,
)

# Ordinary words of reasoning, which a large vocabulary also holds as the names of concepts.
_PROSE = word_set("risk answer yes no record finding evidence stay outcome death readmission hospital other")


def _wordings(name: Words) -> set[Words]:
    """A name as written, and without the empty words around it: "lactate" for "serum lactate"."""
    end = next((index for index in range(len(name)) if name[index : index + 2] == (",", "unspecified")), len(name))
    core = [index for index in range(end) if name[index] not in GENERIC and name[index] not in STOP]
    return {name, name[core[0] : core[-1] + 1]} if core else {name} - {()}


class MentionChecker:
    """Finds the findings that a sentence of reasoning names although the evidence does not cite them.

    >>> checker = MentionChecker(["Serum lactate", "Heart rate"])
    >>> checker.unsupported("Serum lactate and heart rate raise the risk.", ["Serum lactate, high"])
    ['Heart rate']
    """

    def __init__(self, known_names: Iterable[str]) -> None:
        self._names: dict[Words, str] = {}
        for name in known_names:
            for wording in _wordings(claim_words(name)):
                if wording not in QUALIFIERS and set(wording) - _PROSE - STOP - GENERIC:
                    self._names[wording] = name if wording == claim_words(name) else self._names.get(wording, name)
        self._longest = max(map(len, self._names), default=0)

    def unsupported(self, sentence: str, evidence: Sequence[str]) -> list[str]:
        """The known names in `sentence` that `evidence` lacks; "<name>, <qualifier>" where the level differs."""
        words = claim_words(sentence)
        cited = self._cited(evidence)
        spans = list(self._spans(words, cited))
        covered = {index for start, end in spans if words[start:end] in cited for index in range(start, end)}
        starts = {start for start, _ in spans}
        problems, reached = [], 0
        for start, end in spans:
            if end <= reached:
                continue
            wording, before, reached = words[start:end], words[reached:start], end
            name = self._names.get(wording, " ".join(wording))
            if wording in cited:
                stated = _stated_after(words, end, starts, cited[wording]) or qualifier_at(before, end=True)[0]
                if stated is not None and stated not in cited[wording]:
                    problems.append(f"{name}, {stated}")
            elif any(index not in covered and words[index] not in STOP | GENERIC for index in range(start, end)):
                problems.append(name)
        return list(dict.fromkeys(problems))

    def _cited(self, evidence: Sequence[str]) -> dict[Words, set[str | None]]:
        """Every wording of a cited name, with the qualifiers that it is cited with."""
        cited: dict[Words, set[str | None]] = {}
        for text in evidence:
            name, qualifier = split_qualifier(claim_words(text))
            # The name may also end before a text value, or in a word that looks like a qualifier.
            others = [claim_words(text), *(name[:index] for index, word in enumerate(name) if word == ",")]
            for form in (name, *(form for form in others if form in self._names)):
                for wording in _wordings(form):
                    cited.setdefault(wording, set()).add(qualifier)
        return cited

    def _spans(self, words: Words, cited: dict[Words, set[str | None]]) -> Iterator[tuple[int, int]]:
        """Where known or cited names stand, from left to right and the longest first."""
        longest = max([self._longest, *map(len, cited)])
        for start in range(len(words)):
            for end in range(min(len(words), start + longest), start, -1):
                if words[start:end] in cited or words[start:end] in self._names:
                    yield start, end


def _stated_after(words: Words, index: int, name_starts: set[int], cited_with: set[str | None]) -> str | None:
    """The qualifier that a sentence gives to the name ending at `index`: "lactate, high" or "lactate is high"."""
    while index < len(words) and (words[index] in LINKS or words[index] in GENERIC or words[index] in ",("):
        index += 1
    rest = words[index:]
    if rest and NUMBER.fullmatch(rest[0]) and index not in name_starts:
        return rest[0] if any(NUMBER.fullmatch(qualifier or "") for qualifier in cited_with) else None
    qualifier, size = qualifier_at(rest, end=False)
    # In "lactate, low urine output" and "lactate increased the risk" the word is not about lactate.
    if index in name_starts or index + size in name_starts or rest[size : size + 1] in (("the",), ("risk",)):
        return None
    return qualifier
