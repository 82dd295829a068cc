"""The event vocabulary: concepts, their levels, and the words for both."""

import json
import os
import re
from collections import defaultdict
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from .code_tree import CodeTree

VOCABULARY_FILE = "ehr_vocabulary.safetensors"
PAD_ID, MASK_ID, FIRST_CONCEPT_ID = 0, 1, 2

BIRTH, DEATH, ADMISSION, DISCHARGE = "MEDS_BIRTH", "MEDS_DEATH", "HOSPITAL_ADMISSION", "HOSPITAL_DISCHARGE"
EVENT_TYPES = ("observation", "demographic", "visit", "condition", "measurement", "drug", "procedure", "device")
STATISTICS = ("last", "first", "least", "greatest", "mean", "sd", "sum", "change", "late_mean", "count", "hours_since")
NUM_QUANTILES = 64

TRENDS = ("falling", "rising")
#: The qualifiers of each scale. Without a reference range a level is relative to the cohort, and never "normal".
QUALIFIERS = {
    "none": (),
    "course": ("short course", "long course"),
    "range": ("very low", "low", "normal", "high", "very high", *TRENDS),
    "cohort": (*(f"{level} for the cohort" for level in ("very low", "low", "typical", "high", "very high")), *TRENDS),
}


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


def number_key(value: float, unit: str) -> str:
    """How a code with few values names one of them."""
    return f"{value:g} {unit}".strip()


def words_of(text: str) -> list[str]:
    """Text without its letter case, spacing and the punctuation that carries no meaning."""
    return re.findall(r"\d+(?:\.\d+)?|\w+|[<>=+%#]", text.casefold())


class EhrVocabulary:
    """Token ids run through padding, mask, the bare concepts, and then each concept's qualifiers in turn.

    Attributes:
        findings: Each token as people read it, such as "Lactate, very high".
        edges: `(concepts, 4)`, the values that part the five levels.
        quantiles: `(concepts, statistics, NUM_QUANTILES)` of the training positions, against which ranks are taken.
        frequencies: `(tokens,)`, the share of training records that have each finding.
        aliases: Another site's codes, each with the known code that it stands for.
        tree: A hierarchy whose nodes are all concepts. An unknown code is read as its nearest ancestor in it.
    """

    def __init__(
        self,
        concepts: list[Concept],
        arrays: dict[str, np.ndarray] | None = None,
        aliases: dict[str, str] | None = None,
        tree: CodeTree | None = None,
    ):
        self.concepts, self.aliases, self.tree = concepts, aliases or {}, tree
        rows = [Concept("", "Padding"), Concept("", "Masked"), *concepts]
        self.num_concepts = len(rows)
        self.findings = [concept.name for concept in rows]
        self.findings += [f"{concept.name}, {word}" for concept in rows for word in QUALIFIERS[concept.scale]]
        counts = np.array([len(QUALIFIERS[concept.scale]) for concept in rows])
        self.first_qualified = len(rows) + counts.cumsum() - counts
        self.concept_of = np.concatenate([np.arange(len(rows)), np.repeat(np.arange(len(rows)), counts)])
        self.type_ids = np.array([EVENT_TYPES.index(concept.type) for concept in rows])
        self.scales = np.array([concept.scale for concept in rows])
        self.is_numeric = np.isin(self.scales, ("range", "cohort"))
        self.ranges = np.array([(concept.range_low, concept.range_high) for concept in rows], dtype=np.float32)
        # That a stay began is metadata, and no finding.
        self.is_citable = (self.type_ids != EVENT_TYPES.index("visit"))[self.concept_of]
        self.is_citable[:FIRST_CONCEPT_ID] = False

        arrays = arrays or {
            "edges": np.full((len(rows), 4), np.nan, np.float32),
            "quantiles": np.full((len(rows), len(STATISTICS), NUM_QUANTILES), np.nan, np.float32),
            "frequencies": np.zeros(len(self.findings), np.float32),
        }
        self.edges, self.quantiles, self.frequencies = arrays["edges"], arrays["quantiles"], arrays["frequencies"]

        self._ids = {
            (concept.code, concept.unit, concept.value and concept.value.lower()): index
            for index, concept in enumerate(concepts, FIRST_CONCEPT_ID)
        }
        units = defaultdict(set)
        for concept in concepts:
            if concept.unit is not None:
                units[concept.code].add(concept.unit)
        self._only_unit = {code: min(known) for code, known in units.items() if len(known) == 1}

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

    def read_as(self, code: str) -> str:
        """The code that stands for `code`: its alias or, if it is unknown, its nearest known ancestor."""
        code = self.aliases.get(code, code)
        if self.tree and (code, None, None) not in self._ids and (nearest := self.tree.find(code)):
            return self.tree.codes[nearest[0]]
        return code

    def concept_id(self, code: str, unit: str, text: str, number: float) -> int:
        """The most specific concept of an event: its bare code for an unknown unit or value, else `PAD_ID`."""
        ids, code = self._ids, self.read_as(code)
        if number == number:
            unit = unit.lower() or self._only_unit.get(code, "")
            found = ids.get((code, unit, None)) or ids.get((code, unit, number_key(number, unit)))
        else:
            found = ids.get((code, None, text.lower())) if text else None
        return found or ids.get((code, None, None), PAD_ID)

    def typed_descriptions(self) -> list[str]:
        """What the backbone embeds for each token, such as "Measurement: Lactate, very high"."""
        types = self.type_ids[self.concept_of]
        return [f"{EVENT_TYPES[kind].title()}: {text}" for kind, text in zip(types, self.findings, strict=True)]

    def save(self, folder: str | os.PathLike) -> None:
        arrays = {"edges": self.edges, "quantiles": self.quantiles, "frequencies": self.frequencies}
        concepts = json.dumps([asdict(concept) for concept in self.concepts])
        metadata = {"concepts": concepts, "aliases": json.dumps(self.aliases)}
        metadata |= {"tree": json.dumps(asdict(self.tree))} if self.tree else {}
        save_file(arrays, Path(folder) / VOCABULARY_FILE, metadata=metadata)

    @classmethod
    def load(cls, file: str | os.PathLike) -> "EhrVocabulary":
        with safe_open(file, framework="numpy") as stored:
            concepts = [Concept(**fields) for fields in json.loads(stored.metadata()["concepts"])]
            names = stored.keys()
            return cls(
                concepts,
                {name: stored.get_tensor(name) for name in names},
                json.loads(stored.metadata().get("aliases", "{}")),
                CodeTree(**json.loads(tree)) if (tree := stored.metadata().get("tree")) else None,
            )
