"""Stage `vocabulary`: concepts, levels, ranks and frequencies, all from training patients, and the store of cases."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from ...data import PreparedDataset
from ...data.aggregates import make_shared, patient_numbers, shared_quantiles
from ...distributed import on_main
from ...errors import InputError
from ...inference.units import learn_source_units
from ...inference.workers import count_workers, map_in_workers
from ...models.ehr_events import Events
from ...models.ehr_positions import make_many_positions, pool
from ...models.ehr_vocabulary import NUM_QUANTILES, EhrVocabulary
from ...progress import say
from ..code_trees import add_ancestors
from ..concepts import find_concepts
from ..examples.cutting import write_case_store
from ..examples.questions import ask_about
from ..examples.store import CaseStore, write_cases
from ..parent import Parent
from ..runner.workspace import Workspace
from ..settings import Questions, Vocabulary

LEVEL_CUTS = (0.05, 0.2, 0.8, 0.95)
#: A concept's first values and positions, in a shuffled order of records, on which its edges and quantiles are fitted.
#: One patient can bring a hundred like values, so percentiles that people read need many more of those.
SAMPLED_VALUES, SAMPLED_POSITIONS = 500_000, 20_000
RECORDS_AT_ONCE = 128


@on_main
def build_vocabulary(workspace: Workspace, folder: Path) -> None:
    fit_vocabulary(workspace.dataset, workspace.recipe.vocabulary, workspace.recipe.questions, folder, workspace.parent)


def fit_vocabulary(
    dataset: PreparedDataset, settings: Vocabulary, questions: Questions, folder: Path, parent: Parent | None = None
) -> None:
    if not dataset.tasks:
        raise InputError("The source has no task with both outcomes, as its audit shows. Add one with --labels.")
    concepts = list(find_concepts(dataset, settings.min_patients, folder / "scratch"))
    vocabulary = EhrVocabulary(concepts, min_patients=settings.min_patients)
    if settings.ancestors:
        vocabulary = add_ancestors(vocabulary, dataset, settings.min_patients, folder / "scratch")
    if parent:
        vocabulary = parent.extend(vocabulary, dataset)
    learn_source_units(vocabulary, dataset)
    if not vocabulary.concepts:
        raise InputError(f"No code occurs in {settings.min_patients} training patients, so there is nothing to learn.")
    store, moments = write_case_store(folder, dataset, vocabulary, settings, questions)
    for task in dataset.tasks:
        if len({case.label for case in store.labelled("train", task)}) < 2:
            raise InputError(f"The training split does not have both outcomes of {task}. More patients are needed.")
    patient_of = _training_records(dataset, store)
    _fit_scales(vocabulary, store, patient_of, settings.min_patients)
    if parent:
        parent.restore_scales(vocabulary)
    _fit_frequencies(vocabulary, store, patient_of, settings)
    vocabulary.save(folder)
    asked = list(ask_about(moments, store, vocabulary, questions))
    if len({case.label for case in asked if case.split == "train"}) == 2:
        write_cases(folder, store.cases + asked)


def _training_records(dataset: PreparedDataset, store: CaseStore) -> dict[int, int]:
    """The store's training records in a shuffled order, each with the number of its patient."""
    subjects = {case.record: case.subject_id for case in store.cases if case.split == "train"}
    records = np.random.default_rng(0).permutation(sorted(subjects)).tolist()
    return dict(zip(records, patient_numbers(dataset, [subjects[record] for record in records]).tolist(), strict=True))


def _fit_scales(vocabulary: EhrVocabulary, store: CaseStore, patient_of: dict[int, int], min_patients: int) -> None:
    """Fill in each concept's edges, extremes and quantiles from the records of `patient_of`, in its order."""
    values, statistics = (_Samples(vocabulary.num_concepts, size) for size in (SAMPLED_VALUES, SAMPLED_POSITIONS))
    pairs = iter(patient_of.items())
    while batch := dict(islice(pairs, RECORDS_AT_ONCE)):
        events, record_of = Events.join(list(map(store.events, batch)))
        is_number, patients = ~np.isnan(events.value), np.array(list(batch.values()), np.int32)[record_of]
        values.add(events.concept[is_number], events.value[is_number], patients[is_number])
        is_wanted = statistics.wants(events.concept)
        if len(events := events[is_wanted]):
            starts, _, pooled = pool(events, record_of[is_wanted])
            statistics.add(events.concept[starts], pooled, patients[is_wanted][starts])
    for concept, sample, patients in values:
        chosen = np.array([sample.min(), *level_edges(sample), sample.max()])
        least, *edges, greatest = make_shared(chosen, sample, patients, min_patients)
        vocabulary.edges[concept], vocabulary.extremes[concept] = edges, (least, greatest)
    probabilities = (np.arange(NUM_QUANTILES) + 0.5) / NUM_QUANTILES
    count = vocabulary.quantiles.shape[1]  # A parent of format 1 ranks fewer statistics.
    for concept, sample, patients in statistics:
        vocabulary.quantiles[concept] = [
            shared_quantiles(own, patients, probabilities, min_patients) for own in sample.T[:count]
        ]


