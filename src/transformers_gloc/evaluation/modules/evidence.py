"""The `evaluate` module `evidence`."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from datetime import datetime
from statistics import fmean

import datasets
import evaluate

from transformers_gloc.evaluation.evidence.support import POOLED, Tally, count_support
from transformers_gloc.evaluation.modules import wrapping
from transformers_gloc.inference.batching import Point
from transformers_gloc.models.response_format import parse_response


class Evidence(evaluate.Metric):
    """How well the bullets of responses are supported by their records. `name/all` pools the cases of all tasks."""

    def _info(self) -> evaluate.MetricInfo:
        text = datasets.Value("string")
        return evaluate.MetricInfo(
            description=self.__doc__,
            citation="",
            inputs_description="Args:\n    predictions: Responses, each with an <evidence> section.\n"
            f"    references: The findings of each record.{wrapping.OPTIONS}",
            features=datasets.Features(predictions=text, references=datasets.List(text)),
        )

    def _compute(
        self,
        predictions: list[str],
        references: list[list[str]],
        tasks: Sequence[str] | None = None,
        subject_ids: Sequence[Hashable] | None = None,
        resamples: int = 0,
    ) -> dict[str, float | None]:
        indices, patients = wrapping.group_cases(len(references), tasks, subject_ids)
        tally = Tally()
        for task, cases in indices.items():
            counts = [count_support(parse_response(predictions[at]).bullets, references[at]) for at in cases]
            tally.add("", task, [Point(patients[at], datetime.min) for at in cases], counts)
        rows = tally.rows(resamples)
        by_task = [row for row in rows if row["task"] != POOLED]
        if tasks is None:
            return wrapping.flatten(by_task)
        values = defaultdict(list)
        for row in by_task:
            values[row["metric"]].append(row["value"])
        return {name: None if None in each else fmean(each) for name, each in values.items()} | wrapping.flatten(rows)
