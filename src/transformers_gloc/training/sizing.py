"""How a recipe's `{auto: N}` settings follow from the data.

N is the value for a source of `PATIENTS` patients and up to `CODES` codes. It is multiplied by
(patients / PATIENTS) ** a * (codes / CODES) ** b, with the exponents and limits of its kind of setting.
"""

import math
from dataclasses import dataclass

import pyarrow.compute as pc

from ..data import PreparedDataset
from .section import GROWTH, Growth, Section
from .settings import Recipe

PATIENTS, CODES = 4000, 1000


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
