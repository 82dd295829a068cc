"""What H-BERT is compared with."""

import numpy as np
from sklearn.linear_model import LogisticRegression

from ...progress import progress
from .phenotypes import Phenotypes
from .visits import Visits


def look_up(phenotypes: Phenotypes, rows: np.ndarray) -> np.ndarray:
    """`(rows, classes)`: 1 where the visit itself holds a code of the class."""
    return phenotypes.coded[rows].toarray().astype(np.float32)


def logistic_regression(visits: Visits, phenotypes: Phenotypes, rows: np.ndarray) -> np.ndarray:
    """`(rows, classes)`: the log-odds of one L2 regression a class, on the codes of the visit."""
    train = visits.rows("train")
    features, asked = visits.has_code[train].astype(np.float64), visits.has_code[rows]
    labels = phenotypes.members[visits.patient[train]].tocsc()
    scores = np.zeros((len(rows), len(phenotypes.names)), np.float32)
    for column in progress(range(scores.shape[1]), "Logistic regression"):
        is_member = labels[:, [column]].toarray().ravel()
        if len(rows) and not is_member.all():
            regression = LogisticRegression(solver="liblinear", tol=1e-3).fit(features, is_member)
            scores[:, column] = regression.decision_function(asked)
    return scores
