"""Tables of results for the terminal."""

import json
from pathlib import Path

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ..metrics.scores import FORECAST, POOLED
from .formatting import with_interval


def print_table(console: Console, title: str, cells: dict[tuple[str, str], str]) -> None:
    """One row for each system and one column for each task, from `cells[system, task]`.

    The horizons of a time to event are many, so they get a table of their own with one row each. Other forecasts, whose
    task is a whole question, are left to the report.
    """
    by_system = {key: cell for key, cell in cells.items() if key[0] != FORECAST}
    by_horizon = {
        (task, system): cell for (system, task), cell in cells.items() if system == FORECAST and "?" not in task
    }
    for heading, part in (("system", by_system), ("time to event", by_horizon)):
        rows, columns = (list(dict.fromkeys(key[axis] for key in part)) for axis in (0, 1))
        # A paired difference has a long name, which may wrap.
        first = Column(heading, overflow="fold", no_wrap=not any(" - " in row for row in rows))
        table = Table(first, *columns, title=title, title_justify="left", box=None, min_width=len(title))
        for row in rows:
            table.add_row(Text(row), *(part.get((row, column), "") for column in columns))
        if rows:
            console.print(table)


def print_results(console: Console, folder: Path) -> None:
    """AUROC by system and task, and the share of unsupported bullets."""
    metrics = json.loads((folder / "metrics.json").read_text())
    scores = [row for row in metrics if row["metric"] == "auroc" and " - " not in row["system"]]
    cells = {(row["system"], row["task"]): with_interval(row) for row in scores}
    print_table(console, "Held-out AUROC (95% interval)", cells)
    partial = {f"direct - {row['system']}" for row in metrics if row["metric"] == "available_from"}
    paired = [row for row in metrics if row["metric"] == "auroc" and row["system"] in partial]
    cells = {(row["system"], row["task"]): with_interval(row) for row in paired}
    print_table(console, "Difference in AUROC, on the cases that have the score", cells)
    shares = {row["system"]: row for row in metrics if (row["metric"], row["task"]) == ("unsupported_share", POOLED)}
    names = {"sft_free": "free, after SFT", "reasoning_free": "free, after GRPO", "reasoning": "grounded"}
    for system, name in names.items():
        if system in shares:
            console.print(f"Unsupported bullets, {name}: {with_interval(shares[system])}", highlight=False)
    console.print(Text(f"Report: {folder / 'report.html'}"))
