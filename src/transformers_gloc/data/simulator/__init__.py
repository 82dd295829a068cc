"""A synthetic hospital in OMOP 5.4 form, with noisy outcomes from known causes."""

from .writing import simulate

__all__ = ["simulate"]
