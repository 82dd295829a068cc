"""The targets that a source offers: its tests, its codes and their families, how stays end, and users' outcomes."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from ...data import PreparedDataset
from ...data.hierarchies import load_hierarchy
from ...models.ehr_spelling import canonical_code
from ...models.ehr_vocabulary import FIRST_CONCEPT_ID, EhrVocabulary, words_of
from ...models.forecast_targets import MILESTONES, OUTCOME, TEST, Target
from .patients import Patient

CODED_TYPES = ("drug", "procedure", "condition", "device")
#: Drugs whose names start with the same words, up to this many, are a family: all doses and forms of one ingredient.
FAMILY_WORDS = 3


def find_targets(
    dataset: PreparedDataset, vocabulary: EhrVocabulary, sample: list[Patient]
) -> tuple[list[Target], dict[str, list[int]]]:
    """Every candidate, and for each code of the source the candidates that it is an occurrence of.

    A code that is too rare for the vocabulary is no target, and still counts toward its families. A unit is
    written as most of the `sample` have it, where the vocabulary has it in lower case.
    """
    written = Counter(unit for patient in sample for unit in patient.table["unit"].drop_null().unique().to_pylist())
    units = {unit.lower(): unit for unit, _ in reversed(written.most_common())}
    concepts_of, targets = defaultdict(list), []
    for index, concept in enumerate(vocabulary.concepts, FIRST_CONCEPT_ID):
        concepts_of[canonical_code(concept.code)].append(index)
        if vocabulary.is_numeric[index] and concept.type in ("measurement", "observation"):
            unit = concept.unit or ""
            targets.append(Target(TEST, concept.name, concept.code, [index], units.get(unit, unit)))
    targets += [Target(kind, kind, kind) for kind in MILESTONES]
    targets += [Target(OUTCOME, name, name) for name, task in dataset.tasks.items() if task.horizon_hours]
    occurrences = defaultdict(list)
    for kind, code, name, members in _families(dataset, vocabulary, concepts_of):
        if own := [concept for member in members for concept in concepts_of.get(canonical_code(member), ())]:
            for member in members:
                occurrences[member].append(len(targets))
            targets.append(Target(kind, name, code, sorted(own)))
    return targets, occurrences


def _families(
    dataset: PreparedDataset, vocabulary: EhrVocabulary, concepts_of: dict[str, list[int]]
) -> Iterator[tuple[str, str, str, list[str]]]:
    """The type, code, name and member codes of each known code, each node above one, and each stem of drugs' names."""
    hierarchy, below, stems = load_hierarchy(dataset), defaultdict(list), defaultdict(list)

    def name_of(code: str, default: str) -> str:
        concepts = concepts_of.get(canonical_code(code))
        return vocabulary.findings[concepts[0]] if concepts else default

    for row in dataset.codes().to_pylist():
        if row["type"] in CODED_TYPES:
            for node in hierarchy.with_ancestors(row["code"]):
                below[row["type"], node].append(row["code"])
        if row["type"] == "drug":
            words = words_of(name_of(row["code"], row["description"]))
            for count in range(1, min(len(words), FAMILY_WORDS) + 1):
                if not words[count - 1].isalpha():
                    break
                stems[" ".join(words[:count])].append(row["code"])
    for (kind, node), members in below.items():
        yield kind, node, name_of(node, hierarchy.title(node)), members
    # Of stems with the same members, the longest names them best: "sodium chloride", and not "sodium".
    for codes, stem in {tuple(members): stem for stem, members in stems.items() if len(members) > 1}.items():
        yield "drug", "", stem.capitalize(), list(codes)


def occurrences_in(codes: list[str], occurrences: dict[str, list[int]]) -> tuple[np.ndarray, np.ndarray]:
    """Each pair of a row of a record and a target that it is an occurrence of, sorted by target."""
    pairs = sorted((target, row) for row, code in enumerate(codes) for target in occurrences.get(code, ()))
    targets, rows = np.array(pairs, np.int64).reshape(-1, 2).T
    return rows, targets
