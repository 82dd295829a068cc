"""What the teachers learn from: each task's cases outside the held-out split, in folds of patients."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from ..examples.bank import Batch, Mixtures, PositionBank
from ..examples.store import Case

#: At most this share of a mixed record's concepts come from the other record.
MOST_SWAPPED = 0.5
#: Follow-up counts up to this many horizons.
LONGEST_FOLLOW_UP = 3
#: A network sees the rarer outcome in at least about this share of its examples.
LEAST_SHARE = 1 / 8


@dataclass
class TaskCases:
    """One task's `cases`, censored ones included, with the `records` of the bank and the `folds` that they lie in."""

    name: str
    cases: Sequence[Case]
    records: np.ndarray
    folds: np.ndarray
    horizon_hours: float | None = None

    @cached_property
    def labels(self) -> np.ndarray:
        """1 or 0, and NaN for a case that was censored before the horizon."""
        return np.array([case.label for case in self.cases], np.float32)

    @cached_property
    def follow_up(self) -> tuple[np.ndarray, np.ndarray]:
        """Of a time to event: each case's time in horizons, and whether the event ended it."""
        hours = np.array([case.hours_followed for case in self.cases], np.float32)
        return hours / (self.horizon_hours or 1), np.array([case.is_observed for case in self.cases])

    def exposed(self, longest: float) -> tuple[np.ndarray, np.ndarray]:
        """For a constant hazard: whether the event came within `longest` horizons, and the time at risk."""
        times, is_observed = self.follow_up
        return is_observed & (times <= longest), times.clip(0.02, longest)

    @cached_property
    def repeats(self) -> np.ndarray:
        """How often each case is drawn in a pass. With censoring, drawing by the label would favour some follow-ups."""
        is_rarer = self.labels == (np.nanmean(self.labels) < 0.5)
        return np.where(is_rarer, 1 if self.horizon_hours else max(1, round(LEAST_SHARE / is_rarer.mean())), 1)

    @cached_property
    def rarer_patients(self) -> int:
        """How many patients have the rarer outcome, which is what limits a model."""
        return max(1, min(len({case.patient for case in self.cases if case.label == label}) for label in (False, True)))

    @cached_property
    def patients(self) -> int:
        return len({case.patient for case in self.cases})


@dataclass
class Cohort:
    """The `bank` holds `copies` of each of `size` records: `r` itself, and `r + size` and so on with dropout."""

    bank: PositionBank
    size: int
    copies: int
    folds: int
    tasks: list[TaskCases]

    def with_copies(self, records: np.ndarray) -> np.ndarray:
        return (self.size * np.arange(self.copies)[:, None] + records).ravel()

    def draw(
        self, groups: list[np.ndarray], group_of: np.ndarray, mixed_share: float, random: np.random.Generator
    ) -> Mixtures:
        """For each of `group_of`, a copy of a record of that group, which is mixed with another at `mixed_share`."""
        count, pairs = len(group_of), np.zeros((len(group_of), 2), np.int64)
        for number, records in enumerate(groups):
            rows = np.flatnonzero(group_of == number)
            passes = [random.permutation(records) for _ in range(len(rows) // len(records) + 1)]
            pairs[rows] = np.column_stack([np.concatenate(passes)[: len(rows)], random.choice(records, len(rows))])
        pairs += self.size * random.integers(self.copies, size=pairs.shape)
        swapped = random.uniform(0, MOST_SWAPPED, count) * (random.random(count) < mixed_share)
        return Mixtures(pairs, swapped.astype(np.float32), random.integers(1 << 62, size=count, dtype=np.uint64))


def deal_folds(tasks: Iterable[Sequence[Case]], folds: int, random: np.random.Generator) -> dict[int, int]:
    """Each patient's fold. Patients with the same outcomes are dealt in turn, so a rare one is spread evenly."""
    outcomes: dict[int, int] = {}
    for number, cases in enumerate(tasks):
        for case in cases:
            outcomes[case.patient] = outcomes.get(case.patient, 0) | bool(case.label) << number
    patients = sorted(random.permutation(list(outcomes)).tolist(), key=outcomes.__getitem__)
    return {patient: place % folds for place, patient in enumerate(patients)}


class Teacher(Protocol):
    """A model for each fold, which has not seen that fold's patients.

    Attributes:
        share: Its part of the blend, before the cases have their say.
    """

    name: str
    share: float

    def scores(self, task: int, fold: int, batch: Batch) -> np.ndarray:
        """`(records,)`, which rise with the risk about as log-odds do."""
