"""How a recipe's `{auto: N}` settings follow from the data.

N is the value for a source of `PATIENTS` patients and up to `CODES` codes. It is multiplied by
(patients / PATIENTS) ** a * (codes / CODES) ** b, with the exponents and limits of its kind of setting.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow.compute as pc

from ..data import PreparedDataset
from .settings import Recipe, Section

PATIENTS, CODES = 4000, 1000


class Growth(NamedTuple):
    by_patients: float
    by_codes: float
    least: float
    most: float
    #: A width only ever doubles, so its heads still divide it.
    doubles: bool = False


STEPS, WIDTH = Growth(1 / 3, 1 / 4, 0.5, 16), Growth(1 / 4, 1 / 4, 1, 4, doubles=True)
GROWTH = {
    "max_steps": STEPS,
    "examples": STEPS,
    "hidden_size": WIDTH,
    "max_positions": Growth(0, 1 / 2, 1, 4),
    "common_concepts": Growth(0, 1 / 4, 1, 2),
}


@dataclass(frozen=True)
class DataSize:
    """The `patients` outside the held-out split, and the source's `codes`. No more codes than patients count."""

    patients: int
    codes: int

    @classmethod
    def of(cls, dataset: PreparedDataset) -> "DataSize":
        known = dataset.splits().filter(pc.field("split") != "held_out").join(dataset.patients(), "subject_id")
        return cls(len(known["patient_id"].unique()), len(dataset.codes()))

    def factor(self, growth: Growth) -> float:
        codes = max(1, min(self.codes, self.patients) / CODES)
        factor = (self.patients / PATIENTS) ** growth.by_patients * codes**growth.by_codes
        factor = min(max(factor, growth.least), growth.most)
        return 2 ** math.floor(math.log2(factor)) if growth.doubles else factor


def size_recipe(recipe: Recipe, size: DataSize) -> Recipe:
    """`recipe` with a number for each of its `auto` settings."""

    def sized(section: Section) -> Section:
        values = {key: round(getattr(section, key) * size.factor(GROWTH[key])) for key in section.auto}
        return section.model_copy(update=values | {"auto": ()})

    return recipe.model_copy(update={name: sized(each) for name, each in recipe if isinstance(each, Section)})
