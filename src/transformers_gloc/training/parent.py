"""The checkpoint that a run is fine-tuned from, and what each stage takes over from it."""

from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ..data import PreparedDataset
from ..data.provenance import origins_of, strictest
from ..distributed import processes
from ..evaluation.seen_patients import training_splits
from ..inference.adaptation import adapt_units, find_matches, forget_rare_aliases, source_codes
from ..inference.loading import load_pipeline
from ..models import GlocEhrConfig, GlocEhrForCausalLM, GlocEhrProcessor
from ..models.answer_scoring import direct_log_odds
from ..models.ehr_spelling import BIRTH
from ..models.ehr_tasks import TaskSpec
from ..models.ehr_vocabulary import Concept, EhrVocabulary, Fault
from ..models.forecast_targets import ForecastTargets
from ..models.modeling_forecaster import ForecastNetwork

#: The fields of the config that give the weights their shapes and their meaning, by how their names start.
_ARCHITECTURE = ("ehr_", "global_", "local_", "resampler_", "use_mean_state", "use_pointer", "selector_")
#: Those among them that follow the vocabulary or the recipe.
_NOT_INHERITED = ("ehr_vocab_size", "ehr_num_concepts", "ehr_summary_concepts", "ehr_dropout", "ehr_id_dropout")
#: The tables that have a row for each token. Any other weight that follows the vocabulary grows at its end.
_BY_TOKEN = ("descriptions", "id_embedding.weight", "finding_text")


