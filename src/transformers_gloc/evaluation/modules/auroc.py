from transformers_gloc.evaluation.modules import wrapping


class Auroc(wrapping.ProbabilityMetric):
    """The area under the ROC curve. With one class it is None."""
