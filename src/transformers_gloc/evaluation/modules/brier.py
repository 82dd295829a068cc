from transformers_gloc.evaluation.modules import wrapping


class Brier(wrapping.ProbabilityMetric):
    """The Brier score: the mean squared error of the probabilities."""
