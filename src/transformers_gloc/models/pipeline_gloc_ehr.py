"""The `ehr-question-answering` pipeline."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import torch
from transformers import Pipeline

from .answering import Answerer, Query, Reply
from .ehr_events import Snapshot
from .ehr_positions import Positions
from .ehr_records import RecordError
from .ehr_spelling import canonical_column
from .ehr_tasks import TaskSpec
from .evidence_wording import explain
from .forecasting import is_in_hospital
from .response_format import NO, YES
from .upload_guard import GuardedUpload, require_open

QUESTION_FIELDS = ("task", "question", "event", "below", "above", "within")
CASE_FIELDS = ("record", "prediction_time", *QUESTION_FIELDS)
OPTIONS = ("explain", "effects", "grounded", "seed", "max_chain_tokens")
BATCH_SIZE = 64
#: Further forecasts about one record cost so little that this many join its batch.
MAX_SHARED_FORECASTS = 1024
NO_POSITIONS = Positions({}, *np.zeros((4, 0), int))
#: The evidence of a bullet that the record does not support.
UNSUPPORTED = dict.fromkeys(("finding", "probability_without", "effect", "value", "unit", "time"))


class EhrQuestionAnsweringPipeline(GuardedUpload, Pipeline):
    """Answers a Yes or No question about a record, with a probability and evidence cited from that record.

    ```python
    ask = pipeline("ehr-question-answering", model=path, trust_remote_code=True)
    ask(record=record, task="mortality", prediction_time="2024-03-02 08:00")
    ask(record=record, event="sodium", below=130, within="12h")
    ask(record=record, event="death", within=["24h", "7d", "5y"])
    ask([{"record": first}, {"record": second}], task="mortality", explain=False)
    ask([{"task": "mortality"}, {"question": "Will lactate be high in the next 6 hours?"}], record=record)
    ```

    Each bullet's effect is measured, by scoring the record again without that finding.

    Options, for a call or for `pipeline`:
        explain: False gives the same probability sooner, with no evidence or reasoning.
        seed: The language model chooses the bullets among the findings that matter, sampling as the paper does
            (temperature 0.8, top-p 0.95, top-k 20). Its own text is returned as `chain`.
        grounded: False lets the language model write its `chain` freely. A bullet that the record does not support
            then has no `events`.
        max_chain_tokens: A chain is closed with the answer tag at this length. By default, the checkpoint's.
        effects: Adds `direct_probability`, which is `probability` unless the checkpoint answers after its chain.
    """

    _load_processor = True
    _load_tokenizer = _load_image_processor = _load_video_processor = _load_feature_extractor = False
    _pipeline_calls_generate = False

    def __call__(self, cases: Any = None, *, batch_size: int | None = None, **kwargs: Any) -> Any:
        """One case's answer, a list of answers for a list of cases, or a stream of them for any other iterable.

        A case is a dict of `record`, `prediction_time`, and a `task`, a `question`, or an `event` with `within` and
        perhaps `below` or `above`. Given as keywords, these hold for every case. Where `within` is a list, so is that
        case's answer. In a list, the cases that follow one another with the same record share its reading.
        """
        shared = {name: kwargs.pop(name) for name in CASE_FIELDS if name in kwargs}
        if hasattr(cases, "columns") or (
            isinstance(cases, list)
            and cases
            and isinstance(cases[0], Mapping)
            and "code" in map(canonical_column, cases[0])
        ):
            shared["record"], cases = cases, None
        options = self._forward_params | self._sanitize_parameters(**kwargs)[1]
        size = batch_size or self._batch_size or BATCH_SIZE
        if cases is None or isinstance(cases, Mapping):
            return next(self._stream([cases or {}], shared, size, options))
        answers = self._stream(cases, shared, size, options)
        return list(answers) if isinstance(cases, (list, tuple)) else answers

    def _stream(self, cases: Iterable[Any], shared: dict, size: int, options: dict) -> Iterator[Any]:
        for batch in _batches(self._queries(cases, shared), size):
            queries = [query for asked in batch for query in (asked if isinstance(asked, list) else [asked])]
            answers = map(self.postprocess, self.forward(queries, **options))
            yield from (list(islice(answers, len(each))) if isinstance(each, list) else next(answers) for each in batch)

    def _queries(self, cases: Iterable[Any], shared: dict) -> Iterator[Query | list[Query]]:
        # A generator may change a record in place between two cases, so only a list's are known to be the same.
        is_list, query = isinstance(cases, (list, tuple)), None
        before: dict[str, Any] = {}
        for case in (_whole_case(case, shared) for case in cases):
            has_list = isinstance(case.get("within"), (list, tuple)) and len(case["within"]) > 0
            first, *others = [case | {"within": within} for within in case["within"]] if has_list else [case]
            if not (query and is_list and case["record"] is before.get("record")):
                query = self.preprocess(first)
            elif str(case.get("prediction_time")) != str(before.get("prediction_time")):
                query = self.preprocess(first | {"record": query.snapshot.timeline})
            else:
                query = self._asking(self._find_task(first), query.snapshot, query.positions)
            before, record = case, (query.snapshot, query.positions)
            yield [query, *(self._asking(self._find_task(other), *record) for other in others)] if has_list else query

    def embed(self, cases: Any = None, *, batch_size: int = BATCH_SIZE, **shared: Any) -> np.ndarray:
        """A vector for one case of `record` and `prediction_time`, or a matrix with a row for each of a list of cases.

        It holds the mean of the encoder's states, which the tasks have shaped, and then the forecaster's summary of
        the record. Vectors of different checkpoints cannot be compared.
        """
        whole = (_whole_case(case, shared) for case in ([{}] if cases is None else cases))
        snapshots = (self.processor.cut(case["record"], case.get("prediction_time")) for case in whole)
        parts = [self.answerer.embed(batch) for batch in iter(lambda: list(islice(snapshots, batch_size)), [])]
        vectors = torch.cat(parts).numpy() if parts else np.zeros((0, 0), np.float32)
        return vectors[0] if cases is None else vectors

    @property
    def answerer(self) -> Answerer:
        return Answerer(self.model, self.processor)

    def log_odds(self, queries: list[Query], mode: str) -> list[float]:
        """The raw log-odds of the "direct" answer, or of that after a grounded chain of "reasoning"."""
        replies = self.answerer.direct(queries) if mode == "direct" else self.answerer.after_chain(queries)
        return [reply.log_odds for reply in replies]

    def forward(self, queries: list[Query], **options: Any) -> list[Reply]:
        with self.device_placement(), torch.inference_mode():
            return self._forward(queries, **options)

    def _forward(self, queries: list[Query], **options: Any) -> list[Reply]:
        return self.answerer.answer(queries, **options)

    def _sanitize_parameters(self, **kwargs: Any) -> tuple[dict, dict, dict]:
        if unknown := set(kwargs) - set(OPTIONS):
            raise TypeError(f"The pipeline has no option {', '.join(sorted(unknown))}.")
        return {}, kwargs, {}

    def preprocess(self, case: Any, **shared: Any) -> Query:
        case = _whole_case(case, shared)
        snapshot = self.processor.cut(case["record"], case.get("prediction_time"))
        return self._asking(self._find_task(case), snapshot, self.processor.positions(snapshot.events))

    def queries(self, task: TaskSpec, snapshots: Sequence[Snapshot], explain: bool = True) -> list[Query | None]:
        """`preprocess` for one question and many cases at once, with None for a case that it would refuse."""
        queries: list[Query | None] = [None] * len(snapshots)
        known = {index: snapshot.events for index, snapshot in enumerate(snapshots) if len(snapshot.events)}
        if task.forecast and not explain:  # The forecaster reads the events themselves.
            positions = [NO_POSITIONS] * len(known)
        else:
            positions = self.processor.many_positions(list(known.values()))
        for index, own in zip(known, positions, strict=True):
            with suppress(RecordError):
                queries[index] = self._asking(task, snapshots[index], own)
        return queries

    def _find_task(self, case: dict[str, Any]) -> TaskSpec:
        return self.processor.find_task(*map(case.get, QUESTION_FIELDS))

    def _asking(self, task: TaskSpec, snapshot: Snapshot, positions: Positions) -> Query:
        task = task.at(snapshot)
        if task.forecast and self.processor.forecasts:
            is_in_hospital(self.processor.forecasts, task, snapshot)
            return Query(task, [], positions, snapshot)
        positions = positions.asking_about(task.test, task.direction, self.processor.vocabulary)
        return Query(task, self.processor.format.prompt(task.question), positions, snapshot)

    def postprocess(self, reply: Reply) -> dict[str, Any]:
        query, task = reply.query, reply.query.task
        probability = task.probability(reply.log_odds, reply.mode)
        result: dict[str, Any] = {
            "answer": YES if probability >= task.threshold else NO,
            "probability": probability,
            "threshold": task.threshold,
            **task.answer_fields(query.snapshot),
        }
        if reply.effects is None:
            return result
        cited = None if reply.chain is None else [*reply.matches, reply.effects.case.asked_finding]
        record = query.snapshot.timeline.reading.record
        result |= explain(reply.effects, record, task.threshold, cited, is_usual_exact=task.prevalence is not None)
        if reply.chain is not None:
            unsupported = [b for b, match in zip(reply.chain.bullets, reply.matches, strict=True) if match is None]
            result["evidence"] += [{"text": text, "events": [], **UNSUPPORTED} for text in dict.fromkeys(unsupported)]
            result["chain"] = self.processor.tokenizer.decode(reply.chain.ids).removesuffix("<answer>").strip()
        if reply.direct_log_odds is not None:
            result["direct_probability"] = task.probability(reply.direct_log_odds, "direct")
        return result

    def save_pretrained(self, save_directory: str | os.PathLike, **kwargs: Any) -> None:
        """Save the model and the processor, which the parent leaves out."""
        if kwargs.get("push_to_hub"):
            require_open(self)
        self.model.save_pretrained(save_directory, **kwargs)
        upload = {name: kwargs[name] for name in ("push_to_hub", "repo_id", "token") if name in kwargs}
        self.processor.save_pretrained(save_directory, **upload)


def _batches(queries: Iterable[Query | list[Query]], size: int) -> Iterator[list[Query | list[Query]]]:
    """Batches of `size` cases, not counting further forecasts about the record before. A stream is not read ahead."""
    batch: list[Query | list[Query]] = []
    counted, snapshot = 0, None
    for asked in queries:
        query = asked[0] if isinstance(asked, list) else asked
        counted += not (query.task.forecast and query.snapshot is snapshot)
        snapshot = query.snapshot
        batch.append(asked)
        if counted >= size or len(batch) >= max(size, MAX_SHARED_FORECASTS):
            yield batch
            batch, counted = [], 0
    if batch:
        yield batch


def _whole_case(case: Any, shared: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(case, Mapping) or set(case) - set(CASE_FIELDS) or "record" not in {**shared, **case}:
        raise RecordError(f"Pass a record as `record=...`, or cases as dicts of {', '.join(CASE_FIELDS)}.")
    return {**shared, **case}
