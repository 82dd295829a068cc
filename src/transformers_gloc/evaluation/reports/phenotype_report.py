"""What `gloc phenotype` shows: a table for the terminal, and a page of aggregates."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from rich.console import Console
from rich.text import Text
from scipy.ndimage import gaussian_filter
from sklearn.decomposition import PCA

from ..metrics.phenotypes import MEANS, SCORED
from ..metrics.subgroups import SMALLEST_CELL
from .formatting import figure, readable
from .plots import GREY, STYLE, data_url
from .templates import write_page
from .terminal import print_table

_COLOURS = ("#d55e00", "#0b5cad", "#009e73", "#a05fb0", "#c98a00", "#1c2530")
_CELLS, _SMOOTHING = 64, 3


def _by_system(metrics: list[dict]) -> dict[str, dict[tuple[str, str], dict]]:
    systems: dict[str, dict] = defaultdict(dict)
    for row in metrics:
        systems[readable(row["system"])][row["task"], row["metric"]] = row
    return systems


def write_phenotype_report(
    path: Path,
    *,
    source: str,
    metrics: list[dict],
    classes: list[dict[str, Any]],
    embeddings: np.ndarray,
    shown: dict[str, np.ndarray],
    facts: dict[str, int],
    rare_share: float,
) -> None:
    """`classes` have a `name`, a `title` and a count of held-out `patients`. `shown` marks rows of `embeddings`."""
    systems = _by_system(metrics)
    plotted = {name: members for name, members in shown.items() if members.sum() >= SMALLEST_CELL}
    write_page(
        path,
        "phenotypes.html.jinja",
        source=source,
        facts=facts,
        systems={name: rows for name, rows in systems.items() if " − " not in name},
        differences={name: rows for name, rows in systems.items() if " − " in name},
        means=MEANS,
        classes=sorted((c for c in classes if c["patients"] >= SMALLEST_CELL), key=lambda c: -c["patients"]),
        all_classes=len(classes),
        plot=cohort_plot(embeddings, plotted) if plotted and embeddings.std(axis=0).any() else None,
        not_plotted=[name for name in shown if name not in plotted],
        smallest_cell=SMALLEST_CELL,
        rare_share=rare_share,
        figure=figure,
    )


@matplotlib.rc_context(STYLE)
def cohort_plot(embeddings: np.ndarray, cohorts: dict[str, np.ndarray]) -> str:
    """The first two principal components as smoothed densities, so that no mark stands for one patient."""
    pca = PCA(2, random_state=0).fit(embeddings)
    points = pca.transform(embeddings)
    edges = [np.linspace(-3.5 * spread, 3.5 * spread, _CELLS + 1) for spread in points.std(axis=0) + 1e-6]
    centres = [(edge[1:] + edge[:-1]) / 2 for edge in edges]
    plot = Figure(figsize=(9, 5.5))
    axes = plot.subplots(gridspec_kw={"left": 0.07, "right": 0.68, "top": 0.97, "bottom": 0.1})

    def contours(members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A density, and the levels within which 80% and 50% of it lie."""
        density = gaussian_filter(np.histogram2d(members[:, 0], members[:, 1], edges)[0].T, _SMOOTHING)
        falling = np.sort(density, axis=None)[::-1]
        return density, np.unique(falling[np.searchsorted(falling.cumsum(), falling.sum() * np.array([0.8, 0.5]))])

    density, levels = contours(points)
    axes.contourf(*centres, density, [*levels, np.inf], colors=["#e4e8ed", "#c5cdd6"])
    marks = [Line2D([], [], color=GREY, linewidth=8, alpha=0.5)]
    for index, members in enumerate(cohorts.values()):
        colour = _COLOURS[index % len(_COLOURS)]
        axes.contour(*centres, *contours(points[members]), colors=colour, linewidths=[0.8, 2])
        marks.append(Line2D([], [], color=colour, linewidth=2))
    shares = pca.explained_variance_ratio_
    axes.set(xlabel=f"Component 1 ({shares[0]:.0%} of variance)", ylabel=f"Component 2 ({shares[1]:.0%})")
    labels = [f"{name[:30]} ({members.sum():,})" for name, members in cohorts.items()]
    axes.legend(marks, [f"All patients ({len(points):,})", *labels], loc="upper left", bbox_to_anchor=(1, 1))
    return data_url(plot)


def print_phenotype_results(console: Console, folder: Path) -> None:
    cells = {}
    for name, rows in _by_system(json.loads((folder / "metrics.json").read_text())).items():
        for task, title in MEANS.items() if " − " not in name else ():
            values = [rows[task, metric]["value"] for metric in SCORED]
            cells[name, title] = "undefined" if None in values else " / ".join(map(figure, values))
    print_table(console, "Held-out visits: mean AUROC / average precision", cells)
    console.print(Text(f"Report: {folder / 'report.html'}"))
