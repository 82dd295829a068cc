"""Code hierarchies, and the CCSR classes of diagnoses."""

from .ccsr import Ccsr
from .files import load_hierarchy
from .hierarchy import Hierarchy

__all__ = ["Ccsr", "Hierarchy", "load_hierarchy"]
