"""The event vocabulary: concepts, their levels, and the words for both."""

import json
import os
import re
from collections import defaultdict
from dataclasses import asdict, dataclass
from enum import IntEnum
from functools import cached_property
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from .code_tree import CodeTree
from .ehr_spelling import BIRTH, canonical_code, canonical_unit, milestone_of, parse_result

VOCABULARY_FILE = "ehr_vocabulary.safetensors"
PAD_ID, MASK_ID, FIRST_CONCEPT_ID = 0, 1, 2

EVENT_TYPES = ("observation", "demographic", "visit", "condition", "measurement", "drug", "procedure", "device")
#: A recent mean or count weighs events by a half-life. A vocabulary of format 1 ranks only the first eleven.
STATISTICS = (
    *("last", "first", "least", "greatest", "mean", "sd", "sum", "change", "late_mean", "count", "hours_since"),
    *("mean_3h", "mean_12h", "count_3h", "count_12h", "recent_change", "last_change", "hours_since_first"),
)
NUM_QUANTILES = 64
#: A value is implausible this many widths of the training range outside it. An age is, much sooner.
VALUE_MARGIN, AGE_MARGIN = 2.0, 0.05
#: A test is routine if this share of training records have it.
ROUTINE = 0.9

TRENDS = ("falling", "rising")
#: The qualifiers of each scale. Without a reference range a level is relative to the cohort, and never "normal".
QUALIFIERS = {
    "none": (),
    "course": ("short course", "long course"),
    "range": ("very low", "low", "normal", "high", "very high", *TRENDS),
    "cohort": (*(f"{level} for the cohort" for level in ("very low", "low", "typical", "high", "very high")), *TRENDS),
}


class Fault(IntEnum):
    """The part of an event that a vocabulary cannot read."""

    NONE, CODE, UNIT, VALUE, NO_VALUE = range(5)


@dataclass(frozen=True)
class Concept:
    """A code on its own, with numbers in one `unit`, or with one `value` (text, or one of a few numbers)."""

    code: str
    name: str
    type: str = "observation"
    scale: str = "none"
    unit: str | None = None
    value: str | None = None
    range_low: float | None = None
    range_high: float | None = None


@dataclass(frozen=True)
class Conversion:
    """A number in another unit is `number * scale + offset` in the known `unit`.

    It is saved only if it `is_shared`, which means that enough training patients of some source had that other unit.
    """

    unit: str
    scale: float
    offset: float
    is_shared: bool = True


def number_key(value: float, unit: str, comparator: str = "") -> str:
    """How a code with few values names one of them, such as "2" or "<0.05 ng/ml"."""
    return f"{comparator}{value:g} {unit}".strip()


def text_key(text: str) -> str:
    """One key for a result in words, whatever its letter case and spacing."""
    if result := parse_result(text):
        return number_key(result[0], "", result[1])
    return " ".join(text.lower().split())


def unit_key(unit: str, code: str, name: str) -> str:
    """One key for the spellings of a unit of the test with this code and name. No dimension counts as no unit."""
    key = canonical_unit(unit, f"{code} {name}")
    return "" if key == "1" else key


def words_of(text: str) -> list[str]:
    """Text without its letter case, spacing and the punctuation that carries no meaning."""
    return re.findall(r"\d+(?:\.\d+)?|\w+|[<>=+%#]", text.casefold())


