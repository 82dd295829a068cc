"""Stage `vocabulary`: concepts, levels, ranks and frequencies, all from training patients, and the store of cases."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import duckdb
import numpy as np
import pyarrow.dataset

from ...data import PreparedDataset
from ...distributed import on_main
from ...errors import InputError
from ...models.ehr_positions import make_positions, pool
from ...models.ehr_spelling import BIRTH, DEATH, DISCHARGE
from ...models.ehr_vocabulary import NUM_QUANTILES, Concept, EhrVocabulary, number_key
from ..code_trees import add_ancestors
from ..examples.questions import ask_about
from ..examples.store import CaseStore, write_case_store, write_cases
from ..runner.workspace import Workspace
from ..settings import Questions, Vocabulary

LEVEL_CUTS = (0.05, 0.2, 0.8, 0.95)
FEW_VALUES = 5
MAX_VALUE_LENGTH = 60
#: A concept's first values and positions, in a shuffled order of records, on which its edges and quantiles are fitted.
#: One patient can bring a hundred like values, so percentiles that people read need many more of those.
SAMPLED_VALUES, SAMPLED_POSITIONS = 500_000, 20_000


@on_main
def build_vocabulary(workspace: Workspace, folder: Path) -> None:
    fit_vocabulary(workspace.dataset, workspace.recipe.vocabulary, workspace.recipe.questions, folder)


def fit_vocabulary(dataset: PreparedDataset, settings: Vocabulary, questions: Questions, folder: Path) -> None:
    if not dataset.tasks:
        raise InputError("The source has no task with both outcomes, as its audit shows. Add one with --labels.")
    vocabulary = EhrVocabulary(list(_concepts(dataset, settings.min_patients, folder)))
    if settings.ancestors:
        vocabulary = add_ancestors(vocabulary, dataset, settings.min_patients, folder / "scratch")
    if not vocabulary.concepts:
        raise InputError(f"No code occurs in {settings.min_patients} training patients, so there is nothing to learn.")
    store, moments = write_case_store(folder, dataset, vocabulary, questions)
    for task in dataset.tasks:
        if len({case.label for case in store.labelled("train", task)}) < 2:
            raise InputError(f"The training split does not have both outcomes of {task}. More patients are needed.")
    records = np.random.default_rng(0).permutation(sorted({c.record for c in store.cases if c.split == "train"}))
    _fit_scales(vocabulary, store, records)
    for record in records:
        positions = make_positions(store.events(record), vocabulary, settings.pool_events, settings.max_positions)
        vocabulary.frequencies[positions.token_ids] += 1
    vocabulary.frequencies[:] /= len(records)
    vocabulary.save(folder)
    asked = list(ask_about(moments, store, vocabulary, questions))
    if len({case.label for case in asked if case.split == "train"}) == 2:
        write_cases(folder, store.cases + asked)


def _concepts(dataset: PreparedDataset, min_patients: int, folder: Path) -> Iterator[Concept]:
    """Every code, unit and value that `min_patients` training patients share. A rarer one may identify someone."""
    if not (files := dataset.event_files_of("train")):
        raise InputError("The source has no training patients.")
    with duckdb.connect(config={"temp_directory": str(folder / "scratch"), "memory_limit": "3GB"}) as db:
        db.register("stored", pyarrow.dataset.dataset(files))
        db.execute(
            """CREATE TEMPORARY VIEW events AS SELECT * REPLACE (trim(code) AS code,
            lower(trim(coalesce(unit, ''))) AS unit, trim(text_value) AS text_value,
            if(isfinite(numeric_value), numeric_value, NULL) AS numeric_value)
            FROM stored"""
        )

        def shared(keys: str, where: str, figures: str = "") -> dict[str, list[tuple]]:
            rows = defaultdict(list)
            query = f"""SELECT code, {keys} {figures} FROM events WHERE {where} GROUP BY ALL
                        HAVING count(DISTINCT subject_id) >= ? ORDER BY ALL"""
            for code, *rest in db.execute(query, [min_patients]).fetchall():
                rows[code].append(tuple(rest))
            return rows

        codes = shared("", "true", 'count("end") > 0')
        texts = shared(
            "lower(text_value),",
            f"numeric_value IS NULL AND length(text_value) BETWEEN 1 AND {MAX_VALUE_LENGTH}",
            "min(text_value)",
        )
        numbers = shared("unit, numeric_value", "numeric_value IS NOT NULL")
        units = shared(
            "unit,",
            "numeric_value IS NOT NULL",
            f"""count(DISTINCT numeric_value) <= {FEW_VALUES}, 2 * count(coalesce(range_low, range_high)) > count(*),
            quantile_disc(range_low, 0.5), quantile_disc(range_high, 0.5)""",
        )
    known = {row["code"]: row for row in dataset.codes().to_pylist()}
    for code, [(has_ends,)] in codes.items():
        if code.partition("//")[0] in (DEATH, DISCHARGE):
            continue
        if code == BIRTH:
            yield Concept(code, "Age", "demographic", "cohort", unit="")
            continue
        bare = Concept(code, " ".join(known[code]["description"].split()), known[code]["type"])
        yield replace(bare, scale="course") if bare.type == "drug" and has_ends else bare
        for _, text in texts[code]:
            yield replace(bare, name=f"{bare.name}, {' '.join(text.split())}", value=text)
        for unit, has_few_values, has_range, low, high in units[code]:
            if has_range:
                yield replace(bare, scale="range", unit=unit, range_low=low, range_high=high)
            elif not has_few_values:
                yield replace(bare, scale="cohort", unit=unit)
            else:
                for value in dict.fromkeys(number_key(number, unit) for of, number in numbers[code] if of == unit):
                    yield replace(bare, name=f"{bare.name}, {value}", unit=unit, value=value)


def _fit_scales(vocabulary: EhrVocabulary, store: CaseStore, records: np.ndarray) -> None:
    values, statistics = (_Samples(vocabulary.num_concepts, size) for size in (SAMPLED_VALUES, SAMPLED_POSITIONS))
    for record in records:
        events = store.events(record)
        is_number = ~np.isnan(events.value)
        values.add(events.concept[is_number], events.value[is_number])
        starts, _, pooled = pool(events)
        statistics.add(events.concept[starts], pooled)
    for concept, sample in values:
        vocabulary.edges[concept] = level_edges(sample)
    probabilities = (np.arange(NUM_QUANTILES) + 0.5) / NUM_QUANTILES
    for concept, sample in statistics:
        for index, column in enumerate(np.sort(sample, axis=0).T):
            if known := np.count_nonzero(~np.isnan(column)):
                vocabulary.quantiles[concept, index] = column[(probabilities * known).astype(int)]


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

    def add(self, concepts: np.ndarray, rows: np.ndarray) -> None:
        if (wanted := self.counts[concepts] < self.size).any():
            np.add.at(self.counts, concepts[wanted], 1)
            self.concepts.append(concepts[wanted])
            self.rows.append(rows[wanted])

    def __iter__(self) -> Iterator[tuple[int, np.ndarray]]:
        if self.rows:
            rows = np.concatenate(self.rows)[np.argsort(np.concatenate(self.concepts), kind="stable")]
            for concept, sample in enumerate(np.split(rows, self.counts.cumsum()[:-1])):
                if len(sample):
                    yield concept, sample
