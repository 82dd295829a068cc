from .global_alignment import align_globally
from .local_alignment import align_locally

__all__ = ["align_globally", "align_locally"]