class EhrVocabulary:
    """The concepts that a model knows, with the statistics of their values in training.

    Token ids run through padding, mask, the bare concepts, and then each concept's qualifiers in turn.

    Args:
        concepts: The concepts, in the order of their ids.
        arrays: Any of `edges`, `quantiles`, `extremes`, `frequencies` and `code_shares`. The others start empty.
            The last is `(concepts,)`, the share of training records that have each concept's code.
        aliases: Another site's codes, each with the known code that it stands for.
        tree: A hierarchy whose nodes are all concepts. An unknown code is read as its nearest ancestor in it.
        min_patients: Each name and number is shared by, or averaged over, this many training patients. None for a
            vocabulary of format 1, whose numbers may be one patient's.

    Attributes:
        findings: Each token as people read it, such as "Lactate, very high".
        edges: `(concepts, 4)`, the values that part the five levels.
        quantiles: `(concepts, statistics, NUM_QUANTILES)` of the training positions, against which ranks are taken.
        extremes: `(concepts, 2)`, about the least and the greatest value in training.
        frequencies: `(tokens,)`, the share of training records that have each finding, or 0 for a very rare one.
        conversions: By known code and `unit_key`, the `Conversion` of each further unit that is read.
    """

    def __init__(
        self,
        concepts: list[Concept],
        arrays: dict[str, np.ndarray] | None = None,
        aliases: dict[str, str] | None = None,
        tree: CodeTree | None = None,
        min_patients: int | None = 5,
    ):
        self.concepts, self.aliases, self.tree, self.min_patients = concepts, aliases or {}, tree, min_patients
        self.conversions: dict[str, dict[str, Conversion]] = {}
        rows = [Concept("", "Padding"), Concept("", "Masked"), *concepts]
        self.num_concepts = len(rows)
        self.findings = [concept.name for concept in rows]
        self.findings += [f"{concept.name}, {word}" for concept in rows for word in QUALIFIERS[concept.scale]]
        counts = np.array([len(QUALIFIERS[concept.scale]) for concept in rows])
        self.first_qualified = len(rows) + counts.cumsum() - counts
        self.concept_of = np.concatenate([np.arange(len(rows)), np.repeat(np.arange(len(rows)), counts)])
        self.type_ids = np.array([EVENT_TYPES.index(concept.type) for concept in rows])
        self.scales = np.array([concept.scale for concept in rows])
        self.is_numeric, self.has_course = np.isin(self.scales, ("range", "cohort")), self.scales == "course"
        self.ranges = np.array([(concept.range_low, concept.range_high) for concept in rows], dtype=np.float32)
        # That a stay began is metadata, and no finding.
        self.is_citable = (self.type_ids != EVENT_TYPES.index("visit"))[self.concept_of]
        self.is_citable[:FIRST_CONCEPT_ID] = False

        #: The fitted arrays by name, as they are saved.
        self.arrays = {
            "edges": np.full((len(rows), 4), np.nan, np.float32),
            "quantiles": np.full((len(rows), len(STATISTICS), NUM_QUANTILES), np.nan, np.float32),
            "extremes": np.full((len(rows), 2), np.nan, np.float32),
            "code_shares": np.full(len(rows), np.nan, np.float32),
            "frequencies": np.zeros(len(self.findings), np.float32),
        } | (arrays or {})
        self.edges, self.quantiles = self.arrays["edges"], self.arrays["quantiles"]
        self.extremes, self.frequencies = self.arrays["extremes"], self.arrays["frequencies"]

        self._ids: dict[tuple[str, str | None, str | None], int] = {}
        self._names: dict[str, str] = {}
        self._units: dict[str, list[str]] = {}
        for index, concept in enumerate(concepts, FIRST_CONCEPT_ID):
            self._ids[concept.code, concept.unit, concept.value and concept.value.lower()] = index
            self._names.setdefault(concept.code, concept.name)
            if concept.unit is not None and concept.unit not in self._units.setdefault(concept.code, []):
                self._units[concept.code].append(concept.unit)
        for index, concept in enumerate(concepts, FIRST_CONCEPT_ID):
            if concept.unit is None and concept.value:
                self._ids.setdefault((concept.code, None, text_key(concept.value)), index)
        #: The codes whose events have a number or a text that the model reads, and those with one of a few numbers.
        self.valued_codes = {concept.code for concept in concepts if concept.unit is not None or concept.value}
        self.few_valued_codes = {concept.code for concept in concepts if concept.unit is not None and concept.value}

    def __len__(self) -> int:
        return len(self.findings)

    @cached_property
    def tests(self) -> dict[str, list[int]]:
        """The measurements that have levels, by name, each with its concepts: one for each code and unit."""
        tests = defaultdict(list)
        spellings: dict[tuple[str, ...], str] = {}
        for concept in np.flatnonzero(self.is_numeric & (self.type_ids == EVENT_TYPES.index("measurement"))).tolist():
            name = self.findings[concept]
            tests[spellings.setdefault(tuple(words_of(name)), name)].append(concept)
        return dict(tests)

    @property
    def aliases(self) -> dict[str, str]:
        return self._aliases

    @aliases.setter
    def aliases(self, aliases: dict[str, str]) -> None:
        self._aliases = aliases
        self.__dict__.pop("_spellings", None)

    @cached_property
    def _spellings(self) -> dict[str, str]:
        known = {canonical_code(code): code for code in reversed(self._names)}
        return known | {canonical_code(code): twin for code, twin in self.aliases.items()}

    @cached_property
    def code_frequencies(self) -> dict[str, float]:
        """How many findings of each code a training record has, on average."""
        shares, totals = np.bincount(self.concept_of, self.frequencies).tolist(), dict.fromkeys(self._names, 0.0)
        for concept, share in zip(self.concepts, shares[FIRST_CONCEPT_ID:], strict=True):
            totals[concept.code] += share
        return totals

    @cached_property
    def routine_tests(self) -> set[str]:
        """The codes with values that nearly every training record had. Format 1 can only tell by its frequencies."""
        shares = zip(self.concepts, self.arrays["code_shares"][FIRST_CONCEPT_ID:].tolist(), strict=True)
        usual = {c.code for c, share in shares if np.nan_to_num(share, nan=self.code_frequencies[c.code]) >= ROUTINE}
        return usual & self.valued_codes - {BIRTH}

    @property
    def seen_ranges(self) -> np.ndarray:
        """`(concepts, 2)`, the least and the greatest of the stored values. Format 1 has no `extremes` among them."""
        least, greatest = self.quantiles[:, STATISTICS.index("least")], self.quantiles[:, STATISTICS.index("greatest")]
        seen = np.column_stack([self.extremes, self.edges, least[:, 0], greatest[:, -1]])
        return np.stack([np.fmin.reduce(seen, axis=1), np.fmax.reduce(seen, axis=1)], axis=1)

    @cached_property
    def plausible_ranges(self) -> np.ndarray:
        """`(concepts, 2)`: a value outside these is unlike any in training. NaN where there is no limit."""
        low, high = self.seen_ranges.T
        with np.errstate(over="ignore", invalid="ignore"):
            width = np.where(high > low, high - low, np.maximum(abs(high), 1))
            ranges = np.stack([low - VALUE_MARGIN * width, high + VALUE_MARGIN * width], axis=1)
        # A quantity that was well above zero in training cannot be negative.
        ranges[:, 0] = np.where(self.edges[:, 0] > 0, np.maximum(ranges[:, 0], np.minimum(low, 0)), ranges[:, 0])
        if age := self.age_id:
            margin = AGE_MARGIN * width[age] if high[age] > low[age] else width[age] / 2
            ranges[age] = low[age] - margin, high[age] + margin
        return ranges

    @property
    def age_id(self) -> int:
        """The concept of the age, or `PAD_ID` if the training data had no births."""
        return self._ids.get((BIRTH, "", None), PAD_ID)

    def read_as(self, code: str) -> str:
        """The code that stands for `code`: its alias, its known spelling, or else its nearest known ancestor."""
        if code in self.aliases:
            return self.aliases[code]
        if code in self._names:
            return code
        if known := self._spellings.get(canonical_code(code)) or milestone_of(code):
            return known
        nearest = self.tree.find(code) if self.tree else []
        return self.tree.codes[nearest[0]] if self.tree and nearest else code

    def has_numbers(self, code: str) -> bool:
        """Whether the model reads the numbers of the known `code`, in any unit."""
        return code in self._units

    def units_of(self, code: str) -> list[str]:
        """The units of the known `code`, the commonest in training first."""
        shares: dict[str | None, float] = defaultdict(float)
        for (own, unit, _), concept in self._ids.items() if len(self._units.get(code, ())) > 1 else ():
            if own == code:
                shares[unit] += self.frequencies[self.concept_of == concept].sum()
        return sorted(self._units.get(code, ()), key=lambda unit: -shares[unit])

    def unit_key(self, code: str, unit: str) -> str:
        """One key for the spellings of a unit of the known `code`."""
        return unit_key(unit, code, self._names.get(code, ""))

    def conversion(self, code: str, unit: str) -> Conversion | None:
        """How a number of `code` in `unit` is put in a known unit, if it has to be and can be."""
        code = self.read_as(code)
        return self.conversions[code].get(self.unit_key(code, unit)) if code in self.conversions else None

    def known_unit(self, code: str, unit: str) -> str | None:
        """The unit of the known `code` that `unit` is a spelling of. With no unit, a test's only one is assumed."""
        units = self._units.get(code, [])
        if unit.lower() in units:
            return unit.lower()
        if not unit and len(units) == 1 and not any(c.is_shared for c in self.conversions.get(code, {}).values()):
            return units[0]
        return next((known for known in units if self.unit_key(code, known) == self.unit_key(code, unit)), None)

    def find(self, code: str, unit: str, text: str, number: float) -> tuple[int, Fault]:
        """The most specific concept of an event, and what of the event could not be read.

        An unknown unit or value gives the code's bare concept, and an unknown code `PAD_ID`.
        """
        ids, code = self._ids, self.read_as(code)
        result = parse_result(text) if text else None
        if text and (result or number != number):
            found = ids.get((code, None, text.lower())) or ids.get((code, None, text_key(text)))
            if found:
                return found, Fault.NONE
        fault = Fault.VALUE if text or number == number else Fault.NO_VALUE
        if number == number and code in self._units:
            if (known := self.known_unit(code, unit)) is None:
                fault = Fault.UNIT
            else:
                censored = number_key(result[0], known, result[1]) if result else None
                for value in (None, censored, number_key(number, known)):
                    if found := ids.get((code, known, value)):
                        return found, Fault.NONE
        if not (bare := ids.get((code, None, None), PAD_ID)):
            return PAD_ID, Fault.CODE
        return bare, fault if code in self.valued_codes else Fault.NONE

    def concept_id(self, code: str, unit: str, text: str, number: float) -> int:
        """The concept that `find` gives."""
        return self.find(code, unit, text, number)[0]

    def with_concepts(self, added: list[Concept]) -> "EhrVocabulary":
        """A copy with further bare concepts. Their ids follow the known concepts', before the qualified tokens."""
        quantiles = np.full((self.num_concepts + len(added), *self.quantiles.shape[1:]), np.nan, np.float32)
        extended = EhrVocabulary(
            [*self.concepts, *added], {"quantiles": quantiles}, self.aliases, self.tree, self.min_patients
        )
        at, extended.conversions = self.num_concepts, self.conversions
        for name, array in self.arrays.items():
            if name == "frequencies":
                extended.frequencies[:] = np.insert(array, at, np.zeros(len(added)))
            else:
                extended.arrays[name][:at] = array
        return extended

    def typed_descriptions(self) -> list[str]:
        """What the backbone embeds for each token, such as "Measurement: Lactate, very high"."""
        types = self.type_ids[self.concept_of]
        return [f"{EVENT_TYPES[kind].title()}: {text}" for kind, text in zip(types, self.findings, strict=True)]

    def save(self, folder: str | os.PathLike) -> None:
        """Write `VOCABULARY_FILE` into `folder`."""
        concepts = [asdict(concept) for concept in self.concepts]
        settings: dict[str, object] = {"concepts": concepts, "aliases": self.aliases, "min_patients": self.min_patients}
        settings |= {"tree": asdict(self.tree)} if self.tree else {}
        conversions = [
            (code, key, conversion.unit, conversion.scale, conversion.offset)
            for code, own in self.conversions.items()
            for key, conversion in own.items()
            if conversion.is_shared
        ]
        settings |= {"conversions": conversions} if conversions else {}
        metadata = {name: json.dumps(value) for name, value in settings.items()}
        save_file(self.arrays, Path(folder) / VOCABULARY_FILE, metadata=metadata)

    @classmethod
    def load(cls, file: str | os.PathLike) -> "EhrVocabulary":
        """Read a file that `save` wrote."""
        with safe_open(file, framework="numpy") as stored:
            settings, names = {name: json.loads(text) for name, text in stored.metadata().items()}, stored.keys()
            vocabulary = cls(
                [Concept(**fields) for fields in settings["concepts"]],
                {name: stored.get_tensor(name) for name in names},
                settings.get("aliases"),
                CodeTree(**settings["tree"]) if "tree" in settings else None,
                settings.get("min_patients"),
            )
        for code, key, *fields in settings.get("conversions", ()):
            vocabulary.conversions.setdefault(code, {})[key] = Conversion(*fields)
        return vocabulary
