"""Metrics of predictions, with confidence intervals."""

from .scores import score_predictions

__all__ = ["score_predictions"]
