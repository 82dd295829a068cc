"""One patient's case, as `gloc explain` and the pages of `gloc serve` show it."""

import math
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ..data import PreparedDataset
from ..data.case_lists import stay_spans
from ..errors import InputError
from ..models import EhrQuestionAnsweringPipeline
from .batching import Asked, Point, Question, preprocess
from .predict import points_to_ask

#: A risk curve has a point every whole number of hours, and about this many at most.
CURVE_POINTS = 48
Span = tuple[datetime, datetime]


@dataclass
class CaseExplainer:
    """Answers questions about single patients of a dataset, with evidence and the risk through their stay."""

    ask: EhrQuestionAnsweringPipeline
    dataset: PreparedDataset

    @cached_property
    def _spans(self) -> pa.Table:
        return stay_spans(self.dataset)

    @cached_property
    def _descriptions(self) -> dict[str, str]:
        codes = self.dataset.codes()
        return dict(zip(codes["code"].to_pylist(), codes["description"].to_pylist(), strict=True))

    def stays(self, subject_id: int) -> list[Span]:
        """The start and the end of each of the patient's stays, in their order."""
        rows = self._spans.filter(pc.field("subject_id") == subject_id).to_pylist()
        return [(row["start"], row["until"]) for row in rows]

    def stay_at(self, subject_id: int, time: datetime) -> Span | None:
        return next(((start, end) for start, end in self.stays(subject_id)[::-1] if start <= time <= end), None)

    def record(self, subject_id: int) -> pa.Table:
        if (record := dict(self.dataset.records([subject_id])).get(subject_id)) is None:
            raise InputError(f"Patient {self.dataset.source_ids([subject_id])[0]} has no events.")
        return record

    def own_time(self, subject_id: int, question: Question) -> datetime:
        """The task's prediction time in the patient's latest stay that has reached it."""
        try:
            points = points_to_ask(self.ask, self.dataset, question, None).filter(pc.field("subject_id") == subject_id)
        except InputError:
            raise InputError("This question has no time of its own in this source. Give one with --at.") from None
        if (time := pc.max(points["prediction_time"]).as_py()) is None:
            raise InputError("No stay of this patient has reached the time of this question. Give one with --at.")
        return time

    def explain(
        self, subject_id: int, question: Question, at: datetime | None = None, whole_stay: bool = False
    ) -> dict[str, Any]:
        """The keywords of `print_case` and `write_case_page`.

        Args:
            subject_id: The patient.
            question: The pipeline's keywords that say what is asked.
            at: The prediction time. By default, that of the question's task.
            whole_stay: Whether the risk curve goes on past the prediction time, to the end of the stay.
        """
        record, at = self.record(subject_id), at or self.own_time(subject_id, question)
        result = self.ask(record=record, prediction_time=at, **question)
        start, end = self.stay_at(subject_id, at) or (at, at)
        return {
            "subject": self.dataset.source_ids([subject_id])[0],
            "question": result["question"],
            "prediction_time": at,
            "result": result,
            "record": record,
            "descriptions": self._descriptions,
            "risks": self._risks(record, question, (start, end if whole_stay else at), at),
        }

    def _risks(self, record: pa.Table, question: Question, span: Span, at: datetime) -> list[tuple[datetime, dict]]:
        """The direct answer at regular times of `span` and at `at`, wherever there is one."""
        start, end = span
        step = timedelta(hours=max(1, math.ceil((end - start) / timedelta(hours=CURVE_POINTS))))
        times = sorted({at, end, *(start + index * step for index in range((end - start) // step + 1))})
        cases = preprocess(self.ask, [Asked(Point(0, time), record) for time in times], False, **question)
        queries = {asked.point.prediction_time: asked.query for asked in cases if asked.query}
        replies = self.ask.forward(list(queries.values()), explain=False) if len(queries) > 1 else []
        return list(zip(queries, map(self.ask.postprocess, replies), strict=False))
