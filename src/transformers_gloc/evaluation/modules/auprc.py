from transformers_gloc.evaluation.modules import wrapping


class Auprc(wrapping.ProbabilityMetric):
    """The area under the precision-recall curve, as average precision. With one class it is None."""
