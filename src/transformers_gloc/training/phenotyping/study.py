"""What the steps of `gloc phenotype` share: the visits, their classes, and each system's trained model."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers

from ... import __version__
from ...data import PreparedDataset, is_prepared, prepare, source_fingerprint
from ...data.hierarchies import Hierarchy, load_hierarchy
from ...errors import InputError
from ...models import HBertConfig, HBertForPhenotyping, HBertForPreTraining, HBertProcessor
from ...models.code_tree import CodeTree
from ...models.configuration_hbert import VARIANTS
from ..code_trees import build_tree, leaves_of
from .loops import finetune, pretrain
from .phenotypes import Phenotypes, find_phenotypes
from .settings import PhenotypeSettings
from .visits import Visits, read_visits


@dataclass
class Study:
    """Work is kept in `stages/<step>/<digest of all that it depends on>`, so a changed input finds nothing stale."""

    source: Path
    out: Path
    settings: PhenotypeSettings

    def folder(self, step: str, *inputs: Any) -> Path:
        digest = hashlib.sha256(json.dumps([__version__, self._data_key, *inputs], sort_keys=True).encode())
        return self.out / "stages" / step / digest.hexdigest()[:16]

    @cached_property
    def _data_key(self) -> str:
        return source_fingerprint(self.source, self.settings.data)

    @cached_property
    def dataset(self) -> PreparedDataset:
        if is_prepared(self.source) and not self.settings.data.model_fields_set:
            return PreparedDataset(self.source)
        folder = self.folder("data")
        return PreparedDataset(folder) if is_prepared(folder) else prepare(self.source, folder, self.settings.data)

    @cached_property
    def hierarchy(self) -> Hierarchy:
        return load_hierarchy(self.dataset, self.settings.codes.hierarchies)

    @cached_property
    def visits(self) -> Visits:
        return read_visits(self.dataset, self.hierarchy, self.settings.codes.types, self.out / "stages" / "spill")

    @cached_property
    def phenotypes(self) -> Phenotypes:
        return find_phenotypes(self.visits, self.hierarchy, self.settings.classes)

    @cached_property
    def _trees(self) -> dict[bool, CodeTree]:
        """By whether codes are decomposed."""
        settings = self.settings.codes
        if not (codes := self.visits.training_codes(settings.min_patients)):
            raise InputError(f"No code has {settings.min_patients} training patients. Lower codes.min_patients.")
        tree = build_tree(self.hierarchy, codes, self.visits.codes, settings.max_depth)
        return {True: tree, False: leaves_of(tree, codes)}

    def processor(self, system: str) -> HBertProcessor:
        return HBertProcessor(self._trees[VARIANTS[system].get("decompose", True)], self.settings.codes.max_nodes)

    def config(self, system: str, **fields: Any) -> HBertConfig:
        fields |= VARIANTS[system] | self.settings.model.model_dump() | self.processor(system).model_settings()
        try:
            return HBertConfig(trained_on=self.dataset.name, **fields)
        except ValueError as error:
            raise InputError(f"The model cannot be built. {error}") from None

    def _inputs(self, *sections: str) -> list[Any]:
        """The settings of `sections`, and the state of the files that they name."""
        files = [*self.settings.codes.hierarchies, *([self.settings.classes.ccsr] if "classes" in sections else [])]
        settings = self.settings.model_dump(mode="json", include={"seed", "codes", "model", "pretraining", *sections})
        return [settings, list(self.settings.classes.cohorts) if "classes" in sections else None] + [
            source_fingerprint(file) for file in files if file
        ]

    def pretraining_folder(self, system: str) -> Path:
        return self.folder(f"{system}_pretraining", self._inputs())

    def finetuning_folder(self, system: str) -> Path:
        return self.folder(f"{system}_finetuning", self._inputs("classes", "finetuning"))

    def pretrained(self, system: str) -> HBertForPreTraining:
        processor, seed = self.processor(system), self.settings.seed
        transformers.set_seed(seed)
        model = HBertForPreTraining(self.config(system))
        model.hbert.graph.edges.copy_(processor.edges())
        pretrain(model, processor, self.visits, self.settings.pretraining, self.pretraining_folder(system), seed)
        return model

    def finetuned(self, system: str) -> HBertForPhenotyping:
        base, seed, labels = self.pretrained(system).hbert, self.settings.seed, dict(enumerate(self.phenotypes.names))
        transformers.set_seed(seed)
        model = HBertForPhenotyping(
            self.config(
                system,
                id2label=labels,
                label2id={name: index for index, name in labels.items()},
                problem_type="multi_label_classification",
            )
        )
        model.hbert.load_state_dict(base.state_dict())
        folder = self.finetuning_folder(system)
        finetune(model, self.processor(system), self.visits, self.phenotypes, self.settings.finetuning, folder, seed)
        return model
