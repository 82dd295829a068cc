"""How well cited evidence is supported by the record. A figure is a ratio of sums over cases."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ...inference.batching import Point
from ...models.answering import Reply
from ...models.ehr_positions import EARLIER
from ...models.evidence_matching import match_bullets
from ..metrics.scores import POOLED, metric_row, ratio_interval
from .mentions import MentionChecker

#: The token F1 from which a bullet counts as supported, by the name of its figure.
THRESHOLDS = {"distinct_findings": 0.6, "distinct_findings_at_0.85": 0.85, "distinct_findings_at_1": 1.0}

#: One case's numerator and denominator of each figure.
Counts = dict[str, tuple[float, float]]


class Tally:
    """Counts by system and task, which become rows of metrics.json for each task and for all cases together."""

    def __init__(self) -> None:
        self.cases: dict[tuple[str, str, str], list[tuple[float, float, int]]] = defaultdict(list)

    def add(self, system: str, task: str, points: Sequence[Point], counts: Sequence[Counts]) -> None:
        for point, figures in zip(points, counts, strict=True):
            for metric, (numerator, denominator) in figures.items():
                for scope in (task, POOLED):
                    self.cases[system, scope, metric].append((numerator, denominator, point.subject_id))

    def rows(self, resamples: int) -> list[dict[str, Any]]:
        rows = []
        for key, cases in self.cases.items():
            numerators, denominators, subjects = zip(*cases, strict=True)
            rows.append(metric_row(*key, *ratio_interval(numerators, denominators, subjects, resamples)))
        return rows


def count_support(bullets: Sequence[str], findings: Sequence[str], others: Sequence[str] | None = None) -> Counts:
    """One response against its record's findings and, for what chance alone supports, another patient's.

    >>> count_support(["Sepsis", "Sepsis", "Gout"], ["Sepsis", "Anemia"])["unsupported_share"]
    (1, 3)
    """
    matches = {name: match_bullets(bullets, findings, threshold) for name, threshold in THRESHOLDS.items()}
    unsupported = matches["distinct_findings"].count(None)
    counts: Counts = {"unsupported_share": (unsupported, len(bullets)), "bullets": (len(bullets), 1)}
    counts |= {name: (len(set(found) - {None}), 1) for name, found in matches.items()}
    if others is not None:
        counts["own_minus_other_support"] = (match_bullets(bullets, others).count(None) - unsupported, len(bullets))
    return counts


def bullets_of(reply: Reply) -> list[str]:
    """The bullets of the language model's chain or, where it wrote none, the findings that the answer cites."""
    return reply.chain.bullets if reply.chain else reply.effects.cited() if reply.effects else []


def count_evidence(points: Sequence[Point], replies: Sequence[Reply], checker: MentionChecker) -> list[Counts]:
    """The counts of a batch. The other patient of each case is the next one in the batch."""
    counts = []
    for index, reply in enumerate(replies):
        later = (row % len(replies) for row in range(index, index + len(replies)))
        other = next((replies[row] for row in later if points[row].subject_id != points[index].subject_id), None)
        others = None if other is None else list(other.query.findings)
        counts.append(count_support(bullets_of(reply), list(reply.query.findings), others))
        if chain := reply.chain:
            sentences = list(filter(None, re.split(r"(?<=[.!?])\s+", chain.reasoning)))
            cited = [bullet.removesuffix(EARLIER) for bullet in chain.bullets]
            unsupported = sum(bool(checker.unsupported(sentence, cited)) for sentence in sentences)
            counts[-1]["answer_coverage"] = chain.reached_answer, 1
            counts[-1]["unsupported_sentence_share"] = unsupported, len(sentences)
    return counts
