"""LightGBM, on counts of tokens and on each variable's summaries."""

import lightgbm
import numpy as np
from scipy import sparse

from ...progress import progress, say
from ..examples.store import Case
from .cases import Predict, labels_of, patient_folds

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


def boost(features: sparse.csr_matrix, known: list[Case], folds: int, seed: int) -> Predict:
    """The mean of one model for each fold of patients, which is stopped early on that fold."""
    labels, boosters, task = labels_of(known), [], known[0].task
    for fold, (train, stop) in enumerate(patient_folds(known, folds, seed), start=1):
        with progress(None, f"{task}, trees of fold {fold}", delay=2) as bar:
            booster = lightgbm.train(
                PARAMETERS | {"seed": seed},
                lightgbm.Dataset(features[train], labels[train]),
                MAX_ROUNDS,
                valid_sets=[lightgbm.Dataset(features[stop], labels[stop])],
                callbacks=[lightgbm.early_stopping(PATIENCE, verbose=False), lambda _, bar=bar: bar.update()],  # type: ignore[misc]
            )
        if booster.best_iteration > MAX_ROUNDS - PATIENCE:
            say(f"LightGBM was still improving on fold {fold} of {task} when it reached {MAX_ROUNDS:,} trees.")
        boosters.append(booster)
    return lambda rows: np.mean([booster.predict(rows) for booster in boosters], axis=0)