class Parent:
    """A run's own copy of its parent, in `folder`."""

    def __init__(self, folder: Path):
        self.folder = folder
        self.config = GlocEhrConfig.from_pretrained(folder)
        self.processor = GlocEhrProcessor.from_pretrained(folder)
        self.vocabulary: EhrVocabulary = self.processor.vocabulary

    @cached_property
    def model(self) -> GlocEhrForCausalLM:
        return GlocEhrForCausalLM.from_pretrained(self.folder, dtype=torch.float32).to(processes().device).eval()

    def model_settings(self, own: dict[str, Any]) -> dict[str, Any]:
        """The run's `own` fields of the config, with the parent's architecture, sources and terms."""
        fields = self.config.to_dict()
        shapes = {key: fields[key] for key in fields if key.startswith(_ARCHITECTURE) and key not in _NOT_INHERITED}
        earlier = [origin for origin in map(asdict, origins_of(fields)) if origin not in own["data_origins"]]
        return (
            own
            | shapes
            | {
                "data_terms": self.terms_with(own["data_terms"]),
                "data_origins": own["data_origins"] + earlier,
                "fine_tuned_from": [origin.title for origin in origins_of(fields)],
                "training_splits": training_splits(self.config) | own["training_splits"],
            }
        )

    def terms_with(self, terms: str) -> str:
        earlier = (origin.terms for origin in origins_of(self.config.to_dict()))
        return strictest(terms, self.config.data_terms, self.processor.data_terms, *earlier)

    def tasks_among(self, dataset: PreparedDataset) -> dict[str, TaskSpec]:
        """For each task of `dataset` that the parent knows, by its question or else its name: the parent's own."""
        known, found = self.processor.tasks, {}
        for name, task in dataset.tasks.items():
            asked = [spec for spec in (known.get(name), *known.values()) if spec and spec.is_asked_by(task.question)]
            if spec := next(iter(asked), known.get(name)):
                found[name] = spec
        return found

    def extend(self, found: EhrVocabulary, dataset: PreparedDataset) -> EhrVocabulary:
        """The parent's vocabulary, followed by those concepts that were `found` in `dataset` and that it cannot read.

        Once its scales are fitted, `restore_scales` puts the parent's back.
        """
        ask = load_pipeline(self.folder)  # A copy, since matching changes it.
        find_matches(ask, dataset, codes := source_codes(dataset))
        old, added = ask.processor.vocabulary, dict[tuple, Concept]()
        forget_rare_aliases(old, dataset)
        adapt_units(old, dataset, codes)
        for concept in found.concepts:
            concept = replace(concept, code=old.read_as(concept.code))
            if concept.unit is not None:
                known = old.known_unit(concept.code, concept.unit)
                concept = concept if known is None else replace(concept, unit=known)
            if not _is_read(old, concept):
                added.setdefault((concept.code, concept.unit, concept.value), concept)
        # Format 1 does not say how many patients share its numbers, so neither can a vocabulary that keeps them.
        least = old.min_patients and min(old.min_patients, found.min_patients or 1)
        quantiles = np.full((old.num_concepts + len(added), *old.quantiles.shape[1:]), np.nan, np.float32)
        concepts, tree = [*old.concepts, *added.values()], old.tree or found.tree
        extended = EhrVocabulary(concepts, {"quantiles": quantiles}, old.aliases, tree, least)
        extended.conversions = old.conversions
        return extended

    def restore_scales(self, extended: EhrVocabulary) -> None:
        """A known concept keeps its levels and ranks, which the weights rely on. Both sites' values are plausible."""
        old, count = self.vocabulary, self.vocabulary.num_concepts
        extended.edges[:count], extended.quantiles[:count] = old.edges, old.quantiles
        for side, outer in enumerate((np.fmin, np.fmax)):
            extended.extremes[:count, side] = outer(extended.extremes[:count, side], old.extremes[:, side])

    def common_concepts(self, found: np.ndarray) -> np.ndarray:
        """The concepts of the parent's summary network, if it has one, and the new ones among those `found`."""
        if (summary := self.model.model.ehr_encoder.summary) is None:
            return found
        return np.append(summary.concepts.cpu().numpy(), found[found >= self.vocabulary.num_concepts])

    def token_ids(self, extended: EhrVocabulary) -> torch.Tensor:
        """The id in `extended` of each of the parent's tokens. New concepts come before the qualified tokens."""
        ids = torch.arange(len(self.vocabulary))
        return ids + (ids >= self.vocabulary.num_concepts) * (extended.num_concepts - self.vocabulary.num_concepts)

    @torch.no_grad()
    def copy_into(self, module: nn.Module, extended: EhrVocabulary, prefix: str = "") -> None:
        """Give `module` the parent's weights whose names start with `prefix`. New concepts' learned rows are zero."""
        own, learned = module.state_dict(), dict(module.named_parameters())
        for name, tensor in self.model.state_dict().items():
            if not name.startswith(prefix) or (name := name.removeprefix(prefix)) not in own:
                continue
            if own[name].shape == tensor.shape:
                own[name].copy_(tensor)
                continue
            if name in learned:
                own[name].zero_()
            known = self.token_ids(extended) if name.endswith(_BY_TOKEN) else tuple(map(slice, tensor.shape))
            own[name][known] = tensor.to(own[name])

    @torch.no_grad()
    def log_odds(self, task: TaskSpec, extended: EhrVocabulary, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        """`(records,)`: the parent's calibrated log-odds for a padded batch."""
        inputs, text = self._own_inputs(extended, inputs), self.processor.format
        prompts = [text.prompt(task.question)] * len(inputs["ehr_input_ids"])
        raw = direct_log_odds(self.model, text, prompts, self.model.model.encode_records(**inputs))
        slope, intercept = task.platt.get("direct", (1.0, 0.0))
        return slope * raw.float().cpu() + intercept

    @torch.no_grad()
    def mean_state(self, extended: EhrVocabulary, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        """`(records, ehr_hidden_size)`, from the parent's encoder."""
        return self.model.model.ehr_encoder.mean_state(**self._own_inputs(extended, inputs)).cpu()

    def _own_inputs(self, extended: EhrVocabulary, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The batch in the parent's ids, without the new concepts. A record that has no other is all padding."""
        own_ids = torch.zeros(len(extended), dtype=torch.long)
        own_ids[self.token_ids(extended)] = torch.arange(len(self.vocabulary))
        is_known = inputs["ehr_attention_mask"] & (inputs["ehr_concept_ids"] < self.vocabulary.num_concepts)
        inputs = inputs | {
            "ehr_input_ids": own_ids[inputs["ehr_input_ids"]],
            "ehr_concept_ids": inputs["ehr_concept_ids"] * is_known,
            "ehr_attention_mask": is_known | (~is_known.any(1, keepdim=True) & inputs["ehr_attention_mask"]),
        }
        return {name: tensor.to(self.model.device) for name, tensor in inputs.items() if name.startswith("ehr_")}

    @torch.no_grad()
    def start_forecaster(self, network: ForecastNetwork, number: int, targets: ForecastTargets) -> None:
        """Give member `number` of a new forecaster the weights of one of the parent's, for all that both forecast."""
        if not ((old := self.processor.forecasts) and (forecaster := self.model.model.forecaster)):
            return
        members, own = forecaster.members, network.state_dict()
        place = {(t.kind, t.code or t.name, t.unit.lower()): index for index, t in enumerate(old.targets)}
        keys = [(t.kind, t.code or t.name, t.unit.lower()) for t in targets.targets]
        pairs = torch.tensor([(new, place[key]) for new, key in enumerate(keys) if key in place]).long().view(-1, 2)
        events = pairs[pairs[:, 0] >= targets.num_tests] - torch.tensor([targets.num_tests, old.num_tests])
        for name, tensor in members[number % len(members)].state_dict().items():
            if name in ("target.weight", "event_scale.weight"):
                new_rows, old_rows = (pairs if name == "target.weight" else events).T
                own[name][new_rows] = tensor[old_rows].to(own[name])
            elif name != "usual_hazards":  # Any other grows at its end: by concepts, or by horizons.
                own[name][: len(tensor)] = tensor[: len(own[name])]

    def restore_grid(self, targets: ForecastTargets) -> None:
        """The forecaster reads a known test's values on the parent's scale."""
        if old := self.processor.forecasts:
            _, new_rows, old_rows = np.intersect1d(targets.grid_concepts, old.grid_concepts, return_indices=True)
            is_fitted = np.ptp(old.grid[old_rows], axis=1) > 0
            targets.grid[new_rows[is_fitted]] = old.grid[old_rows[is_fitted]]

    def keep_forecaster(self, model: GlocEhrForCausalLM, processor: GlocEhrProcessor) -> None:
        """For a run that has trained none: put the parent's forecaster into a finished model, as not calibrated."""
        if (old := self.processor.forecasts) and (forecaster := self.model.model.forecaster):
            processor.forecasts = replace(old, targets=[replace(each, is_calibrated=False) for each in old.targets])
            model.config.update({key: value for key, value in self.config.to_dict().items() if "forecast_" in key})
            model.model.forecaster = forecaster.to(model.device)


def _is_read(vocabulary: EhrVocabulary, concept: Concept) -> bool:
    """Whether `vocabulary` has, or can convert to, a concept for the events of `concept`."""
    code, unit = concept.code, concept.unit
    if unit is None:
        found, fault = vocabulary.find(code, "", concept.value or "", np.nan)
        return fault == Fault.NONE if concept.value else fault != Fault.CODE or code == BIRTH
    if vocabulary.conversion(code, unit):
        return True
    return any(
        (each.code, each.unit) == (code, unit) and each.value in (None, concept.value) for each in vocabulary.concepts
    )
