"""LightGBM, on counts of tokens and on each variable's summaries."""

from collections.abc import Sequence

import lightgbm
import numpy as np
from scipy import sparse

from ...models.ehr_events import Events
from ...models.ehr_positions import event_tokens, pool
from ...models.ehr_vocabulary import STATISTICS, EhrVocabulary
from ..case_store import Case

PARAMETERS = {
    "objective": "binary",
    "learning_rate": 0.03,
    "num_leaves": 15,
    "min_data_in_leaf": 40,
    "feature_fraction": 0.2,
    "bagging_fraction": 0.8,
    "bagging_freq": 1,
    "lambda_l2": 10,
    "zero_as_missing": True,
    "force_col_wise": True,
    "deterministic": True,
    "verbosity": -1,
}
MAX_ROUNDS, PATIENCE = 3000, 100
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


FEATURES = {"lightgbm_counts": counts, "lightgbm_summaries": summaries}


def _matrix(rows: Sequence[tuple[np.ndarray, np.ndarray]], width: int) -> sparse.csr_matrix:
    columns, values = (np.concatenate(part) for part in zip(*rows, strict=True))
    offsets = np.cumsum([0, *(len(row) for row, _ in rows)])
    matrix = sparse.csr_matrix((values.astype(np.float32), columns, offsets), shape=(len(rows), width))
    return matrix[:, np.unique(columns)]


def boost(features: sparse.csr_matrix, known: list[Case], folds: int, seed: int) -> np.ndarray:
    """Probabilities of the rows after the `known` ones: the mean over folds of patients, each stopped on its own."""
    if features.shape[0] == len(known):
        return np.empty(0)
    labels = np.array([case.label for case in known], dtype=np.float32)
    patients, patient_of = np.unique([case.subject_id for case in known], return_inverse=True)
    fold_of = np.random.default_rng(seed).permutation(len(patients))[patient_of] % folds
    predictions = []
    for fold in np.unique(fold_of):
        train, stop = np.flatnonzero(fold_of != fold), np.flatnonzero(fold_of == fold)
        booster = lightgbm.train(
            PARAMETERS | {"seed": seed},
            lightgbm.Dataset(features[train], labels[train]),
            MAX_ROUNDS,
            valid_sets=[lightgbm.Dataset(features[stop], labels[stop])],
            callbacks=[lightgbm.early_stopping(PATIENCE, verbose=False)],
        )
        predictions.append(booster.predict(features[len(known) :]))
    return np.mean(predictions, axis=0)
