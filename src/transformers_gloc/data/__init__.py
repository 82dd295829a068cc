"""Hospital records in, one MEDS dataset out: events at the time they were known, with labels, splits and an audit.

Names are imported on first use, so that reading a recipe does not load DuckDB.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .dataset import PreparedDataset, Task, is_prepared
    from .etl.audit import print_audit
    from .etl.leakage import refuse_leakage
    from .preparation import prepare, source_fingerprint
    from .settings import DataSettings, Threshold
    from .sources import source_path

_MODULES = {
    "DataSettings": "settings",
    "PreparedDataset": "dataset",
    "Task": "dataset",
    "Threshold": "settings",
    "is_prepared": "dataset",
    "prepare": "preparation",
    "print_audit": "etl.audit",
    "refuse_leakage": "etl.leakage",
    "source_fingerprint": "preparation",
    "source_path": "sources",
}
__all__ = [
    "DataSettings",
    "PreparedDataset",
    "Task",
    "Threshold",
    "is_prepared",
    "prepare",
    "print_audit",
    "refuse_leakage",
    "source_fingerprint",
    "source_path",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)
