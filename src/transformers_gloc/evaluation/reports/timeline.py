"""The geometry of a case's timeline: a lane for each code, and time with its long gaps closed."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime

import numpy as np

from ...data.spelling import BIRTH
from .case_view import Event

WIDTH, LEFT, RIGHT = 1030, 275, 990
MAX_UNCITED_LANES = 30
LONG_GAP_HOURS = 48
TICK_SPACING = 95


@dataclass
class Lane:
    name: str
    top: int
    height: int
    marks: list[tuple[int, int]]  # uncited events, one for each pixel that has any
    cited: list[tuple[int, int, Event]]


@dataclass
class Timeline:
    lanes: list[Lane]
    gaps: list[tuple[int, int]]  # left edge and width of those wide enough to draw
    to_scale: bool
    ticks: list[tuple[int, datetime]]  # the last is the prediction time
    bottom: int
    width: int = WIDTH


def lay_out(events: list[Event], prediction_time: datetime) -> Timeline | None:
    """None where there is no course to draw: for a row of a table, whose events are all at the prediction time."""
    if all(event.time in (None, prediction_time) or event.code == BIRTH for event in events):
        return None
    times = sorted({event.time for event in events if event.time is not None} | {prediction_time})
    hours = np.diff([(time - times[0]).total_seconds() / 3600 for time in times])
    is_gap = hours > LONG_GAP_HOURS
    # A gap takes a little of the width, and all gaps together no more than the stretches that have events.
    hours[is_gap] = max(hours[~is_gap].sum(), 1) / max(is_gap.sum(), 25)
    # The stretch that leads up to the prediction gets at least a third, however long the history is.
    latest = np.flatnonzero(is_gap).max(initial=-1) + 1
    hours[latest:] *= max(1, hours[:latest].sum() / 2 / (hours[latest:].sum() or np.inf))
    before_cut = np.append(np.cumsum(hours[::-1])[::-1], 0)
    xs = np.round(RIGHT - (RIGHT - LEFT) * before_cut / (before_cut[0] or 1)).astype(int).tolist()
    x_of = dict(zip(times, xs, strict=True))

    lanes, top = [], 0
    for name, group, by_value in _groups([event for event in events if event.time is not None]):
        lanes.append(_lane(name, group, [x_of[event.time] for event in group if event.time], top, by_value))
        top += lanes[-1].height

    ticks = [(xs[-1], times[-1])]
    for x, time in zip(xs[::-1], times[::-1], strict=True):
        if ticks[0][0] - x >= TICK_SPACING:
            ticks.insert(0, (x, time))
    gaps = [(xs[at] + 5, xs[at + 1] - xs[at] - 10) for at in np.flatnonzero(is_gap) if xs[at + 1] - xs[at] > 10]
    return Timeline(lanes, gaps, not is_gap.any(), ticks, top)


def _groups(events: list[Event]) -> list[tuple[str, list[Event], bool]]:
    """Each lane's name, its events, and whether their values compare: cited codes, frequent codes, then all others."""
    by_code = defaultdict(list)
    for event in events:
        by_code[event.code].append(event)
    cited, uncited = [], []
    for group in by_code.values():
        if numbers := sorted({number for event in group for number in event.cited_by}):
            cited.append((numbers, group))
        else:
            uncited.append(group)
    cited.sort(key=lambda pair: pair[0])
    uncited.sort(key=len, reverse=True)
    groups = [(f"{', '.join(map(str, numbers))} · {group[0].name}", group, True) for numbers, group in cited]
    groups += [(group[0].name, group, True) for group in uncited[:MAX_UNCITED_LANES]]
    if others := uncited[MAX_UNCITED_LANES:]:
        groups.append((f"Other codes ({len(others):,})", [event for group in others for event in group], False))
    return groups


def _lane(name: str, events: list[Event], xs: list[int], top: int, by_value: bool) -> Lane:
    height = 32 if any(event.cited_by for event in events) else 20
    numbers = [event.number for event in events if event.number is not None and by_value]
    least, most = min(numbers, default=0), max(numbers, default=0)

    def y(event: Event) -> int:
        rise = (event.number - least) / (most - least) if event.number is not None and most > least else 0.5
        return top + round(5 + (1 - rise) * (height - 10))

    points = [(x, y(event), event) for x, event in zip(xs, events, strict=True)]
    marks = sorted({(x, y) for x, y, event in points if not event.cited_by})
    return Lane(name, top, height, marks, [point for point in points if point[2].cited_by])
