"""The `evaluate` module `brier`."""

from .. import wrapping


class Brier(wrapping.ProbabilityMetric):
    """The Brier score: the mean squared error of the probabilities."""

    metric = "brier"
