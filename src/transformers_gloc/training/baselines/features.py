"""Records as the rows of a sparse matrix: counts of tokens, or each variable's summaries."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import sparse

from ...models.ehr_events import Events
from ...models.ehr_positions import event_tokens, pool
from ...models.ehr_vocabulary import STATISTICS, EhrVocabulary

Features = Callable[[Sequence[Events], EhrVocabulary], sparse.csr_matrix]
#: Stands for a measured 0, since a sparse matrix's own zeros are missing values.
ZERO = 1e-30


def counts(records: Sequence[Events], vocabulary: EhrVocabulary) -> sparse.csr_matrix:
    """How often each token occurs, a token being a concept with one of five levels."""
    rows = [np.unique(event_tokens(events, vocabulary), return_counts=True) for events in records]
    return _matrix(rows, len(vocabulary))


def summaries(records: Sequence[Events], vocabulary: EhrVocabulary) -> sparse.csr_matrix:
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
    matrix = sparse.csr_matrix((values.astype(np.float32), columns, offsets), shape=(len(rows), width))
    return matrix[:, np.unique(columns)]
