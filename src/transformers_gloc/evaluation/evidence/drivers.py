"""The cohort's view of the evidence: the findings that most drive a task's answers."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...inference.batching import Point
from ...models.answering import Reply
from ..metrics.subgroups import SMALLEST_CELL

MAX_DRIVERS = 15


def find_drivers(points: Sequence[Point], replies: Sequence[Reply]) -> list[dict[str, Any]]:
    """The findings with the largest sum of absolute effects where cited, of those cited for enough patients.

    `share_of_cases` have the finding, and `share_cited` cite it. Over the latter, `mean_effect` is in log-odds, and
    `share_raising` is the share in which it raised the probability. No share stands for fewer than `SMALLEST_CELL`
    patients: a smaller group is counted with the rest.
    """
    cited, present = defaultdict(list), defaultdict(list)
    for point, reply in zip(points, replies, strict=True):
        assert reply.effects is not None
        for finding in reply.query.findings:
            present[finding].append(point.subject_id)
        for finding in reply.effects.cited():
            cited[finding].append((point.subject_id, reply.effects.effects[finding]))
    drivers, everyone = [], {point.subject_id for point in points}
    for finding in sorted(cited, key=lambda finding: -sum(abs(effect) for _, effect in cited[finding])):
        subjects, effects = map(np.array, zip(*cited[finding], strict=True))
        if len(set(subjects)) < SMALLEST_CELL:
            continue
        is_split = min(len(set(subjects[side])) for side in (effects > 0, effects <= 0)) >= SMALLEST_CELL
        have = len(points) if len(everyone - set(present[finding])) < SMALLEST_CELL else len(present[finding])
        is_nearly_always_cited = len(set(present[finding]) - set(subjects)) < SMALLEST_CELL
        drivers.append(
            {
                "finding": finding,
                "share_of_cases": have / len(points),
                "share_cited": (have if is_nearly_always_cited else len(effects)) / len(points),
                "mean_effect": float(effects.mean()),
                "share_raising": float(np.mean(effects > 0) if is_split else np.mean(effects > 0) > 0.5),
            }
        )
    return drivers[:MAX_DRIVERS]
