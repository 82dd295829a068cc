"""The geometry of a case's risk curve: the probability against the hours since admission."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from matplotlib.ticker import MaxNLocator


@dataclass
class Mark:
    """`x` and `y` are percentages of the plot's width and height, so that it fits any screen."""

    x: float
    y: float
    time: datetime
    probability: float
    calibrated: bool


@dataclass
class RiskCurve:
    marks: list[Mark]
    now: Mark
    threshold: float  # its height
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def lay_out_risks(risks: Sequence[tuple[datetime, dict]], prediction_time: datetime) -> RiskCurve | None:
    """From the pipeline's answer at each time, in order. None unless there are several, with the prediction time."""
    if len(risks) < 2 or (now := dict(risks).get(prediction_time)) is None:
        return None
    start, length = risks[0][0], risks[-1][0] - risks[0][0]
    highest = min(1, 1.05 * max(now["threshold"], *(answer["probability"] for _, answer in risks)))
    levels = MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]).tick_values(0, highest)
    unit, name = (timedelta(hours=1), "h") if length <= timedelta(days=4) else (timedelta(days=1), "d")
    times = MaxNLocator(6, steps=[1, 1.2, 2, 3, 6, 10], integer=True).tick_values(0, length / unit)

    def height(probability: float) -> float:
        return round(100 * (1 - probability / levels[-1]), 2)

    marks = {}
    for time, answer in risks:
        x, probability = round(100 * (time - start) / length, 2), answer["probability"]
        marks[time] = Mark(x, height(probability), time, probability, answer["calibrated"])
    return RiskCurve(
        list(marks.values()),
        marks[prediction_time],
        height(now["threshold"]),
        [(100 * tick * (unit / length), f"{tick:g} {name}") for tick in times if 0 <= tick <= length / unit],
        [(height(level), f"{100 * level:g}%") for level in levels],
    )
