"""Progress bars and status lines, for a terminal, a log file or a notebook. Only the main process shows them."""

import sys
from collections.abc import Iterable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from rich.console import Console
from tqdm import tqdm

from .distributed import is_main

SECONDS_BETWEEN_LOG_LINES = 20


def progress(items: Iterable[Any] | None, description: str, total: int | None = None, delay: float = 0) -> tqdm:
    """A bar that appears after `delay` seconds. In a log file it is redrawn seldom, and a notebook gets a widget."""
    in_notebook = Console().is_jupyter
    interval = 0.2 if in_notebook or sys.stderr.isatty() else SECONDS_BETWEEN_LOG_LINES
    bar = import_module("tqdm.notebook").tqdm if in_notebook and find_spec("ipywidgets") else tqdm
    options = {"mininterval": interval, "maxinterval": 60, "delay": delay, "disable": not is_main()}
    return bar(items, desc=f"  {description}", total=total, dynamic_ncols=True, **options)


def say(text: str, style: str | None = None) -> None:
    """Print one line of status on standard error, or under a notebook's cell."""
    if is_main():
        Console(stderr=True).print(text, style=style, highlight=False, markup=False, emoji=False, soft_wrap=True)
