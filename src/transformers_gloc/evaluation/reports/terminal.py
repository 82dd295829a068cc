"""Tables of results for the terminal."""

import json
from pathlib import Path

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ..metrics.scores import POOLED
from .formatting import with_interval


def print_table(console: Console, title: str, cells: dict[tuple[str, str], str]) -> None:
    """One row for each system and one column for each task, from `cells[system, task]`."""
    systems, tasks = (list(dict.fromkeys(key[axis] for key in cells)) for axis in (0, 1))
    table = Table(Column("system", overflow="fold"), *tasks, title=title, title_justify="left", box=None)
    table.min_width = len(title)
    table.columns[0].no_wrap = not any(" - " in system for system in systems)  # A difference has a long name.
    for system in systems:
        table.add_row(Text(system), *(cells.get((system, task), "") for task in tasks))
    console.print(table)


def print_results(console: Console, folder: Path) -> None:
    """AUROC by system and task, and the share of unsupported bullets."""
    metrics = json.loads((folder / "metrics.json").read_text())
    scores = [row for row in metrics if row["metric"] == "auroc" and " - " not in row["system"]]
    cells = {(row["system"], row["task"]): with_interval(row) for row in scores}
    print_table(console, "Held-out AUROC (95% interval)", cells)
    shares = {row["system"]: row for row in metrics if (row["metric"], row["task"]) == ("unsupported_share", POOLED)}
    names = {"sft_free": "free, after SFT", "reasoning_free": "free, after GRPO", "reasoning": "grounded"}
    for system, name in names.items():
        if system in shares:
            console.print(f"Unsupported bullets, {name}: {with_interval(shares[system])}", highlight=False)
    console.print(Text(f"Report: {folder / 'report.html'}"))
