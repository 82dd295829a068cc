"""Records as the rows of a sparse matrix: counts of tokens, or each variable's summaries."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from scipy import sparse
from scipy.special import expit, logit

from ...models.ehr_events import Events
from ...models.ehr_positions import event_tokens, pool
from ...models.ehr_vocabulary import STATISTICS, EhrVocabulary
from ...progress import progress
from ..examples.store import Case, sampling_shift
from ..runner.workspace import Workspace
from .cases import Predict, Results, held_out_cases, known_cases

Features = Callable[[Iterable[Events], EhrVocabulary], sparse.csr_matrix]
#: From the features of the known cases, those cases, a number of folds and a seed, to a fitted model.
Fit = Callable[[sparse.csr_matrix, list[Case], int, int], Predict]
#: Stands for a measured 0, since a sparse matrix's own zeros are missing values.
ZERO = 1e-30


def counts(records: Iterable[Events], vocabulary: EhrVocabulary) -> sparse.csr_matrix:
    """How often each token occurs, a token being a concept with one of five levels."""
    rows = [np.unique(event_tokens(events, vocabulary), return_counts=True) for events in records]
    return _matrix(rows, len(vocabulary))


def summaries(records: Iterable[Events], vocabulary: EhrVocabulary) -> sparse.csr_matrix:
    """Each concept's statistics in the latest stay, and in the last earlier one that has it."""
    records = list(records)
    events, record_of = Events.join(records)
    starts, _, statistics = pool(events, record_of)
    blocks = 2 * events.concept[starts] + (events.stay[starts] > 0)
    first = np.unique(record_of[starts] << 32 | blocks, return_index=True)[1]
    values, is_known = statistics[first], np.isfinite(statistics[first])
    columns = blocks[first, None] * len(STATISTICS) + np.arange(len(STATISTICS))
    offsets = np.append(0, np.bincount(record_of[starts[first]], is_known.sum(1), len(records)).cumsum())
    arrays = np.where(values == 0, ZERO, values)[is_known], columns[is_known], offsets.astype(np.int64)
    return sparse.csr_matrix(arrays, shape=(len(records), 2 * vocabulary.num_concepts * len(STATISTICS)))


def _matrix(rows: Sequence[tuple[np.ndarray, np.ndarray]], width: int) -> sparse.csr_matrix:
    columns, values = (np.concatenate(part) for part in zip(*rows, strict=True))
    offsets = np.cumsum([0, *(len(row) for row, _ in rows)])
    return sparse.csr_matrix((values.astype(np.float32), columns, offsets), shape=(len(rows), width))


def fit_on_features(workspace: Workspace, tasks: list[str], features: Features, fit: Fit) -> Results:
    """Fit one model for each task, and answer its held-out cases a part at a time, so that memory stays bounded."""

    def parts(cases: list[Case], description: str) -> Iterator[sparse.csr_matrix]:
        with progress(None, description, len(cases), delay=2) as bar:
            for records in workspace.store.scan(case.record for case in cases):
                yield features(records, workspace.vocabulary)
                bar.update(len(records))

    for task in tasks:
        known, held_out = known_cases(workspace, task), held_out_cases(workspace, task)
        training = sparse.vstack(list(parts(known, f"{task}, features")), format="csr")
        used = np.flatnonzero(training.getnnz(axis=0))
        training = training[:, used]
        predict = fit(training, known, workspace.recipe.baselines.folds, workspace.recipe.seed)
        found = np.concatenate([predict(part[:, used]) for part in parts(held_out, f"{task}, held_out")])
        yield task, held_out, expit(logit(found) + sampling_shift(known))
