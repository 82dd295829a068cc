"""The evidence analyses, on a sample of held-out cases."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from ...data import PreparedDataset
from ...inference.batching import Point, ask_in_batches, batch_size
from ...inference.sharing import map_shared
from ...models import EhrQuestionAnsweringPipeline
from ...models.answering import Query, Reply
from ...models.evidence_effects import Effects
from ...progress import progress
from ..metrics.scores import metric_row, score_predictions
from ..predictions import Predictions, prediction_table
from .drivers import find_drivers
from .interventions import bullets_only_log_odds, concepts_of, count_deletions, count_slot_masking, probes
from .mentions import MentionChecker
from .support import Tally, bullets_of, count_evidence


class EvidenceAnalysis:
    """Gives rows of metrics.json for these systems.

    `reasoning` has the evidence that users get, and the answer after a greedy chain, which is grounded unless the
    checkpoint decodes freely. `reasoning_free` is sampled freely as in the paper, and so
    is `sft_free`, the checkpoint before GRPO. `free_greedy` is what the interventions are compared with. With
    several chains, `reasoning_free` is the first and `free_chain_2` the next; `free_chains` has the mean and SD of
    their scores, and `free_chains_averaged` scores their mean probability.
    """

    def __init__(self, ask: EhrQuestionAnsweringPipeline, sft: EhrQuestionAnsweringPipeline | None = None):
        self.ask, self.sft = ask, sft
        self.max_tokens = ask.model.generation_config.max_new_tokens
        self.checker = MentionChecker([concept.name for concept in ask.processor.vocabulary.concepts])
        self._drivers: dict[str, list[dict[str, Any]]] = {}
        self.tally = Tally()
        self.predictions: Predictions = defaultdict(dict)

    def add_task(
        self,
        dataset: PreparedDataset,
        task: str,
        size: int,
        interventions: bool | Literal["routes"],
        chains: int = 1,
        chained: pa.Table | None = None,
    ) -> None:
        """`chained` holds predictions of system `reasoning`, whose chains need not be written again."""
        labels = dataset.labels(task, "held_out")
        sample = labels.take(np.sort(np.random.default_rng(0).permutation(len(labels))[:size]))
        batches = ask_in_batches(self.ask, dataset, sample, f"{task}, evidence", task=task)
        if not (cases := [(asked.point, asked.query) for batch in batches for asked in batch if asked.query]):
            return
        points, queries = map(list, zip(*cases, strict=True))
        # An effect is a small difference, which bfloat16 blurs.
        grounded = self._replies(f"{task}, effects", queries, self.ask.forward, exact=True)
        self.tally.add("reasoning", task, points, count_evidence(points, grounded, self.checker))
        self._drivers[task] = find_drivers(points, grounded)
        self._record_reasoning(task, points, queries, chained)
        sampled = self._measure("reasoning_free", task, points, queries, self.ask, seed=0)
        if chains > 1:
            runs = [sampled] + [
                self._measure(f"free_chain_{seed + 1}", task, points, queries, self.ask, seed)
                for seed in range(1, chains)
            ]
            mean = np.mean([[r.query.task.probability(r.log_odds, "reasoning") for r in run] for run in runs], axis=0)
            self.predictions["free_chains_averaged"][task] = prediction_table(points, mean)
        if self.sft is not None:
            with _in_place_of(self.ask, self.sft):
                self._measure("sft_free", task, points, queries, self.sft, seed=0)
        if not interventions:
            return
        greedy = self._measure("free_greedy", task, points, queries, self.ask)
        for system, probe in probes(self.ask).items():
            if interventions != "routes" or system.endswith("_route_off"):
                with probe:
                    self._measure(system, task, points, queries, self.ask)
        if interventions == "routes":
            return
        popularity = Counter(concepts_of(reply.query)[bullet] for reply in grounded for bullet in bullets_of(reply))

        def intervene(part: slice) -> Iterable[tuple]:
            deletions = count_deletions(self.ask, grounded[part], popularity, np.random.default_rng(part.start))
            masked, alone = count_slot_masking(self.ask, greedy[part]), bullets_only_log_odds(self.ask, sampled[part])
            return zip(deletions, masked, alone, strict=True)

        results = self._map(f"{task}, interventions", len(points), intervene, exact=True)
        deletions, masked, alone = map(list, zip(*results, strict=True))
        self.tally.add("reasoning", task, points, deletions)
        self.tally.add("free_greedy", task, points, masked)
        self._record("bullets_only", task, points, queries, alone)

    def _record_reasoning(self, task: str, points: list[Point], queries: list[Query], chained: pa.Table | None) -> None:
        rows = [] if chained is None else chained.to_pylist()
        known = {(row["subject_id"], row["prediction_time"]): row["predicted_boolean_probability"] for row in rows}
        keys = [(point.subject_id, point.prediction_time) for point in points]
        if known.keys() >= set(keys):
            self.predictions["reasoning"][task] = prediction_table(points, [known[key] for key in keys])
        else:
            replies = self._replies(f"{task}, reasoning", queries, self.ask.answerer.after_chain)
            self._record("reasoning", task, points, queries, [reply.log_odds for reply in replies])

    def _measure(
        self,
        system: str,
        task: str,
        points: list[Point],
        queries: list[Query],
        ask: EhrQuestionAnsweringPipeline,
        seed: int | None = None,
    ) -> list[Reply]:
        """Free chains, which are greedy without a `seed`."""
        write = partial(ask.answerer.after_chain, grounded=False, seed=seed, max_chain_tokens=self.max_tokens)
        replies = self._replies(f"{task}, {system}", queries, write)
        self.tally.add(system, task, points, count_evidence(points, replies, self.checker))
        self._record(system, task, points, queries, [reply.log_odds for reply in replies])
        return replies

    def _record(self, system: str, task: str, points: list[Point], queries: list[Query], log_odds: list[float]) -> None:
        probabilities = [query.task.probability(z, "reasoning") for query, z in zip(queries, log_odds, strict=True)]
        self.predictions[system][task] = prediction_table(points, probabilities)

    def _replies(
        self, description: str, queries: list[Query], answer: Callable[[list[Query]], list[Reply]], exact: bool = False
    ) -> list[Reply]:
        """Replies pass between processes without their records, which every process has."""

        def without_records(part: slice) -> Iterable[tuple]:
            return (
                (r.log_odds, r.mode, r.chain, r.matches, r.effects and r.effects.effects) for r in answer(queries[part])
            )

        replies, results = [], self._map(description, len(queries), without_records, exact)
        for query, (*fields, effects) in zip(queries, results, strict=True):
            replies.append(reply := Reply(query, *fields))
            reply.effects = None if effects is None else Effects(self.ask.answerer.evidence_case(reply), effects)
        return replies

    def _map(self, description: str, count: int, function: Callable[[slice], Iterable], exact: bool) -> list:
        """What `function` gives for each of `count` cases, a batch at a time."""
        size = batch_size(self.ask)
        parts = [slice(start, start + size) for start in range(0, count, size)]
        name = f"{count} by {size} {description}"
        results = map_shared(lambda part: list(function(part)), parts.__iter__, name, exact=exact)
        return [result for batch in progress(results, description, len(parts)) for result in batch]

    def drivers(self) -> dict[str, list[dict[str, Any]]]:
        """For each task, the findings that most drive its answers, as `find_drivers` gives them."""
        return self._drivers

    def rows(self, resamples: int) -> list[dict[str, Any]]:
        """The sample's scores are named apart, so that no one compares them with those of the whole split."""
        scores = score_predictions(self.predictions, resamples) if self.predictions else []
        kept = [row | {"metric": f"sample_{row['metric']}"} for row in scores if row["metric"] in ("auroc", "cases")]
        return kept + _over_chains(kept) + self.tally.rows(resamples)


@contextmanager
def _in_place_of(usual: EhrQuestionAnsweringPipeline, other: EhrQuestionAnsweringPipeline) -> Iterator[None]:
    """A GPU may have room for only one of the two models."""
    device = usual.model.device
    usual.model.cpu()
    other.model.to(device)
    try:
        yield
    finally:
        other.model.cpu()
        usual.model.to(device)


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
