"""The questions that a checkpoint was trained on, and what makes their probabilities calibrated."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from .ehr_events import Snapshot
from .ehr_vocabulary import words_of
from .forecast_targets import Forecast

#: Below this share of known events, the model has not read enough of the record to be trusted.
MIN_KNOWN_SHARE = 0.5


def stay_scale(hours: Any) -> np.ndarray:
    """Hours since admission on a scale along which a patient's state changes about evenly."""
    return np.log(np.add(hours, 12.0))


@dataclass
class TaskSpec:
    """One trained task, or a question that is none.

    Attributes:
        anchor, hours: It is asked `hours` after the "admission" or the "discharge". A user's own labels have no anchor.
        hours_range: Hours since admission that count as the point in the stay that it was trained for.
        threshold: The answer is Yes from this probability on.
        platt: For each answer mode, the slope and intercept that turn the model's log-odds into calibrated ones.
        is_calibrated: Whether those were fitted on enough tuning cases of each class.
        site: The fingerprint of the source of those cases. No patient can be read from it.
        prevalence: The share of Yes among those cases, or else in training.
        max_unknown_share: The largest share of unknown codes, among a record's distinct codes, that those cases had.
        usually_missed: The tests whose values could often not be read in those cases, so that the maps allow for it.
        through_stay: If it was calibrated throughout the stay: some hours since admission, each with the slope and
            intercept that correct the calibrated log-odds there. Between two of them, they are interpolated.
        forecast: What the forecaster is asked, if it answers this question in the language model's place.
        test, direction: What a question from a template asks about, and whether it will be low (-1) or high (1).
    """

    question: str
    anchor: str | None = None
    hours: float = 0
    hours_range: list[float] | None = None
    threshold: float = 0.5
    platt: dict[str, list[float]] = field(default_factory=dict)
    is_calibrated: bool = False
    site: str | None = None
    test: str | None = None
    direction: int = 0
    prevalence: float | None = None
    max_unknown_share: float = 0.2
    usually_missed: list[str] = field(default_factory=list)
    through_stay: list[list[float]] | None = None
    forecast: Forecast | None = None

    def at(self, snapshot: Snapshot) -> "TaskSpec":
        """This task with the maps that hold at the snapshot's point in the stay."""
        if not self.through_stay or snapshot.at_discharge:
            return self
        hours, *lines = np.transpose(self.through_stay)
        slope, intercept = (np.interp(stay_scale(snapshot.hours_since_admission), stay_scale(hours), y) for y in lines)
        platt = {mode: [float(slope * a), float(slope * b + intercept)] for mode, (a, b) in self.platt.items()}
        return replace(self, platt=platt)

    def probability(self, log_odds: float, mode: str) -> float:
        """The probability of Yes, from the model's log-odds in the "direct" or the "reasoning" mode."""
        slope, intercept = self.platt.get(mode, (1.0, 0.0))
        return 0.5 + 0.5 * math.tanh((slope * log_odds + intercept) / 2)

    def is_calibrated_at(self, snapshot: Snapshot) -> bool:
        """Whether this case is like those that the maps were fitted on: in its time, its patient and what was read."""
        return self.is_calibrated and self.is_trained_time(snapshot) and self.is_familiar(snapshot)

    def is_trained_time(self, snapshot: Snapshot) -> bool:
        """Whether the snapshot lies at about the point in the stay that the task was calibrated for."""
        if self.through_stay and snapshot.in_hospital:
            return snapshot.hours_since_admission <= self.through_stay[-1][0]
        if snapshot.has_died or (self.anchor and snapshot.at_discharge != (self.anchor == "discharge")):
            return False
        if self.anchor == "discharge":
            return True
        hours = snapshot.hours_since_admission
        return self.hours_range is not None and self.hours_range[0] <= hours <= self.hours_range[1]

    def is_familiar(self, snapshot: Snapshot) -> bool:
        """Whether the patient is like some in training, and nothing that could matter was left unread."""
        known = len(snapshot.events)
        return (
            not snapshot.is_implausible
            and known >= MIN_KNOWN_SHARE * (known + snapshot.num_unknown)
            and snapshot.unknown_share <= self.max_unknown_share
            and snapshot.missed_tests.issubset(self.usually_missed)
        )

    def answer_fields(self, snapshot: Snapshot) -> dict[str, Any]:
        """The keys of an answer that say what was asked, what could not be read, and whether it is calibrated."""
        return {"question": self.question, "calibrated": self.is_calibrated_at(snapshot), "unread": snapshot.unread}

    def is_asked_by(self, question: str) -> bool:
        """Whether `question` is this one, but for letter case, spacing, punctuation and "the" for "this"."""
        asked, own = (["the" if w == "this" else w for w in words_of(text)] for text in (question, self.question))
        return asked == own
