"""The mean and SD of several runs' results, such as one recipe's with several seeds."""

import json
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.console import Console

from ..errors import InputError
from ..folders import write_text
from .predictions import read_predictions
from .reports.formatting import figure
from .reports.terminal import print_table

METRICS_FILE = "metrics.json"
CASE_COLUMNS = ("subject_id", "prediction_time", "boolean_value")
#: The held-out cases by system and task. The system None stands for all of a run's systems together.
HeldOut = dict[tuple[str | None, str], set[tuple]]


def summarize_runs(folders: Sequence[Path | str]) -> list[dict[str, Any]]:
    """Rows of `system, task, metric, mean, sd, runs`, where `runs` counts those in which the figure is defined.

    The SD is the sample's, and None for one run. Task `macro` is averaged within each run first.
    """
    paths = [Path(folder) for folder in folders]
    if len(paths) < 2 or len({path.resolve() for path in paths}) < len(paths):
        raise InputError("A summary needs two or more runs, each named once.")
    values: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    seen: HeldOut = {}
    for path in paths:
        figures, held_out = _read_run(path)
        differing = {task for (system, task), cases in held_out.items() if seen.get((system, task), cases) != cases}
        if seen:
            differing |= {task for _, task in seen} ^ {task for _, task in held_out}
        if differing:
            raise InputError(
                f"The held-out cases of {', '.join(sorted(differing))} in {path} differ from those of the runs before "
                "it, so their results cannot be averaged. Use the same source, data settings and sample sizes."
            )
        seen |= held_out
        for key, value in figures.items():
            values[key] += [] if value is None else [value]
    return [
        {
            **dict(zip(("system", "task", "metric"), key, strict=True)),
            "mean": statistics.fmean(runs) if runs else None,
            "sd": statistics.stdev(runs) if len(runs) > 1 else None,
            "runs": len(runs),
        }
        for key, runs in values.items()
    ]


def _read_run(folder: Path) -> tuple[dict[tuple[str, str, str], float | None], HeldOut]:
    if not ((folder / METRICS_FILE).is_file() and any(folder.glob("predictions/*/*.parquet"))):
        raise InputError(f"{folder} is no finished run: it needs {METRICS_FILE} and predictions/.")
    held_out: HeldOut = defaultdict(set)
    try:
        figures = {
            (row["system"], row["task"], row["metric"]): None if row["value"] is None else float(row["value"])
            for row in json.loads((folder / METRICS_FILE).read_text(encoding="utf-8"))
        }
        for system, tables in read_predictions(folder / "predictions").items():
            for task, table in tables.items():
                held_out[system, task] = set(zip(*(table[name].to_pylist() for name in CASE_COLUMNS), strict=True))
                held_out[None, task] |= held_out[system, task]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"The results in {folder} are damaged ({error}). Evaluate it again.") from None
    return figures, held_out


def write_summary(file: Path, rows: list[dict[str, Any]]) -> None:
    if file.suffix != ".json" or file.name == METRICS_FILE:
        raise InputError(f"The summary needs a .json file other than a run's {METRICS_FILE}, not {file}.")
    write_text(file, json.dumps(rows, indent=1, allow_nan=False))


def print_summary(console: Console, rows: list[dict[str, Any]]) -> None:
    """AUROC and AUPRC by system and task. A figure that some runs lack says how many have it."""
    most = max((row["runs"] for row in rows), default=0)
    for metric in ("auroc", "auprc"):
        cells = {(row["system"], row["task"]): _cell(row, most) for row in rows if row["metric"] == metric}
        print_table(console, f"Held-out {metric.upper()}, mean ± SD of {most} runs", cells)


def _cell(row: dict[str, Any], most: int) -> str:
    if row["mean"] is None:
        return "undefined"
    spread = "" if row["sd"] is None else f" ± {figure(row['sd'])}"
    return figure(row["mean"]) + spread + ("" if row["runs"] == most else f" ({row['runs']} of {most})")