def _fit_frequencies(
    vocabulary: EhrVocabulary, store: CaseStore, patient_of: dict[int, int], settings: Vocabulary
) -> None:
    """Fill in the share of records that have each finding and each code. It is 0 for a finding of too few patients."""
    is_common, pairs = np.zeros(len(vocabulary), bool), np.zeros(0, np.int64)
    codes = np.unique(["", "", *(concept.code for concept in vocabulary.concepts)], return_inverse=True)[1]
    records_of_code, full = np.zeros(vocabulary.num_concepts), 0
    patients = (patient_of[record] for record in sorted(patient_of))

    def tokens_of(records: list[Events]) -> tuple[np.ndarray, list[int]]:
        batch = make_many_positions(records, vocabulary, settings.pool_events, settings.max_positions, with_ranks=False)
        return np.concatenate([positions.token_ids for positions in batch]), list(map(len, batch))

    workers = count_workers(torch.device("cpu"), len(patient_of))
    for tokens, lengths in map_in_workers(tokens_of, partial(store.scan, sorted(patient_of)), workers):
        record_of, full = np.arange(len(lengths)).repeat(lengths), full + lengths.count(settings.max_positions)
        patient = np.fromiter(patients, np.int64, len(lengths))[record_of]
        vocabulary.frequencies[:] += _count_once(tokens, record_of, len(vocabulary))
        records_of_code += _count_once(codes[vocabulary.concept_of[tokens]], record_of, len(records_of_code))
        # Only for a finding that is still rare must it be remembered which patients had it.
        pairs = np.union1d(pairs[~is_common[pairs >> 32]], (tokens << 32 | patient)[~is_common[tokens]])
        is_common |= np.bincount(pairs >> 32, minlength=len(vocabulary)) >= settings.min_patients
    if full:
        say(
            f"{full:,} of {len(patient_of):,} training records fill all {settings.max_positions:,} positions, "
            "and lose any older ones. Raise vocabulary.max_positions to read more."
        )
    vocabulary.frequencies[:] *= is_common / len(patient_of)
    is_shared = np.bincount(codes[vocabulary.concept_of], vocabulary.frequencies) > 0
    vocabulary.arrays["code_shares"][:] = records_of_code[codes] * is_shared[codes] / len(patient_of)


def _count_once(items: np.ndarray, record_of: np.ndarray, size: int) -> np.ndarray:
    """For each item below `size`, how many records have it."""
    pairs = np.sort(items.astype(np.int64) << 32 | record_of)
    return np.bincount(pairs[np.diff(pairs, prepend=-1) > 0] >> 32, minlength=size)


def level_edges(values: np.ndarray) -> np.ndarray:
    """Edges such that a value is below the first two, or above the last two, if the middle of its ranks is."""
    distinct, counts = np.unique(values, return_counts=True)
    middle_ranks = (counts.cumsum() - counts / 2) / len(values)
    low = np.searchsorted(middle_ranks, LEVEL_CUTS[:2], "left")
    high = np.searchsorted(middle_ranks, LEVEL_CUTS[2:], "right") - 1
    return distinct[np.concatenate([low, high]).clip(0, len(distinct) - 1)]


class _Samples:
    """About `size` rows of each concept, so that memory does not grow with the source."""

    def __init__(self, num_concepts: int, size: int):
        self.size = size
        self.counts = np.zeros(num_concepts, np.int64)
        self.concepts: list[np.ndarray] = []
        self.rows: list[np.ndarray] = []
        self.patients: list[np.ndarray] = []

    def wants(self, concepts: np.ndarray) -> np.ndarray:
        return (self.counts < self.size)[concepts]

    def add(self, concepts: np.ndarray, rows: np.ndarray, patients: np.ndarray) -> None:
        if (wanted := self.wants(concepts)).any():
            self.counts += np.bincount(concepts[wanted], minlength=len(self.counts))
            self.concepts.append(concepts[wanted])
            self.rows.append(rows[wanted])
            self.patients.append(patients[wanted])

    def __iter__(self) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each concept that has rows, with them and with the patient of each."""
        if self.rows:
            order = np.concatenate(self.concepts).astype(np.min_scalar_type(len(self.counts))).argsort(kind="stable")
            rows, patients = np.concatenate(self.rows)[order], np.concatenate(self.patients)[order]
            for concept, stop in enumerate(self.counts.cumsum().tolist()):
                if (start := stop - self.counts[concept]) < stop:
                    yield concept, rows[start:stop], patients[start:stop]
