"""A ridge regression on the normal scores of the encoder's inputs, as a teacher.

With few outcomes it is as good as the trees, and its errors are not theirs.
"""

import math

import numpy as np
import torch
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import expit

from ...models.modeling_ehr_layers import normal_scores
from ...progress import progress
from ..examples.bank import Batch
from .cohort import LONGEST_FOLLOW_UP, Cohort, TaskCases
from .columns import SHIFT, Columns

#: It counts as much as all other teachers together where this many patients have the rarer outcome.
EVEN_PATIENTS = 6
#: Tried in turn for as long as the loss out of fold falls. They are for a loss in which each patient counts once.
PENALTIES = 100 * 0.4 ** np.arange(7)
MOST_CASES, ITERATIONS = 30_000, 30
#: The mean distance of a normal score from 0, and what that distance counts beside the score.
USUAL_DISTANCE, DISTANCE_SCALE = 0.8, 0.7
#: The intercept has no penalty, and on this scale it settles as quickly as the weights.
INTERCEPT_SCALE = 10


class RegressionTeacher:
    """Logistic for a label, and with a constant hazard for a time to event.

    A statistic counts by its score and by its distance from the median. A concept's statistics share one penalty, so
    that a fact with a single column, such as age, is not shrunk more than a test with many.
    """

    name = "ridge regression"

    def __init__(self, cohort: Cohort, columns: Columns, task: TaskCases, seed: int):
        self.share, self.columns = math.sqrt(EVEN_PATIENTS / task.rarer_patients), columns
        is_column = columns.places >= 0
        blocks, statistics = is_column.nonzero()
        self.is_token, self.scales = statistics == 0, (is_column.sum(1)[blocks] ** -0.5).astype(np.float32)
        self.weights = self._fit(cohort, task, np.random.default_rng(seed))

    def scores(self, task: int, fold: int, batch: Batch) -> np.ndarray:
        weights = self.weights[:, fold]
        return self._features(self.columns(batch)) @ weights[1:] + weights[0]

    def _features(self, rows: sparse.csr_matrix) -> sparse.csr_matrix:
        """Two columns for each of `rows`, side by side."""
        is_token, scales = self.is_token[rows.indices], self.scales[rows.indices]
        scores = normal_scores(torch.from_numpy((rows.data - SHIFT).clip(-1, 1))).numpy()
        distances = DISTANCE_SCALE * (np.abs(scores) - USUAL_DISTANCE) * ~is_token
        values = np.column_stack([np.where(is_token, 1, scores) * scales, distances * scales]).ravel()
        places = np.column_stack([2 * rows.indices, 2 * rows.indices + 1]).ravel()
        return sparse.csr_matrix((values, places, 2 * rows.indptr), (rows.shape[0], 2 * rows.shape[1]))

    def _fit(self, cohort: Cohort, task: TaskCases, random: np.random.Generator) -> np.ndarray:
        """`(1 + features, folds)`: the intercept and weights of all folds, which share each pass over the rows."""
        cases = np.flatnonzero(~np.isnan(task.labels) | bool(task.horizon_hours))
        cases, times = np.unique(random.permutation(cases.repeat(task.repeats[cases]))[:MOST_CASES], return_counts=True)
        features = self._features(self.columns.of_records(task.records[cases]))
        events, exposure = task.exposed(LONGEST_FOLLOW_UP) if task.horizon_hours else (task.labels, None)
        events, centre = events[cases, None].astype(np.float32), np.asarray(features.mean(0))[0]
        is_inside = task.folds[cases, None] == np.arange(cohort.folds)
        draws = times[:, None] * min(1, task.patients / len(cases))
        counts, at_risk = ~is_inside * draws, 1 - events if exposure is None else exposure[cases, None]
        usual = np.log((draws * events).sum() / (draws * at_risk).sum())

        def plain(weights: np.ndarray) -> np.ndarray:
            """The search is on centred features, and about the usual risk."""
            weights = weights.reshape(-1, cohort.folds)
            return np.vstack([usual + INTERCEPT_SCALE * weights[0] - centre @ weights[1:], weights[1:]], dtype="f")

        def losses(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """Each case's loss in each fold, and its slope."""
            scores = (_product(features, weights[1:]) + weights[0]).astype(np.float64)
            if exposure is None:
                return np.logaddexp(0, scores) - events * scores, expit(scores) - events
            expected = at_risk * np.exp(scores.clip(max=10))
            return expected - events * scores, expected - events

        def objective(flat: np.ndarray, penalty: float) -> tuple[float, np.ndarray]:
            (values, slopes), own = losses(weights := plain(flat)), weights[1:]
            slopes = (counts * slopes).astype(np.float32)
            gradient = features.T @ slopes - centre[:, None] * slopes.sum(0) + penalty * own
            value = (counts * values).sum() + penalty / 2 * np.square(own, dtype=np.float64).sum()
            return value, np.vstack([INTERCEPT_SCALE * slopes.sum(0), gradient], dtype=np.float64).ravel()

        best, least = np.zeros((1 + features.shape[1]) * cohort.folds), np.inf
        for penalty in progress(PENALTIES, f"Ridge regression, {task.name}", delay=2):
            found = minimize(objective, best, (penalty,), "L-BFGS-B", jac=True, options={"maxiter": ITERATIONS}).x
            if (loss := (draws * losses(plain(found))[0])[is_inside].sum()) >= least:
                break
            best, least = found, loss
        return plain(best)


def _product(rows: sparse.csr_matrix, weights: np.ndarray) -> np.ndarray:
    """`rows @ weights`. With few columns, scipy takes three times as long, and uses one core."""
    places, offsets, values, table = map(torch.from_numpy, (rows.indices, rows.indptr[:-1], rows.data, weights))
    return torch.nn.functional.embedding_bag(places, table, offsets, mode="sum", per_sample_weights=values).numpy()
