"""The classes to learn: CCSR's and the user's cohorts. A patient's classes are the labels of each of their visits."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from ...data.hierarchies import Ccsr, Hierarchy
from ...data.spelling import standard_icd
from ...errors import InputError
from ...evaluation.metrics.phenotypes import MEANS
from ...models.code_tree import PREFIX_SYSTEMS, spelling_key
from .settings import Classes
from .visits import Visits


@dataclass
class Phenotypes:
    """`coded` is `(visits, classes)`: the visit holds a code of the class. `members` is `(patients, classes)`."""

    names: list[str]
    titles: list[str]
    coded: sparse.csr_array
    members: sparse.csr_array
    training_share: np.ndarray


def find_phenotypes(visits: Visits, hierarchy: Hierarchy, settings: Classes) -> Phenotypes:
    ccsr = Ccsr(settings.ccsr)
    # A local code has the classes of the ICD codes that it is mapped to.
    icd_codes = {n for code in visits.codes for n in hierarchy.with_ancestors(code) if n.startswith("ICD")}
    classes = [set().union(*map(ccsr.classes, hierarchy.nearest(code, icd_codes))) for code in visits.codes]
    standard = sorted(set().union(*classes))
    for name, codes in settings.cohorts.items():
        if name in (*standard, *MEANS):
            raise InputError(f"The cohort {name} has the name of a CCSR class or of a mean. Give it another.")
        for number in _at_or_below(codes, visits.codes, hierarchy):
            classes[number].add(name)

    names = [*settings.cohorts, *standard]
    column = {name: index for index, name in enumerate(names)}
    of_code = sparse.lil_array((len(visits.codes), len(names)), dtype=np.float32)
    for number, found in enumerate(classes):
        of_code[number, [column[name] for name in found]] = 1
    coded = (visits.has_code @ of_code.tocsr()) > 0
    # Where one person is several subjects, as eICU's unit stays are, each has the classes of them all.
    members = (visits.of_people.T @ (visits.of_people @ visits.of_patients @ coded)).tocsr() > 0
    is_training = visits.splits == "train"
    counts = members[is_training].sum(axis=0)
    for name, codes in settings.cohorts.items():
        if not counts[column[name]]:
            raise InputError(
                f"No training patient is in the cohort {name} ({', '.join(codes)}). "
                f"This source's codes look like {', '.join(visits.codes[:: len(visits.codes) // 3 + 1])}."
            )
    kept = np.flatnonzero(
        (visits.training_people(members) >= settings.min_patients) | (np.arange(len(names)) < len(settings.cohorts))
    )
    if not len(kept):
        raise InputError(
            f"No CCSR class has {settings.min_patients} training patients. CCSR needs ICD codes; "
            "for other codes, define classes with --cohort NAME=CODE,CODE."
        )
    titles = ccsr.titles | {name: ", ".join(codes) for name, codes in settings.cohorts.items()}
    names = [names[index] for index in kept]
    shares = counts[kept] / is_training.sum()
    return Phenotypes(names, [titles.get(name, "") for name in names], coded[:, kept], members[:, kept], shares)


def _at_or_below(wanted: list[str], codes: list[str], hierarchy: Hierarchy) -> list[int]:
    """The places of the `codes` that are one of `wanted`, lie below one, or in ICD and ATC start with one."""
    keys = {spelling_key(standard_icd(code)) for code in wanted}
    prefixes = tuple(key for key in keys if key.partition("/")[0] in PREFIX_SYSTEMS)
    # Chapters and blocks are left to the tree: `I10-I1A` starts with `I10`, and holds more than it.
    return [
        number
        for number, code in enumerate(codes)
        if any(
            key in keys or ("-" not in key and key.startswith(prefixes))
            for key in map(spelling_key, hierarchy.with_ancestors(code))
        )
    ]
