"""The `evaluate` module `calibration_error`."""

from .. import wrapping


class CalibrationError(wrapping.ProbabilityMetric):
    """The mean gap between probability and outcome over ten bins of equally many cases."""

    metric = "calibration_error"
