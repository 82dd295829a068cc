"""LightGBM, on counts of tokens and on each variable's summaries."""

from typing import Any

import lightgbm
import numpy as np
from scipy import sparse

from ...progress import progress, say
from ..examples.store import Case
from .cases import Predict, labels_of, patient_folds

PARAMETERS: dict[str, Any] = {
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
TRIAL_FOLDS = 2
FEW_PATIENTS, MANY_PATIENTS = 2000, 25_000


def sized_parameters(parameters: dict[str, Any], rows: int, patients: int) -> dict[str, Any]:
    """A leaf holds as many patients whether each has one row or many. It shrinks in a small cohort, and a large one
    gets more leaves.
    """
    factor = rows / patients * min(1, patients / FEW_PATIENTS)
    scaled = {name: max(2, round(parameters[name] * factor)) for name in ("min_data_in_leaf", "lambda_l2")}
    leaves = round(parameters["num_leaves"] * max(1, patients / MANY_PATIENTS) ** 0.5)
    return parameters | scaled | {"num_leaves": leaves}


def boost(features: sparse.csr_matrix, known: list[Case], folds: int, seed: int) -> Predict:
    """The mean of one model for each fold of patients, which is stopped early on that fold.

    The first two folds try both the best thresholds and random ones (extra trees), and all take the better kind.
    """
    parameters = sized_parameters(PARAMETERS, len(known), len({case.patient for case in known})) | {"seed": seed}
    data, task = lightgbm.Dataset(features, labels_of(known), params=parameters), known[0].task
    splits = patient_folds(known, folds, seed)

    def grow(fold: int, extra_trees: bool) -> lightgbm.Booster:
        train, stop = (data.subset(rows.tolist()) for rows in splits[fold])
        with progress(None, f"{task}, trees of fold {fold + 1}", delay=2) as bar:
            callbacks: list = [lightgbm.early_stopping(PATIENCE, verbose=False), lambda _: bar.update()]
            own = parameters | {"extra_trees": extra_trees}
            booster = lightgbm.train(own, train, MAX_ROUNDS, valid_sets=[stop], callbacks=callbacks)
        if booster.best_iteration > MAX_ROUNDS - PATIENCE:
            say(f"LightGBM was still improving on fold {fold + 1} of {task} when it reached {MAX_ROUNDS:,} trees.")
        return booster

    tried = {kind: [grow(fold, kind) for fold in range(TRIAL_FOLDS)] for kind in (False, True)}
    kind = min(tried, key=lambda kind: sum(each.best_score["valid_0"]["binary_logloss"] for each in tried[kind]))
    boosters = tried[kind] + [grow(fold, kind) for fold in range(TRIAL_FOLDS, len(splits))]
    return lambda rows: np.mean([booster.predict(rows) for booster in boosters], axis=0)
