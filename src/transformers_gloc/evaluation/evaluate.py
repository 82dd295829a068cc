"""A model's results on the held-out split: predictions, metrics.json and report.html."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ..data import PreparedDataset
from ..distributed import on_main
from ..inference.batching import answer_split
from ..models import EhrQuestionAnsweringPipeline
from .durations import duration_rows
from .evidence.analysis import EvidenceAnalysis
from .metrics.scores import metric_row
from .predictions import Predictions, prediction_table
from .results import Rows, score_systems, write_results

CHAIN_CASES = 5000


def predict_held_out(
    ask: EhrQuestionAnsweringPipeline,
    dataset: PreparedDataset,
    task: str,
    systems: dict[str, str],
    into: Predictions,
    at_most: int | None = None,
) -> None:
    """Add the task's predictions for each of `systems`, which maps an answer mode to the name that it gets."""
    points, probabilities = [], {mode: list[float]() for mode in systems}
    for point, spec, log_odds in answer_split(ask, dataset, task, "held_out", tuple(systems), at_most):
        points.append(point)
        for mode, value in log_odds.items():
            probabilities[mode].append(spec.probability(value, mode))
    for mode, system in systems.items():
        into.setdefault(system, {})[task] = prediction_table(points, probabilities[mode])


@dataclass
class HeldOutEvaluation:
    """Scores a model on a dataset's held-out split, for the last stage of a run and for `gloc evaluate` alike.

    Attributes:
        chain_cases: Cases a task that are also answered with a chain. With more, a seeded sample is. 0 means none.
        evidence_cases: Cases a task for the evidence analyses.
        interventions: Whether those include deletions, masked slots and closed routes, or only the "routes".
        chains: Free chains a case in those analyses.
        sft: The checkpoint before GRPO, whose free chains are compared.
        predictions, rows: Those of other systems, and further rows of metrics.json. The model's own are added.
    """

    ask: EhrQuestionAnsweringPipeline
    dataset: PreparedDataset
    chain_cases: int = CHAIN_CASES
    evidence_cases: int = 500
    interventions: bool | Literal["routes"] = True
    chains: int = 1
    resamples: int = 1000
    sft: EhrQuestionAnsweringPipeline | None = None
    predictions: Predictions = field(default_factory=dict)
    rows: Rows = field(default_factory=list)

    def write(self, folder: Path, tasks: Sequence[str], curves: dict[str, Rows] | None = None) -> None:
        """Answer `tasks` and write the results into `folder`. `curves` holds each training loop's log history.

        In a launch every process calls this, and answers its share.
        """
        own: Predictions = {}
        analysis = EvidenceAnalysis(self.ask, self.sft)
        for task in tasks:
            self._answer(task, own)
            if self.evidence_cases and self.chain_cases:
                chained = own["reasoning"][task]
                analysis.add_task(self.dataset, task, self.evidence_cases, self.interventions, self.chains, chained)
        on_main(self._score)(folder, own | self.predictions, analysis, curves)

    def _score(
        self, folder: Path, predictions: Predictions, analysis: EvidenceAnalysis, curves: dict[str, Rows] | None
    ) -> None:
        metrics = score_systems(predictions, self.dataset, self.resamples) + self.rows + analysis.rows(self.resamples)
        metrics += duration_rows(self.ask, self.dataset, self.resamples)
        title = f"GLoC-EHR on {self.dataset.name}"
        write_results(folder, title, self.dataset, predictions, metrics, curves, analysis.drivers())

    def _answer(self, task: str, into: Predictions) -> None:
        """The direct answer for every case, and a chain for as many as are allowed."""
        spec, cases = self.ask.processor.tasks[task], len(self.dataset.labels(task, "held_out"))
        modes = ("direct", "reasoning") if self.chain_cases >= max(cases, 1) else ("direct",)
        predict_held_out(self.ask, self.dataset, task, {mode: mode for mode in modes}, into)
        if 0 < self.chain_cases < cases:
            predict_held_out(self.ask, self.dataset, task, {"reasoning": "reasoning"}, into, self.chain_cases)
            self.rows.append(metric_row("reasoning", task, "sampled_from", cases))
        self.rows.append(metric_row("model", task, "calibrated", float(spec.is_calibrated)))
        self.rows.append(metric_row("model", task, "threshold", spec.threshold))
