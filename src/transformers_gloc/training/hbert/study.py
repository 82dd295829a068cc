"""What the steps of `gloc phenotype` share: the visits, their classes, and each system's trained model."""

from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers

from ...data import PreparedDataset, is_prepared, prepare, source_fingerprint
from ...data.hierarchies import Hierarchy, load_hierarchy
from ...distributed import on_main, processes
from ...errors import InputError
from ...models import HBertConfig, HBertForPhenotyping, HBertForPreTraining, HBertProcessor
from ...models.code_tree import CodeTree
from ...models.configuration_hbert import VARIANTS
from ..code_trees import build_tree, leaves_of
from ..runner.stage_cache import update_stage
from .loops import finetune, pretrain
from .phenotypes import Phenotypes, find_phenotypes
from .settings import PhenotypeSettings
from .visits import Visits, read_visits


@dataclass
class Study:
    """The data and each loop's model are stages under `out`, made when they are first needed."""

    source: Path
    out: Path
    settings: PhenotypeSettings

    def folder(self, stage: str) -> Path:
        return self.out / "stages" / stage

    @cached_property
    def _data_key(self) -> str:
        return source_fingerprint(self.source, self.settings.data)

    @cached_property
    def dataset(self) -> PreparedDataset:
        if is_prepared(self.source) and not self.settings.data.model_fields_set:
            return PreparedDataset(self.source)
        make = on_main(lambda draft: prepare(self.source, draft / "dataset", self.settings.data).name)
        update_stage(
            self.folder("data"), [self._data_key], make, is_damaged=not is_prepared(self.folder("data/dataset"))
        )
        return PreparedDataset(self.folder("data/dataset"))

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
        """By whether codes are decomposed."""
        settings = self.settings.codes
        if not (codes := self.visits.training_codes(settings.min_patients)):
            raise InputError(f"No code has {settings.min_patients} training patients. Lower codes.min_patients.")
        tree = build_tree(self.hierarchy, codes, max_depth=settings.max_depth)
        return {True: tree, False: leaves_of(tree, codes)}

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

    def _inputs(self, *sections: str) -> list[Any]:
        """The data, the settings of `sections`, and the state of the files that they name."""
        files = [*self.settings.codes.hierarchies, *([self.settings.classes.ccsr] if "classes" in sections else [])]
        settings = self.settings.model_dump(mode="json", include={"seed", "codes", "model", "pretraining", *sections})
        return [self._data_key, settings, list(self.settings.classes.cohorts) if "classes" in sections else None] + [
            source_fingerprint(file) for file in files if file
        ]

    def pretrained(self, system: str) -> HBertForPreTraining:
        processor, config, seed = self.processor(system), self.config(system), self.settings.seed

        def train(draft: Path) -> None:
            transformers.set_seed(seed)
            model = HBertForPreTraining(config)
            model.hbert.graph.edges.copy_(processor.edges())
            pretrain(model, processor, self.visits, self.settings.pretraining, draft / "loop", seed)
            on_main(model.save_pretrained)(draft)

        update_stage(folder := self.folder(f"{system}_pretraining"), self._inputs(), train)
        return HBertForPreTraining.from_pretrained(folder)

    def finetuned(self, system: str) -> HBertForPhenotyping:
        processor, seed, labels = self.processor(system), self.settings.seed, dict(enumerate(self.phenotypes.names))
        label_ids = {name: index for index, name in labels.items()}
        config = self.config(system, id2label=labels, label2id=label_ids, problem_type="multi_label_classification")
        base = self.pretrained(system).hbert

        def train(draft: Path) -> None:
            transformers.set_seed(seed)
            model = HBertForPhenotyping(config)
            model.hbert.load_state_dict(base.state_dict())
            finetune(model, processor, self.visits, self.phenotypes, self.settings.finetuning, draft / "loop", seed)
            on_main(model.save_pretrained)(draft)

        update_stage(folder := self.folder(f"{system}_finetuning"), self._inputs("classes", "finetuning"), train)
        return HBertForPhenotyping.from_pretrained(folder).to(processes().device)
