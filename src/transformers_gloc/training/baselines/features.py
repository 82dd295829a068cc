"""Records as the rows of a sparse matrix: counts of tokens, or each variable's summaries."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from scipy import sparse

from ...models.ehr_events import Events
from ...models.ehr_positions import event_tokens, pool
from ...models.ehr_vocabulary import STATISTICS, EhrVocabulary
from ...progress import progress
from ..examples.store import Case
from ..runner.workspace import Workspace
from .cases import Predict, Results, held_out_cases, known_cases

Features = Callable[[Iterable[Events], EhrVocabulary], sparse.csr_matrix]
#: From the features of the known cases, those cases, a number of folds and a seed, to a fitted model.
Fit = Callable[[sparse.csr_matrix, list[Case], int, int], Predict]
CASES_AT_ONCE = 10_000
#: Stands for a measured 0, since a sparse matrix's own zeros are missing values.
ZERO = 1e-30


def counts(records: Iterable[Events], vocabulary: EhrVocabulary) -> sparse.csr_matrix:
    """How often each token occurs, a token being a concept with one of five levels."""
    rows = [np.unique(event_tokens(events, vocabulary), return_counts=True) for events in records]
    return _matrix(rows, len(vocabulary))


def summaries(records: Iterable[Events], vocabulary: EhrVocabulary) -> sparse.csr_matrix:
    """Each concept's statistics in the latest stay, and in the last earlier one that has it."""
    rows = []
    for events in records:
        starts, _, statistics = pool(events)
        blocks, first = np.unique(2 * events.concept[starts] + (events.stay[starts] > 0), return_index=True)
        columns, values = blocks[:, None] * len(STATISTICS) + np.arange(len(STATISTICS)), statistics[first]
        is_known = np.isfinite(values)
        rows.append((columns[is_known], np.where(values == 0, ZERO, values)[is_known]))
    return _matrix(rows, 2 * vocabulary.num_concepts * len(STATISTICS))


def _matrix(rows: Sequence[tuple[np.ndarray, np.ndarray]], width: int) -> sparse.csr_matrix:
    columns, values = (np.concatenate(part) for part in zip(*rows, strict=True))
    offsets = np.cumsum([0, *(len(row) for row, _ in rows)])
    return sparse.csr_matrix((values.astype(np.float32), columns, offsets), shape=(len(rows), width))


def fit_on_features(workspace: Workspace, tasks: list[str], features: Features, fit: Fit) -> Results:
    """Fit one model for each task, and answer its held-out cases a part at a time, so that memory stays bounded."""

    def rows(cases: Iterable[Case]) -> sparse.csr_matrix:
        return features((workspace.store.events(case.record) for case in cases), workspace.vocabulary)

    for task in tasks:
        known, held_out = known_cases(workspace, task), held_out_cases(workspace, task)
        training = rows(progress(known, f"{task}, features", delay=2))
        used = np.unique(training.indices)
        training = training[:, used]
        predict = fit(training, known, workspace.recipe.baselines.folds, workspace.recipe.seed)
        starts = progress(range(0, len(held_out), CASES_AT_ONCE), f"{task}, held_out", delay=2)
        parts = [predict(rows(held_out[start : start + CASES_AT_ONCE])[:, used]) for start in starts]
        yield task, held_out, np.concatenate(parts)
