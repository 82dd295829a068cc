"""The `evaluate` module `auprc`."""

from .. import wrapping


class Auprc(wrapping.ProbabilityMetric):
    """The area under the precision-recall curve, as average precision. With one class it is None."""

    metric = "auprc"
