"""Progress bars."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

SECONDS_BETWEEN_LOG_LINES = 20


def progress(items: Iterable[Any] | None, description: str, total: int | None = None) -> tqdm:
    """A bar on standard error. Where that is a log file, it is redrawn seldom."""
    interval = 0.2 if sys.stderr.isatty() else SECONDS_BETWEEN_LOG_LINES
    return tqdm(items, desc=f"  {description}", total=total, mininterval=interval, maxinterval=60, dynamic_ncols=True)
