"""The checkpoint that a run is fine-tuned from, as one of its teachers."""

import math

import numpy as np
from sklearn.linear_model import Ridge

from ...models.ehr_tasks import TaskSpec
from ...models.ehr_vocabulary import EhrVocabulary
from ..examples.bank import Batch, PositionBank
from ..parent import Parent
from .cohort import TaskCases

#: The parent counts as much as all other teachers together where this many patients have the rarer outcome.
EVEN_PATIENTS = 25
#: The records on which a linear head is fitted.
PROBED_RECORDS = 4096


class ParentTeacher:
    """The parent's log-odds for one task, in every fold.

    Its language model learned them from a linear head on the encoder's mean state. That head is in no checkpoint, so
    it is fitted again to the parent's answers, and the many made-up records then need the encoder alone.
    """

    name = "parent model"

    def __init__(self, parent: Parent, own: TaskSpec, vocabulary: EhrVocabulary, bank: PositionBank, task: TaskCases):
        self.parent, self.vocabulary, self.bank = parent, vocabulary, bank
        self.share = math.sqrt(EVEN_PATIENTS / task.rarer_patients)
        sample = bank.take(np.random.default_rng(0).permutation(task.records)[:PROBED_RECORDS])
        answers = bank.read(lambda **inputs: parent.log_odds(own, vocabulary, inputs), sample).double().numpy()
        self.head = fit_head(self._states(sample), answers)

    def scores(self, task: int, fold: int, batch: Batch) -> np.ndarray:
        return self.head.predict(self._states(batch))

    def _states(self, batch: Batch) -> np.ndarray:
        return self.bank.read(lambda **inputs: self.parent.mean_state(self.vocabulary, inputs), batch).double().numpy()


def fit_head(states: np.ndarray, log_odds: np.ndarray) -> Ridge:
    """The linear head that gives `log_odds` from `states (records, width)`."""
    return Ridge(1e-3 * len(states) * states.var(axis=0).mean() + 1e-9).fit(states, log_odds)
