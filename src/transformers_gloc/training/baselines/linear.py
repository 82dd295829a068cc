"""Logistic regression: on counts of tokens, and as the head on frozen text embeddings."""

from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, make_scorer
from sklearn.model_selection import GridSearchCV

from ...errors import InputError
from ..examples.store import Case
from .cases import Predict, labels_of, patient_folds

#: scikit-learn's `C`, from the strongest L2 penalty to the weakest.
INVERSE_PENALTIES = np.logspace(-4, 1, 11)
MAX_ITERATIONS = 1000


def regress(features: Any, known: list[Case], folds: int, seed: int) -> Predict:
    """A regression with the penalty that gives the least log loss over folds of patients.

    A fold that holds every case of one outcome leaves nothing to fit on, and has no say in the choice.
    """
    labels = labels_of(known)
    if np.ptp(labels) == 0:
        raise InputError(f"The {len(known)} training cases of {known[0].task} have one outcome. Take a larger sample.")
    splits = [(train, test) for train, test in patient_folds(known, folds, seed) if np.ptp(labels[train])]
    loss = make_scorer(log_loss, greater_is_better=False, response_method="predict_proba", labels=[0, 1])
    model = LogisticRegression(C=INVERSE_PENALTIES[0], max_iter=MAX_ITERATIONS)
    search = GridSearchCV(model, {"C": INVERSE_PENALTIES}, scoring=loss, cv=splits) if splits else model
    search.fit(features, labels)
    return lambda rows: search.predict_proba(rows)[:, 1]
