"""Finding the known code that another hospital's own wording stands for.

A known code can be matched only if the source lacks it. Descriptions are compared by their spelling and, with a
pretrained backbone, by their meaning. Units, values and frequencies then confirm a match or speak against it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ..data.aggregates import MIN_PATIENTS
from ..data.units import factors_between
from ..models.ehr_vocabulary import FIRST_CONCEPT_ID, EhrVocabulary
from ..models.evidence_matching import GENERIC, NUMBER, STOP, claim_words, word_set

#: The similarity from which a match is used, used if the values agree too, and suggested.
LIKELY, LIKELY_WITH_VALUES, SUGGESTED = 0.4, 0.15, 0.1
#: A match that is used is this far ahead of the next, and the two codes' shares of patients are within this ratio.
MARGIN, FREQUENCY_RATIO = 0.05, 5
#: Of each type, this many of the most frequent codes are compared. The commonest known ones are rivals of the missing.
MAX_CODES, RIVALS = 2000, 256
ALTERNATIVES = 3
_FILLER = STOP | GENERIC | word_set("diagnosi diagnosis given administered nos test lab")
#: Two descriptions must agree in these words, and in having words that begin with these prefixes.
_DECISIVE = word_set("no not denie absent negative history family allergy screening suspected urine csf stool fluid")
_PREFIXES = ("hyper", "hypo", "non")
#: The source may add these, or a number or a single letter, but it may not lack them.
_SPECIFYING = word_set("left right bilateral systolic diastolic acute chronic")

#: Gives the `(texts, width)` unit vectors of descriptions.
Embedder = Callable[[list[str]], np.ndarray]


@dataclass
class Unknown:
    """A code that the model does not know. `quantiles` are its 20th, 50th and 80th percentiles in `unit`."""

    code: str
    name: str
    type: str
    patients: int
    share: float
    unit: str = ""
    quantiles: Sequence[float] | None = None


@dataclass
class Match:
    """A source's code, and the `known` code that is or might be read in its place.

    Attributes:
        status: With the "same" words, or "likely", it is used. A "doubtful" one is only suggested, "none" has no
            suggestion, and a "reviewed" one is the user's decision.
        doubt: Why it is not used.
    """

    code: str
    known: str | None
    status: Literal["same", "likely", "doubtful", "none", "reviewed"]
    similarity: float | None = None
    doubt: str = ""
    alternatives: list[str] = field(default_factory=list)

    @property
    def is_used(self) -> bool:
        return self.known is not None and self.status != "doubtful"


def match_descriptions(
    vocabulary: EhrVocabulary, unknown: Sequence[Unknown], missing: set[str], embed: Embedder | None
) -> list[Match]:
    """The best of the `missing` known codes for each of the `unknown` ones that has any."""
    bare = {c.code: index for index, c in reversed(list(enumerate(vocabulary.concepts, FIRST_CONCEPT_ID)))}
    by_frequency = sorted(bare, key=lambda code: (-vocabulary.code_frequencies[code], code))
    matches = []
    for kind in sorted({each.type for each in unknown}):
        sources = sorted((each for each in unknown if each.type == kind), key=lambda each: -each.patients)[:MAX_CODES]
        of_kind = [code for code in by_frequency if vocabulary.concepts[bare[code] - FIRST_CONCEPT_ID].type == kind]
        if wanted := [code for code in of_kind if code in missing][:MAX_CODES]:
            known = {code: bare[code] for code in (*wanted, *of_kind[:RIVALS])}
            # A rare code is matched by its words or not at all, so it is not worth embedding.
            for is_common, embedder in ((True, embed), (False, None)):
                if own := [source for source in sources if (source.patients >= MIN_PATIENTS) == is_common]:
                    matches += _match(vocabulary, own, known, len(wanted), embedder)
    return matches


def _match(
    vocabulary: EhrVocabulary, sources: list[Unknown], known: Mapping[str, int], wanted: int, embed: Embedder | None
) -> list[Match]:
    """The first `wanted` of the `known` codes, which come with their concepts, are the missing ones."""
    codes, names = list(known), [vocabulary.findings[concept] for concept in known.values()]
    similarities = _similarities([source.name for source in sources], names, embed)
    values = np.array([_values_agree(vocabulary, source, codes) for source in sources])
    words, known_words = [_Words.of(source.name) for source in sources], list(map(_Words.of, names))
    for row, own in enumerate(words):
        for column, other in enumerate(known_words):
            if own.specific and own.specific == other.specific:
                similarities[row, column] = 1
            elif other.initials in own.specific:
                similarities[row, column] = max(similarities[row, column], LIKELY)
            if similarities[row, column] >= SUGGESTED and own.clashes_with(other):
                similarities[row, column] = 0
    scores = np.where(values < 0, similarities / 4, similarities + (LIKELY - LIKELY_WITH_VALUES) * values)

    matches = []
    for row, source in enumerate(sources):
        column, *others = np.argsort(-scores[row, :wanted], kind="stable")[: 1 + ALTERNATIVES].tolist()
        if (score := scores[row, column]) < SUGGESTED:
            continue
        is_same, agrees = words[row].specific == known_words[column].specific, values[row, column]
        rival = max(np.delete(scores[row], column).max(initial=0), np.delete(scores[:, column], row).max(initial=0))
        usual = vocabulary.arrays["code_shares"][known[codes[column]]]
        usual = np.nan_to_num(usual, nan=min(1, vocabulary.code_frequencies[codes[column]]))
        doubts = {"the values differ": agrees < 0}
        if not is_same:
            doubts |= {
                "the descriptions are far apart": score < LIKELY,
                "a word differs": agrees <= 0 and words[row].replaces_a_word_of(known_words[column]),
                "another code is as close": rival > score - MARGIN,
                "too few patients to tell": source.patients < MIN_PATIENTS,
                "the frequencies differ": not usual / FREQUENCY_RATIO <= source.share <= usual * FREQUENCY_RATIO,
            }
        doubt = next((reason for reason, holds in doubts.items() if holds), "")
        match = Match(source.code, codes[column], "doubtful" if doubt else "same" if is_same else "likely")
        match.similarity, match.doubt = round(float(similarities[row, column]), 2), doubt
        match.alternatives = [codes[other] for other in others if scores[row, other] >= SUGGESTED]
        matches.append(match)
    return matches


def _similarities(names: list[str], known: list[str], embed: Embedder | None) -> np.ndarray:
    """`(names, known)`: the cosine of their character n-grams or, with `embed`, its mean with that of the vectors."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    texts, count = [*names, *known], len(names)
    grams = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 4)).fit_transform([text or "?" for text in texts])
    similarities = (grams[:count] @ grams[count:].T).toarray()
    if embed is None:
        return similarities
    vectors = embed(texts)
    return (similarities + vectors[:count] @ vectors[count:].T) / 2


