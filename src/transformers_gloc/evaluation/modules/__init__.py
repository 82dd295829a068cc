"""The metrics as `evaluate` modules, one script each, which load offline.

>>> auroc = evaluate.load(metric_path("auroc"), keep_in_memory=True)  # doctest: +SKIP
"""

from pathlib import Path

from ...errors import InputError

NAMES = ("auroc", "auprc", "brier", "calibration_error", "evidence")


def metric_path(name: str) -> str:
    """The path to give to `evaluate.load`."""
    if name not in NAMES:
        raise InputError(f"There is no metric {name!r}. The metrics are {', '.join(NAMES)}.")
    return str(Path(__file__).parent / f"{name}.py")
