"""What the stages of `gloc phenotype` share: the visits, their classes, and each system's processor and config."""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ...data import PreparedDataset
from ...data.hierarchies import Hierarchy, load_hierarchy
from ...distributed import processes
from ...errors import InputError
from ...models import HBertConfig, HBertProcessor
from ...models.code_tree import CodeTree
from ...models.configuration_hbert import VARIANTS
from ..code_trees import build_tree, leaves_of
from .phenotypes import Phenotypes, find_phenotypes
from .settings import PhenotypeSettings
from .visits import Visits, read_visits

DATASET_FOLDER = "stages/data/dataset"


@dataclass
class Study:
    """The workspace of a run in `out`. Each part is read when it is first needed."""

    out: Path
    settings: PhenotypeSettings

    def folder(self, stage: str) -> Path:
        return self.out / "stages" / stage

    @cached_property
    def dataset(self) -> PreparedDataset:
        return PreparedDataset(self.out / DATASET_FOLDER)

    @cached_property
    def hierarchy(self) -> Hierarchy:
        return load_hierarchy(self.dataset, self.settings.codes.hierarchies)

    @cached_property
    def visits(self) -> Visits:
        spill = self.folder(f"spill-{processes().process_index}")
        return read_visits(self.dataset, self.hierarchy, self.settings.codes.types, spill)

    @cached_property
    def phenotypes(self) -> Phenotypes:
        return find_phenotypes(self.visits, self.hierarchy, self.settings.classes)

    @cached_property
    def _trees(self) -> dict[bool, CodeTree]:
        """The tree of codes with their ancestors (True), and that of the codes alone (False)."""
        settings = self.settings.codes
        codes = self.visits.training_codes(settings.min_patients)
        if not (nodes := self.visits.training_nodes(self.hierarchy, settings.min_patients)):
            raise InputError(f"No code has {settings.min_patients} training patients. Lower codes.min_patients.")
        tree = build_tree(self.hierarchy, nodes, max_depth=settings.max_depth)
        return {True: tree, False: leaves_of(tree, codes)}

    def visits_for(self, system: str) -> Visits:
        """The visits as `system` reads them. A rare code that the processor cannot place stands for its ancestors.

        The processor itself places ICD and ATC codes. It must not list any other that few patients have.
        """
        if not VARIANTS[system].get("decompose", True):
            return self.visits
        tree, known = self._trees[True], set(self._trees[True].codes)
        unplaced = (code for code in self.visits.codes if not tree.find(code))
        nearest = {code: self.hierarchy.nearest(code, known) for code in unplaced}
        return replace(self.visits, stand_ins={code: nodes for code, nodes in nearest.items() if nodes})

    def processor(self, system: str) -> HBertProcessor:
        tree = self._trees[VARIANTS[system].get("decompose", True)]
        return HBertProcessor(tree, self.settings.codes.max_nodes, self.dataset.terms)

    def config(self, system: str, **fields: Any) -> HBertConfig:
        fields |= VARIANTS[system] | self.settings.model.model_dump() | self.processor(system).model_settings()
        fields |= {"data_terms": self.dataset.terms, "data_origins": [asdict(self.dataset.origin)]}
        fields["min_patients"] = self.settings.codes.min_patients
        try:
            return HBertConfig(trained_on=self.dataset.name, **fields)
        except ValueError as error:
            raise InputError(f"The model cannot be built. {error}") from None

    def shown_classes(self) -> dict[str, np.ndarray]:
        """The members of each class that is plotted and gets candidates."""
        phenotypes, settings = self.phenotypes, self.settings
        commonest = [phenotypes.names[index] for index in np.argsort(-phenotypes.training_share)[:2]]
        names = settings.results.show or list(settings.classes.cohorts) or commonest
        if unknown := [name for name in names if name not in phenotypes.names]:
            raise InputError(
                f"results.show names {unknown[0]}, which is no cohort and no trained class like {commonest[0]}."
            )
        return {name: phenotypes.members[:, [phenotypes.names.index(name)]].toarray().ravel() for name in names}
