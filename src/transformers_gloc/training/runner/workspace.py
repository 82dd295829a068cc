"""What a stage is given: the recipe, the run's folders, and what earlier stages left there."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoConfig, AutoTokenizer

from ...data import PreparedDataset
from ...distributed import on_main
from ...errors import InputError
from ...evaluation.seen_patients import seen_subjects, splits_digest
from ...inference.adaptation import site_of
from ...models import GlocEhrConfig, GlocEhrForCausalLM, GlocEhrProcessor
from ...models.description_backbone import copy_description_backbone
from ...models.ehr_events import Events
from ...models.ehr_positions import Positions, make_many_positions
from ...models.ehr_tasks import TaskSpec
from ...models.ehr_vocabulary import VOCABULARY_FILE, EhrVocabulary
from ..code_trees import Ancestry, find_ancestry
from ..concepts import common_concepts
from ..examples.augmentation import augment
from ..examples.sampling import by_length, draw, examples_a_step
from ..examples.store import Case, CaseStore, prevalence
from ..parent import Parent
from ..settings import Augmentation, Loop, Recipe
from ..sizing import DataSize, size_recipe

#: A parent that has learned from up to this share of the patients still teaches.
MOST_SEEN = 0.05


@dataclass
class Workspace:
    given: Recipe
    out: Path

    @cached_property
    def recipe(self) -> Recipe:
        """The `given` recipe, sized to the run's data."""
        return size_recipe(self.given, DataSize.of(self.dataset))

    def folder(self, stage: str) -> Path:
        return self.out / "stages" / stage

    @property
    def model_folder(self) -> Path:
        """The calibrated model. It waits in its stage's folder while an earlier one is at the top of the run."""
        waiting = self.folder("calibration") / "model"
        return waiting if waiting.exists() else self.out / "model"

    @cached_property
    def dataset(self) -> PreparedDataset:
        return PreparedDataset(self.out / "data")

    @cached_property
    def parent(self) -> Parent | None:
        """The checkpoint that this run is fine-tuned from."""
        return Parent(self.folder("parent")) if self.recipe.parent else None

    @cached_property
    def parent_can_teach(self) -> bool:
        """Whether there is a parent that has not learned from this run's patients, so that it answers out of fold."""
        if not self.parent:
            return False
        seen = seen_subjects(self.recipe.parent, self.parent.config, self.dataset)
        return len(seen) <= MOST_SEEN * self.dataset.audit["subjects"]

    @cached_property
    def store(self) -> CaseStore:
        return CaseStore(self.folder("vocabulary"))

    @cached_property
    def vocabulary(self) -> EhrVocabulary:
        return EhrVocabulary.load(self.folder("vocabulary") / VOCABULARY_FILE)

    @cached_property
    def ancestry(self) -> Ancestry | None:
        return find_ancestry(self.dataset, self.vocabulary) if self.recipe.encoder.hierarchy else None

    @property
    def has_summary(self) -> bool:
        """Whether the encoder gains a summary network in stage `distillation`."""
        settings = self.recipe.distillation
        return bool(settings.common_concepts and settings.runs) and self.recipe.vocabulary.pool_events

    @cached_property
    def common_concepts(self) -> np.ndarray:
        found = common_concepts(self.vocabulary, self.recipe.distillation.common_concepts)
        return self.parent.common_concepts(found) if self.parent else found

    @property
    def backbone(self) -> str:
        """The name or folder of the language model as it was before any EHR stage."""
        return self.recipe.backbone.name or str(self.folder("backbone"))

    @cached_property
    def processor(self) -> GlocEhrProcessor:
        questions, settings = self.store.questions("train"), self.recipe.questions
        return GlocEhrProcessor(
            AutoTokenizer.from_pretrained(self.backbone),
            self.vocabulary,
            global_memory_size=self.recipe.interface.global_memory_size,
            pool_events=self.recipe.vocabulary.pool_events,
            max_positions=self.recipe.vocabulary.max_positions,
            current_stay_only=self.dataset.current_stay_only,
            tasks={name: TaskSpec(task.question, task.anchor, task.hours) for name, task in self.dataset.tasks.items()},
            templates=settings.templates if questions else (),
            horizons=settings.horizons if questions else (),
            template_prevalence=prevalence(questions) if questions else 0.5,
            open_questions=self.parent.processor.open_questions if self.parent else bool(self.recipe.backbone.name),
            data_terms=self.parent.terms_with(self.dataset.terms) if self.parent else self.dataset.terms,
            system_prompt=self.parent.processor.system_prompt if self.parent else False,
        )

    def model_settings(self) -> dict[str, Any]:
        """The fields that the recipe and the data add to the backbone's config."""
        encoder, width = self.recipe.encoder, AutoConfig.from_pretrained(self.backbone).hidden_size
        name = self.recipe.backbone.name
        settings = {
            **self.processor.model_settings(),
            **self.recipe.interface.model_dump(),
            **(self.ancestry.model_settings() if self.ancestry else {}),
            "ehr_description_size": min(self.recipe.descriptions.size, width),
            "ehr_hidden_size": encoder.hidden_size,
            "ehr_num_hidden_layers": encoder.num_layers,
            "ehr_num_attention_heads": encoder.num_heads,
            "ehr_value_size": encoder.value_size,
            "ehr_summary_concepts": len(self.common_concepts) * self.has_summary,
            "ehr_dropout": encoder.dropout,
            "ehr_id_dropout": encoder.id_dropout,
            "standardized": self.parent.config.standardized if self.parent else name is not None,
            "trained_on": self.dataset.name,
            "site_fingerprint": site_of(self.dataset),
            "training_splits": {site_of(self.dataset): splits_digest(self.dataset)},
            "data_terms": self.dataset.terms,
            "data_origins": [asdict(self.dataset.origin)],
            "source_reading": self.dataset.reading,
            # A relative folder could not be told from a Hub name, once the working directory has changed.
            "description_backbone": str(Path(name).resolve()) if name and Path(name).is_dir() else name,
        }
        return self.parent.model_settings(settings) if self.parent else settings

    def config(self, summary: bool = True, **changes: Any) -> GlocEhrConfig:
        """Without `summary`, the encoder is as it is before distillation."""
        changes |= {} if summary else {"ehr_summary_concepts": 0}
        backbone, settings = AutoConfig.from_pretrained(self.backbone), self.model_settings() | changes
        try:
            return GlocEhrConfig.from_backbone(backbone, attn_implementation="sdpa", **settings)
        except ValueError as error:
            raise InputError(f"The recipe's model cannot be built. {error}") from None

    def load_model(self, stage: str) -> GlocEhrForCausalLM:
        return GlocEhrForCausalLM.from_pretrained(self.folder(stage))

    @on_main
    def save_model(self, model: GlocEhrForCausalLM, folder: Path) -> None:
        """Every stage from alignment on leaves a whole checkpoint, which the pipeline can load."""
        model.config.use_cache = True  # Trainer turns it off.
        model.save_pretrained(folder)
        self.processor.save_pretrained(str(folder))
        if self.recipe.backbone.name is None:
            copy_description_backbone(self.backbone, folder)

    def schedule(self, cases: list[Case], loop: Loop, steps: int, offset: int = 0) -> list[tuple[Case, int]]:
        """The cases of a loop in their order, each with the seed of its augmentation. Tasks are drawn equally often."""
        drawn = draw(cases, steps * examples_a_step(loop), self.recipe.seed + offset, lambda case: case.task)
        return by_length(drawn, cache(self.length), loop.batch_size)

    def length(self, case: Case) -> int:
        """About how many positions the case's record has."""
        settings = self.recipe.vocabulary
        length = self.store.length(case) if settings.pool_events else len(self.store.events(case.record))
        return min(length, settings.max_positions)

    def asked(self, split: str) -> list[Case]:
        """The cases that the language model learns to answer."""
        return self.store.labelled(split) + self.store.questions(split)

    def question(self, case: Case) -> str:
        return case.question or self.dataset.tasks[str(case.task)].question

    def prompt(self, case: Case) -> list[int]:
        return self.processor.format.prompt(self.question(case))

    def events(self, case: Case, augmentation: Augmentation | None = None, seed: int = 0) -> Events:
        """A case's record. A `seed` other than 0 picks one augmentation of it, always the same."""
        events = self.store.events(case.record)
        return augment(events, augmentation, np.random.default_rng(seed)) if seed and augmentation else events

    def positions(self, case: Case, augmentation: Augmentation | None = None, seed: int = 0) -> Positions:
        """The model input of a case's `events`."""
        return self.many_positions([case], [self.events(case, augmentation, seed)])[0]

    def many_positions(self, cases: Sequence[Case], records: Sequence[Events] | None = None) -> list[Positions]:
        """The model input of each case, or of its augmented record. A batch is several times faster than its cases."""
        settings, records = self.recipe.vocabulary, records or list(map(self.events, cases))
        batch = make_many_positions(records, self.vocabulary, settings.pool_events, settings.max_positions)
        return [own.asking_about(c.test, c.direction, self.vocabulary) for c, own in zip(cases, batch, strict=True)]
