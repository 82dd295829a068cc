"""The report's plots, as SVG in data URLs. Curves are drawn on a fixed grid, so no point stands for one patient."""

import base64
from io import BytesIO
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from sklearn.metrics import precision_recall_curve, roc_curve

from ..metrics.decisions import net_benefit
from ..metrics.scores import CALIBRATION_BINS, Cases
from ..metrics.subgroups import SMALLEST_CELL
from .formatting import readable

GREY = "#8794a3"
_COLOURS = {"direct": "#0b5cad", "reasoning": "#d55e00", "lightgbm_counts": "#009e73", "lightgbm_summaries": "#a05fb0"}
_GRID = np.linspace(0, 1, 101)
STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "gloc",
    "text.parse_math": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e9edf1",
    "legend.frameon": False,
}


def data_url(figure: Figure) -> str:
    svg = BytesIO()
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


@matplotlib.rc_context(STYLE)
def interval_plot(rows: dict[str, dict[str, dict]]) -> str:
    """AUROC with its interval, from `rows[task][system]`: a panel for each task and a line for each system."""
    systems = list(dict.fromkeys(system for by_system in rows.values() for system in by_system))
    height = 0.8 + 0.28 * len(systems)
    figure = Figure(figsize=(min(10.7, 2.2 + 4 * len(rows)), height))
    margins = {"left": 2.1 / figure.get_figwidth(), "right": 0.98, "top": 1 - 0.3 / height, "bottom": 0.45 / height}
    panels = figure.subplots(1, len(rows), sharey=True, squeeze=False, gridspec_kw=margins)[0]
    for axes, (task, by_system) in zip(panels, rows.items(), strict=True):
        for system, row in by_system.items():
            line, colour = systems.index(system), _COLOURS.get(system, GREY)
            axes.plot([row["low"], row["high"]], [line, line], color=colour, linewidth=2)
            axes.plot([row["value"]], [line], "o", color=colour)
        axes.set(title=readable(task), xlabel="AUROC", ylim=(len(systems) - 0.5, -0.5))
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.tick_params(left=False)
    panels[0].set_yticks(range(len(systems)), map(readable, systems))
    return data_url(figure)


@matplotlib.rc_context(STYLE)
def task_plot(systems: dict[str, Cases]) -> str:
    """ROC, precision-recall and calibration. Each system's cases must hold both classes."""
    figure = Figure(figsize=(10.7, 3.7))
    margins = {"left": 0.055, "right": 0.985, "top": 0.92, "bottom": 0.22, "wspace": 0.25}
    roc, precision_recall, calibration = figure.subplots(1, 3, gridspec_kw=margins)
    for system, cases in systems.items():
        false_share, recall, _ = roc_curve(cases.labels, cases.probabilities)
        sensitivity = np.interp(_GRID, false_share, recall)
        (line,) = roc.plot([0, *_GRID], [0, *sensitivity], color=_COLOURS.get(system), label=readable(system))
        precision, recall, _ = (values[::-1] for values in precision_recall_curve(cases.labels, cases.probabilities))
        precision_recall.plot(_GRID[1:], precision[np.searchsorted(recall, _GRID[1:])], color=line.get_color())
        # Bins of equal count, unlike scikit-learn's quantiles, keep their least size when probabilities tie.
        if bins := min(CALIBRATION_BINS, len(cases) // SMALLEST_CELL):
            x, y = ([part.mean() for part in np.array_split(v, bins)] for v in (cases.probabilities, cases.labels))
            calibration.plot(x, y, "o-", color=line.get_color(), markersize=4, linewidth=1)

    prevalence = next(iter(systems.values())).labels.mean()
    top = min(1.0, max(0.1, *calibration.dataLim.max) * 1.1)
    _frame(roc, "ROC", "False positive rate", "Sensitivity", (0, 1))
    _frame(precision_recall, "Precision and recall", "Recall", "Precision", (prevalence, prevalence))
    _frame(calibration, "Calibration", "Predicted probability", "Observed share", (0, 1), top)
    figure.legend(loc="lower center", ncols=len(systems))
    return data_url(figure)


@matplotlib.rc_context(STYLE)
def decision_plot(systems: dict[str, Cases], own_threshold: float | None) -> str:
    """The net benefit of acting on each system, beside acting on every case and on none."""
    figure = Figure(figsize=(5, 4))
    axes = figure.subplots(gridspec_kw={"left": 0.14, "right": 0.96, "top": 0.92, "bottom": 0.13})
    prevalence = next(iter(systems.values())).labels.mean()
    top = min(0.95, max(5 * prevalence, 1.5 * (own_threshold or 0)))
    thresholds = np.linspace(0, top, 51)
    for system, cases in systems.items():
        axes.plot(thresholds, net_benefit(cases, thresholds), color=_COLOURS.get(system), label=readable(system))
    for_all = (prevalence - thresholds) / (1 - thresholds)
    axes.plot(thresholds, for_all, "--", color=GREY, linewidth=1, label="Alert for all")
    axes.axhline(0, color="#1c2530", linewidth=0.8, label="Alert for none")
    axes.set(title="Decision curve", xlabel="Threshold", ylabel="Net benefit", xlim=(0, top))
    axes.set_ylim(-0.1 * prevalence, 1.1 * prevalence)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(loc="upper right")
    return data_url(figure)


def _frame(axes: Axes, title: str, x: str, y: str, reference: tuple[float, float], top: float = 1.0) -> None:
    axes.plot((0, 1), reference, "--", color=GREY, linewidth=0.8, zorder=1)
    axes.set(title=title, xlabel=x, ylabel=y, xlim=(0, top), ylim=(0, top * 1.02))


@matplotlib.rc_context(STYLE)
def training_plot(title: str, series: dict[str, list[tuple[float, float]]]) -> str:
    """Named series of (step, value)."""
    figure = Figure(figsize=(3.4, 2.3))
    axes = figure.subplots(gridspec_kw={"left": 0.17, "right": 0.96, "top": 0.88, "bottom": 0.19})
    for name, points in series.items():
        colour = _COLOURS["reasoning" if name == "tuning" else "direct"]
        axes.plot(*zip(*points, strict=True), ".-" if len(points) < 20 else "-", color=colour, label=name)
    axes.set(title=title, xlabel="Step")
    axes.locator_params(nbins=4)
    axes.legend()
    return data_url(figure)
