from transformers_gloc.evaluation.modules import wrapping


class CalibrationError(wrapping.ProbabilityMetric):
    """The mean gap between probability and outcome over ten bins of equally many cases."""
