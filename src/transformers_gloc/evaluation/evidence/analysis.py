"""The evidence analyses, on a sample of held-out cases."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from ...data import PreparedDataset
from ...inference.batching import Point, ask_in_batches, batch_size
from ...models import EhrQuestionAnsweringPipeline
from ...models.answering import Query, Reply
from ...progress import progress
from ..metrics.scores import metric_row, score_predictions
from ..predictions import Predictions, prediction_table
from .drivers import find_drivers
from .interventions import bullets_only_log_odds, concepts_of, count_deletions, count_slot_masking, probes
from .mentions import MentionChecker
from .support import Tally, bullets_of, count_evidence


class EvidenceAnalysis:
    """Gives rows of metrics.json for these systems.

    `reasoning` has the evidence that users get, and the answer after a greedy, grounded chain.
    `reasoning_free` is sampled freely as in the paper, and so
    is `sft_free`, the checkpoint before GRPO. `free_greedy` is what the interventions are compared with. With
    several chains, `reasoning_free` is the first and `free_chain_2` the next; `free_chains` has the mean and SD of
    their scores, and `free_chains_averaged` scores their mean probability.
    """

    def __init__(self, ask: EhrQuestionAnsweringPipeline, sft: EhrQuestionAnsweringPipeline | None = None):
        self.ask, self.sft = ask, sft
        self.max_tokens = ask.model.generation_config.max_new_tokens
        self.checker = MentionChecker([concept.name for concept in ask.processor.vocabulary.concepts])
        self._drivers: dict[str, list[dict[str, Any]]] = {}
        self.tally, self.random = Tally(), np.random.default_rng(0)
        self.predictions: Predictions = defaultdict(dict)

    def add_task(self, dataset: PreparedDataset, task: str, size: int, interventions: bool, chains: int = 1) -> None:
        labels = dataset.labels(task, "held_out")
        sample = labels.take(np.sort(np.random.default_rng(0).permutation(len(labels))[:size]))
        batches = ask_in_batches(self.ask, dataset, sample, f"{task}, evidence", task=task)
        if not (cases := [(asked.point, asked.query) for batch in batches for asked in batch if asked.query]):
            return
        points, queries = map(list, zip(*cases, strict=True))
        grounded = []
        for part in self._parts(len(points), f"{task}, effects"):
            grounded += self.ask.forward(queries[part])
        self.tally.add("reasoning", task, points, count_evidence(points, grounded, self.checker))
        self._drivers[task] = find_drivers(points, grounded)
        parts = self._parts(len(points), f"{task}, reasoning")
        self._record(
            "reasoning",
            task,
            points,
            queries,
            [z for part in parts for z in self.ask.log_odds(queries[part], "reasoning")],
        )
        sampled = self._measure("reasoning_free", task, points, queries, self.ask, grounded=False, seed=0)
        if chains > 1:
            runs = [sampled] + [
                self._measure(f"free_chain_{seed + 1}", task, points, queries, self.ask, grounded=False, seed=seed)
                for seed in range(1, chains)
            ]
            mean = np.mean([[r.query.task.probability(r.log_odds, "reasoning") for r in run] for run in runs], axis=0)
            self.predictions["free_chains_averaged"][task] = prediction_table(points, mean)
        if self.sft is not None:
            self._measure("sft_free", task, points, queries, self.sft, grounded=False, seed=0)
        if not interventions:
            return
        greedy = self._measure("free_greedy", task, points, queries, self.ask, grounded=False)
        for system, probe in probes(self.ask).items():
            with probe:
                self._measure(system, task, points, queries, self.ask, grounded=False)
        popularity = Counter(concepts_of(reply.query)[bullet] for reply in grounded for bullet in bullets_of(reply))
        log_odds = []
        for part in self._parts(len(points), f"{task}, interventions"):
            deletions = count_deletions(self.ask, grounded[part], popularity, self.random)
            self.tally.add("reasoning", task, points[part], deletions)
            self.tally.add("free_greedy", task, points[part], count_slot_masking(self.ask, greedy[part]))
            log_odds += bullets_only_log_odds(self.ask, sampled[part])
        self._record("bullets_only", task, points, queries, log_odds)

    def _measure(
        self,
        system: str,
        task: str,
        points: list[Point],
        queries: list[Query],
        ask: EhrQuestionAnsweringPipeline,
        **options: Any,
    ) -> list[Reply]:
        replies = []
        for part in self._parts(len(points), f"{task}, {system}"):
            replies += ask.answerer.after_chain(queries[part], max_chain_tokens=self.max_tokens, **options)
        self.tally.add(system, task, points, count_evidence(points, replies, self.checker))
        self._record(system, task, points, queries, [reply.log_odds for reply in replies])
        return replies

    def _record(self, system: str, task: str, points: list[Point], queries: list[Query], log_odds: list[float]) -> None:
        probabilities = [query.task.probability(z, "reasoning") for query, z in zip(queries, log_odds, strict=True)]
        self.predictions[system][task] = prediction_table(points, probabilities)

    def _parts(self, count: int, description: str) -> Iterable[slice]:
        size = batch_size(self.ask)
        return progress([slice(start, start + size) for start in range(0, count, size)], description)

    def drivers(self) -> dict[str, list[dict[str, Any]]]:
        """For each task, the findings that most drive its answers, as `find_drivers` gives them."""
        return self._drivers

    def rows(self, resamples: int) -> list[dict[str, Any]]:
        """The sample's scores are named apart, so that no one compares them with those of the whole split."""
        scores = score_predictions(self.predictions, resamples) if self.predictions else []
        kept = [row | {"metric": f"sample_{row['metric']}"} for row in scores if row["metric"] in ("auroc", "cases")]
        return kept + _over_chains(kept) + self.tally.rows(resamples)


def _over_chains(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    scores = defaultdict(list)
    for row in rows:
        is_chain = row["system"] == "reasoning_free" or row["system"].startswith("free_chain_")
        if is_chain and row["metric"] == "sample_auroc" and row["value"] is not None:
            scores[row["task"]].append(row["value"])
    return [
        metric_row("free_chains", task, metric, value(runs))
        for task, runs in scores.items()
        if len(runs) > 1
        for metric, value in (("sample_auroc", statistics.mean), ("sample_auroc_sd", statistics.stdev))
    ]
