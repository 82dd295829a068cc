"""report.html: a run's data, results and training on one self-contained page, as aggregates only."""

import math
from collections import defaultdict
from pathlib import Path

import pyarrow as pa

from ...data.etl.leakage import describe_leak, leaks_of
from ...progress import progress
from ..metrics import subgroups
from ..metrics.decisions import CALIBRATION_METRICS, operating_points
from ..metrics.scores import FORECAST, METRICS, POOLED, Cases, is_comparator
from . import plots
from .formatting import figure, limit_notes, percent, readable
from .templates import write_page

_FEATURED = ("direct", "reasoning", "lightgbm_counts", "lightgbm_summaries")
#: Rows that have a place of their own on the page, and so none in its list of further figures.
_FACTS = (
    "calibrated",
    "threshold",
    "sampled_from",
    "available_from",
    "training_cases",
    "trained_on_sample_from",
    "resamples",
    "out_of_fold_auroc",
    "teaching_weight",
)
_SUPPORT = ("unsupported_share", "distinct_findings", "own_minus_other_support")


def write_report(
    path: Path | str,
    *,
    title: str,
    metrics: list[dict],
    predictions: dict[str, dict[str, pa.Table]],
    audit: dict,
    curves: dict[str, list[dict]],
    demographics: pa.Table,
    drivers: dict[str, list[dict]] | None = None,
) -> None:
    """Write the report. A section with nothing to show is left out.

    Args:
        metrics: The rows of metrics.json. Metrics that `score_predictions` does not give go into a table of their own.
        predictions: By system and task, for the curves and subgroups.
        audit: The dataset's audit.json.
        curves: Each stage's `log_history`.
        demographics: `subject_id`, `sex` and `birth`; the last two may be null.
        drivers: For each task, the findings that most drive its answers, as `find_drivers` gives them.
    """
    results, differences, others = _arrange([row for row in metrics if row["system"] != FORECAST])
    forecasts: dict[str, dict[str, dict]] = defaultdict(dict)
    for row in metrics:
        if row["system"] == FORECAST:
            forecasts[row["task"]][row["metric"]] = row
    facts = {metric: others.pop(metric, {}) for metric in (*_FACTS, *CALIBRATION_METRICS)}
    thresholds = {task: row["value"] for task, row in facts["threshold"].get("model", {}).items()}
    featured = [system for system in _FEATURED if system in predictions] or list(predictions)[: len(_FEATURED)]
    by_task: dict[str, dict[str, pa.Table]] = defaultdict(dict)
    for system in featured:
        for task, table in predictions[system].items():
            by_task[task][system] = table
    details = {
        task: _task_details(tables, thresholds.get(task), demographics)
        for task, tables in progress(by_task.items(), "Report", delay=2)
    }
    aurocs = {
        task: {system: row["auroc"] for system, row in systems.items() if row["auroc"]["value"] is not None}
        for task, systems in results.items()
    }
    aurocs = {task: systems for task, systems in aurocs.items() if systems}
    overall = "macro" if "macro" in results else next(iter(results), "")
    write_page(
        path,
        "report.html.jinja",
        title=title,
        audit=audit,
        core_metrics=METRICS,
        results=results,
        differences=differences,
        comparators=[system for system, tables in predictions.items() if any(map(is_comparator, tables.values()))],
        others=others,
        pooled={
            metric: {system: rows[POOLED] for system, rows in systems.items() if POOLED in rows}
            for metric, systems in others.items()
        },
        support_metrics=_SUPPORT,
        overall=overall,
        headline={system: row for system, row in aurocs.get(overall, {}).items() if system in featured},
        interval_plot=plots.interval_plot(aurocs) if aurocs else None,
        details=details,
        forecasts={task: rows for task, rows in forecasts.items() if "last_value_auroc" not in rows},
        questions={task: rows for task, rows in forecasts.items() if "last_value_auroc" in rows},
        drivers={task: findings for task, findings in (drivers or {}).items() if findings},
        facts=facts,
        calibration_metrics=CALIBRATION_METRICS,
        thresholds=thresholds,
        notes=limit_notes(metrics),
        leaks=[describe_leak(task, leak) for task, entry in audit.get("tasks", {}).items() for leak in leaks_of(entry)],
        subgroups={task: shown for task, shown in details.items() if shown["subgroups"]},
        smallest_cell=subgroups.SMALLEST_CELL,
        training={name: plots.training_plot(name, series) for name, series in _training_series(curves).items()},
        readable=readable,
        figure=figure,
        percent=percent,
    )


def _arrange(metrics: list[dict]) -> tuple[dict, dict, dict]:
    """Results and paired differences by task, system and metric; all other rows by metric, system and task."""
    scored = {(row["system"], row["task"]) for row in metrics if row["metric"] == "auroc"}
    has_one_task = len({task for _, task in scored} - {"macro"}) == 1
    results: dict = {}
    differences: dict = {}
    others: dict = {}
    rank = {system: at for at, system in enumerate(_FEATURED)}
    for row in sorted(metrics, key=lambda row: (row["task"] != "macro", rank.get(row["system"], len(rank)))):
        system, task, metric = row["system"], row["task"], row["metric"]
        if (system, task) not in scored or metric not in (*METRICS, "cases"):
            others.setdefault(metric, {}).setdefault(system, {})[task] = row
        elif not (task == "macro" and has_one_task):
            (differences if " - " in system else results).setdefault(task, {}).setdefault(system, {})[metric] = row
    return results, differences, others


def _task_details(tables: dict[str, pa.Table], threshold: float | None, demographics: pa.Table) -> dict:
    """One task's curves, table of thresholds and subgroups. The last two leave out a system scored on a sample."""
    systems = {system: Cases.from_table(table) for system, table in tables.items()}
    systems = {system: cases for system, cases in systems.items() if 0 < cases.labels.sum() < len(cases)}
    whole = {system: table for system, table in tables.items() if len(table) == len(next(iter(tables.values())))}
    compared = {system: cases for system, cases in systems.items() if system in whole}
    points = operating_points(next(iter(compared.values())), threshold) if compared else []
    return {
        "systems": list(whole),
        "curves": plots.task_plot(systems) if systems else None,
        "operating_points": points,
        "decision_curve": plots.decision_plot(compared, threshold) if points else None,
        "subgroups": subgroups.score_subgroups(whole, demographics),
    }


def _training_series(curves: dict[str, list[dict]]) -> dict[str, dict[str, list[tuple[float, float]]]]:
    """By plot title and split, the (step, value) of each stage's loss, reward and AUROC."""
    series: dict = defaultdict(lambda: defaultdict(list))
    for stage, history in curves.items():
        offset = last = 0
        for entry in history:
            step = entry.get("step", last)
            offset, last = offset + last * (step < last), step  # the phases of a stage each count from 0
            for quantity, name in (("loss", "loss"), ("reward", "reward"), ("auroc", "AUROC")):
                for key, split in ((quantity, "training"), (f"eval_{quantity}", "tuning")):
                    if isinstance(entry.get(key), (int, float)) and math.isfinite(entry[key]):
                        series[f"{readable(stage)}: {name}"][split].append((offset + step, entry[key]))
    return series
