"""Progress bars."""

import os
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

SECONDS_BETWEEN_LOG_LINES = 20


def progress(items: Iterable[Any] | None, description: str, total: int | None = None) -> tqdm:
    """The first process's bar, on standard error. Where that is a log file, it is redrawn seldom."""
    interval = 0.2 if sys.stderr.isatty() else SECONDS_BETWEEN_LOG_LINES
    options = {"mininterval": interval, "maxinterval": 60, "disable": os.environ.get("RANK", "0") != "0"}
    return tqdm(items, desc=f"  {description}", total=total, dynamic_ncols=True, **options)
