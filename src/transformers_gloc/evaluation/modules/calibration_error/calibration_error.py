"""The `evaluate` module `calibration_error`."""

from transformers_gloc.evaluation.modules import wrapping


class CalibrationError(wrapping.ProbabilityMetric):
    """The mean gap between probability and outcome over ten bins of equally many cases."""

    metric = "calibration_error"
