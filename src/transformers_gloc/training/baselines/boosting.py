"""LightGBM, on counts of tokens and on each variable's summaries."""

import lightgbm
import numpy as np
from scipy import sparse

from ..examples.store import Case
from ..runner.workspace import Workspace
from .cases import Results, held_out_cases, known_cases, labels_of, patient_folds
from .features import Features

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


def run_lightgbm(workspace: Workspace, tasks: list[str], features: Features) -> Results:
    for task in tasks:
        known, held_out = known_cases(workspace, task), held_out_cases(workspace, task)
        rows = features([workspace.store.events(case.record) for case in known + held_out], workspace.vocabulary)
        yield task, held_out, boost(rows, known, workspace.recipe.baselines.folds, workspace.recipe.seed)


def boost(features: sparse.csr_matrix, known: list[Case], folds: int, seed: int) -> np.ndarray:
    """Probabilities of the rows after the `known` ones: the mean over folds of patients, each stopped on its own."""
    labels, predictions = labels_of(known), []
    for train, stop in patient_folds(known, folds, seed):
        booster = lightgbm.train(
            PARAMETERS | {"seed": seed},
            lightgbm.Dataset(features[train], labels[train]),
            MAX_ROUNDS,
            valid_sets=[lightgbm.Dataset(features[stop], labels[stop])],
            callbacks=[lightgbm.early_stopping(PATIENCE, verbose=False)],
        )
        predictions.append(booster.predict(features[len(known) :]))
    return np.mean(predictions, axis=0)