def _values_agree(vocabulary: EhrVocabulary, source: Unknown, codes: list[str]) -> list[int]:
    """For each known code, 1 if the source's values are like its own, -1 if they cannot be its, and else 0."""

    def agrees(code: str) -> int:
        if source.quantiles is None or not vocabulary.has_numbers(code):
            return -int(source.type == "measurement" and (source.quantiles is not None or vocabulary.has_numbers(code)))
        unit, (scale, offset) = vocabulary.known_unit(code, source.unit), (1.0, 0.0)
        for other in vocabulary.units_of(code) if unit is None and source.unit else ():
            if factors := factors_between(vocabulary.unit_key(code, source.unit), vocabulary.unit_key(code, other)):
                unit, (scale, offset) = other, factors
                break
        if unit is None:
            return 0
        low, median, high = np.array(source.quantiles) * scale + offset
        least, lower, upper, greatest = vocabulary.edges[vocabulary.concept_id(code, unit, "", median)]
        if median < least or median > greatest:
            return -1
        is_as_wide = high - low <= 3 * (upper - lower) and upper - lower <= 3 * (high - low)
        return int(lower <= median <= upper and is_as_wide)

    return list(map(agrees, codes))


@dataclass(frozen=True)
class _Words:
    specific: frozenset[str]
    decisive: frozenset[str]
    specifying: frozenset[str]
    initials: str | None

    @classmethod
    def of(cls, name: str) -> "_Words":
        """What follows "without" says what a diagnosis lacks, which other wordings leave out."""
        words = [word for word in claim_words(name) if word not in _FILLER]
        head = words[: words.index("without")] if "without" in words[1:] else words
        decisive = {word for word in head if word in _DECISIVE}
        decisive |= {prefix for prefix in _PREFIXES for word in head if word.startswith(prefix)}
        specifying = {word for word in head if word in _SPECIFYING or len(word) == 1 or NUMBER.fullmatch(word)}
        spelled = [word for word in claim_words(name) if word not in STOP]
        initials = "".join(word[0] for word in spelled) if len(spelled) > 2 else None
        return cls(frozenset(words), frozenset(decisive), frozenset(specifying), initials)

    def clashes_with(self, known: "_Words") -> bool:
        is_abbreviated = known.initials in self.specific
        return self.decisive != known.decisive or not (is_abbreviated or known.specifying <= self.specifying)

    def replaces_a_word_of(self, known: "_Words") -> bool:
        """As "Acute liver failure" does of "Acute kidney failure". Words that begin alike count as one."""
        own, other = ({word[:5] for word in each.specific} for each in (self, known))
        return bool(own & other and own - other and other - own)
