"""The questions that a checkpoint was trained on, and what makes their probabilities calibrated."""

import math
from dataclasses import dataclass, field

from .ehr_events import Cut
from .ehr_vocabulary import words_of

#: Below this share of known events, the model has not read enough of the record to be trusted.
MIN_KNOWN_SHARE = 0.5


@dataclass
class TaskSpec:
    """One trained task, or a question that is none.

    Attributes:
        anchor, hours: It is asked `hours` after the "admission" or the "discharge". A user's own labels have no anchor.
        hours_range: Hours since admission that count as the point in the stay that it was trained for.
        threshold: The answer is Yes from this probability on.
        platt: For each answer mode, the slope and intercept that turn the model's log-odds into calibrated ones.
        is_calibrated: Whether those were fitted on enough tuning cases of each class.
        site: A digest that recognises the source of those cases, and from which no patient can be read.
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

    def probability(self, log_odds: float, mode: str) -> float:
        slope, intercept = self.platt.get(mode, (1.0, 0.0))
        return 0.5 + 0.5 * math.tanh((slope * log_odds + intercept) / 2)

    def is_calibrated_at(self, cut: Cut) -> bool:
        if not self.is_calibrated or len(cut.events) < MIN_KNOWN_SHARE * (len(cut.events) + cut.num_unknown):
            return False
        if self.anchor == "discharge":
            return cut.at_discharge
        if self.anchor == "admission" and cut.at_discharge:
            return False
        return self.hours_range is not None and self.hours_range[0] <= cut.hours_since_admission <= self.hours_range[1]

    def is_asked_by(self, question: str) -> bool:
        """Whether `question` is this one, but for letter case, spacing and punctuation that carries no meaning."""
        return words_of(question) == words_of(self.question)
