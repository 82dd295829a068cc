"""LightGBM on the encoder's own inputs, as a teacher. It is never part of a checkpoint."""

from collections.abc import Sequence
from typing import Any

import lightgbm
import numpy as np
from scipy import sparse
from scipy.special import logit

from ...models.ehr_positions import Positions
from ...progress import progress
from ..baselines.boosting import MAX_ROUNDS, PARAMETERS, PATIENCE
from ..baselines.cases import labels_of, patient_folds
from ..examples.store import Case

#: Splits at random thresholds add up to a smooth function, which an encoder can follow.
TEACHING: dict[str, Any] = PARAMETERS | {"extra_trees": True, "learning_rate": 0.04, "max_bin": 127}
FOLDS = 4


class TreeTeacher:
    """One task's trees. How many is chosen by cross-validation among the training patients.

    `records` may hold several augmented copies of a case, which then count together as one.
    """

    def __init__(self, records: Sequence[Positions], cases: Sequence[Case], seed: int):
        self.blocks = np.unique(np.concatenate([_blocks(record)[0] for record in records]))
        labels, copies = labels_of(cases), round(len(cases) / len(set(cases)))
        parameters = TEACHING | {name: copies * TEACHING[name] for name in ("min_data_in_leaf", "lambda_l2")}
        parameters["seed"] = seed
        self.prior = logit(labels.mean())
        data, folds = lightgbm.Dataset(self._features(records), labels), patient_folds(cases, FOLDS, seed)
        with progress(None, f"LightGBM, {cases[0].task}, choosing its size") as bar:
            callbacks: list = [lambda _: bar.update(), lightgbm.early_stopping(PATIENCE, verbose=False)]
            losses: dict[str, Any] = lightgbm.cv(parameters, data, MAX_ROUNDS, folds, callbacks=callbacks)
        rounds = len(losses["valid binary_logloss-mean"])
        with progress(None, f"LightGBM, {cases[0].task}", rounds) as bar:
            self.booster = lightgbm.train(parameters, data, rounds, callbacks=[lambda _: bar.update()])

    def log_odds(self, records: Sequence[Positions]) -> np.ndarray:
        """Those of balanced classes, like an encoder's."""
        return self.booster.predict(self._features(records), raw_score=True) - self.prior

    def _features(self, records: Sequence[Positions]) -> sparse.csr_matrix:
        blocks, values = zip(*map(_blocks, records), strict=True)
        rows = np.repeat(np.arange(len(records)), [len(found) for found in blocks])
        block, value = np.concatenate(blocks), np.concatenate(values)
        is_known, width = np.isin(block, self.blocks), value.shape[1]
        columns = self.blocks.searchsorted(block[is_known])[:, None] * width + np.arange(width)
        places = rows[is_known].repeat(width), columns.ravel()
        return sparse.csr_matrix((value[is_known].ravel(), places), (len(records), len(self.blocks) * width))


def _blocks(record: Positions) -> tuple[np.ndarray, np.ndarray]:
    """Each concept's latest position in the latest stay, and before it: its token and ranks, none of them 0."""
    blocks, first = np.unique(2 * record.inputs["ehr_concept_ids"] + (record.stays > 0), return_index=True)
    ranks = [2 + record.inputs["ehr_values"][first]] if "ehr_values" in record.inputs else []
    return blocks, np.column_stack([record.token_ids[first], *ranks]).astype(np.float32)
