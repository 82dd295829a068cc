"""The `ehr-question-answering` pipeline."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from transformers import LogitsProcessorList, Pipeline, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from .answer_scoring import answer_log_odds, log_odds_without
from .ehr_events import Snapshot
from .ehr_positions import EARLIER, Positions, pad_positions
from .ehr_records import RecordError
from .ehr_tasks import TaskSpec
from .evidence_matching import MentionChecker, match_bullets
from .grounded_decoding import Chain, write_chains
from .record_sharing import encode_once
from .response_format import NO, YES
from .upload_guard import GuardedUpload, require_open

CASE_FIELDS = ("record", "task", "question", "prediction_time")
BATCH_SIZE = 64
MAX_CHAIN_TOKENS = 1536


@dataclass
class Query:
    """One case, ready for the model."""

    task: TaskSpec
    prompt: list[int]
    positions: Positions
    findings: dict[str, list[int]]
    cut: Snapshot


@dataclass
class Reply:
    """The model's raw output. `without` holds the direct log-odds of the whole record, then less each cited finding."""

    query: Query
    log_odds: float
    chain: Chain | None = None
    cited: list[list[int]] = field(default_factory=list)
    without: list[float] = field(default_factory=list)


class EhrQuestionAnsweringPipeline(GuardedUpload, Pipeline):
    """Answers a Yes or No question about a record, with a probability and evidence cited from that record.

    ```python
    ask = pipeline("ehr-question-answering", model=path, trust_remote_code=True)
    ask(record=record, task="mortality", prediction_time="2024-03-02 08:00")
    ask([{"record": first}, {"record": second}], task="mortality", explain=False)
    ask([{"task": "mortality"}, {"question": "Will lactate be high in the next 6 hours?"}], record=record)
    ```

    Options, for a call or for `pipeline`:
        explain: False gives the direct answer in one forward pass, with no evidence or reasoning.
        effects: Adds `direct_probability`, and to each bullet its `probability_without` that finding.
        grounded: False decodes freely. A bullet that the record does not support then has no `events`.
        seed: Samples the chain as the paper does (temperature 0.8, top-p 0.95, top-k 20). By default it is greedy.
        max_chain_tokens: The chain is closed with the answer tag at this length. By default, the checkpoint's.
    """

    _load_processor = True
    _load_tokenizer = _load_image_processor = _load_video_processor = _load_feature_extractor = False
    _pipeline_calls_generate = False

    def __call__(self, cases: Any = None, *, batch_size: int | None = None, **kwargs: Any) -> Any:
        """One case's answer, a list of answers for a list of cases, or a stream of them for any other iterable.

        A case is a dict of `record`, `task` or `question`, and `prediction_time`. Given as keywords, these hold for
        every case. In a list, the cases that follow one another with the same record and time share its reading.
        """
        shared = {name: kwargs.pop(name) for name in CASE_FIELDS if name in kwargs}
        if hasattr(cases, "columns") or (
            isinstance(cases, list) and cases and isinstance(cases[0], Mapping) and "code" in cases[0]
        ):
            shared["record"], cases = cases, None
        options = self._forward_params | self._sanitize_parameters(**kwargs)[1]
        size = batch_size or self._batch_size or BATCH_SIZE
        if cases is None or isinstance(cases, Mapping):
            return next(self._stream([cases or {}], shared, size, options))
        answers = self._stream(cases, shared, size, options)
        return list(answers) if isinstance(cases, (list, tuple)) else answers

    def _stream(self, cases: Iterable[Any], shared: dict, size: int, options: dict) -> Iterator[dict[str, Any]]:
        queries = self._queries(cases, shared)
        while batch := list(islice(queries, size)):
            yield from map(self.postprocess, self.forward(batch, **options))

    def _queries(self, cases: Iterable[Any], shared: dict) -> Iterator[Query]:
        # A generator may change a record in place between two cases, so only a list's are known to be the same.
        is_list, query = isinstance(cases, (list, tuple)), None
        before: dict[str, Any] = {}
        for case in (_whole_case(case, shared) for case in cases):
            is_same = is_list and case["record"] is before.get("record")
            if query and is_same and str(case.get("prediction_time")) == str(before.get("prediction_time")):
                query = self._asking(case, query.cut, query.positions, query.findings)
            else:
                query = self.preprocess(case)
            before = case
            yield query

    def forward(self, queries: list[Query], **options: Any) -> list[Reply]:
        with self.device_placement(), torch.inference_mode():
            return self._forward(queries, **options)

    def log_odds(self, queries: list[Query], mode: str) -> list[float]:
        """The raw log-odds of the "direct" answer, or of that after a grounded chain of "reasoning"."""
        return [reply.log_odds for reply in self.forward(queries, explain=mode == "reasoning")]

    def _sanitize_parameters(self, **kwargs: Any) -> tuple[dict, dict, dict]:
        if unknown := set(kwargs) - {"explain", "effects", "grounded", "seed", "max_chain_tokens"}:
            raise TypeError(f"The pipeline has no option {', '.join(sorted(unknown))}.")
        return {}, kwargs, {}

    def preprocess(self, case: Any, **shared: Any) -> Query:
        case = _whole_case(case, shared)
        cut = self.processor.cut(case["record"], case.get("prediction_time"))
        positions = self.processor.positions(cut.events)
        return self._asking(case, cut, positions, positions.findings(self.processor.vocabulary))

    def _asking(
        self, case: dict[str, Any], cut: Snapshot, positions: Positions, findings: dict[str, list[int]]
    ) -> Query:
        task = self.processor.find_task(case.get("task"), case.get("question"))
        positions = positions.asking_about(task.test, task.direction, self.processor.vocabulary)
        return Query(task, self.processor.format.prompt(task.question), positions, findings, cut)

    def _forward(
        self,
        queries: list[Query],
        explain: bool = True,
        effects: bool = False,
        grounded: bool = True,
        seed: int | None = None,
        max_chain_tokens: int | None = None,
    ) -> list[Reply]:
        model, text, prompts = self.model, self.processor.format, [query.prompt for query in queries]
        memory = encode_once(model, [query.positions for query in queries])
        if not explain:
            log_odds = answer_log_odds(model, text, [prompt + text.chain() for prompt in prompts], memory)
            return [Reply(query, value) for query, value in zip(queries, log_odds.tolist(), strict=True)]

        findings = [query.findings for query in queries] if grounded else None
        max_chain_tokens = max_chain_tokens or model.generation_config.max_new_tokens or MAX_CHAIN_TOKENS
        with torch.random.fork_rng(enabled=seed is not None):
            sampler = None if seed is None else _paper_sampler(seed)
            chains = write_chains(model, text, prompts, memory, findings, max_chain_tokens, sampler)
        replies = [
            Reply(query, chain.log_odds, chain, _cited_positions(chain.bullets, query.findings))
            for query, chain in zip(queries, chains, strict=True)
        ]
        if effects:
            ehr_inputs = pad_positions([query.positions for query in queries], model.device)
            without = log_odds_without(model, text, prompts, ehr_inputs, [[[], *reply.cited] for reply in replies])
            for reply, values in zip(replies, without, strict=True):
                reply.without = values
        return replies

    def postprocess(self, reply: Reply) -> dict[str, Any]:
        query, chain, task = reply.query, reply.chain, reply.query.task
        probability = task.probability(reply.log_odds, "direct" if chain is None else "reasoning")
        is_yes = probability >= task.threshold
        result: dict[str, Any] = {
            "answer": YES if is_yes else NO,
            "probability": probability,
            "threshold": task.threshold,
            "calibrated": task.is_calibrated_at(query.cut),
        }
        if chain is None:
            return result
        evidence: list[dict[str, Any]] = [
            {"text": bullet, "events": query.positions.record_rows(positions)}
            for bullet, positions in zip(chain.bullets, reply.cited, strict=True)
        ]
        if reply.without:
            result["direct_probability"], *without = (task.probability(value, "direct") for value in reply.without)
            for item, value in zip(evidence, without, strict=True):
                item["probability_without"] = value
        # A chain that led the model to the other answer argues against this one, so its reasoning is not shown.
        sentences = self.supported_sentences(chain) if (reply.log_odds >= 0) == is_yes else []
        verdict = f"Overall the probability {'reaches' if is_yes else 'is below'} the threshold: {result['answer']}."
        return result | {"reasoning": " ".join([*sentences, verdict]), "evidence": evidence}

    def supported_sentences(self, chain: Chain) -> list[str]:
        """The sentences of the reasoning that name no finding beyond the evidence."""
        sentences, cited = split_sentences(chain.reasoning), [bullet.removesuffix(EARLIER) for bullet in chain.bullets]
        return [text for text in sentences if not self.mention_checker.unsupported(text, cited)]

    @cached_property
    def mention_checker(self) -> MentionChecker:
        return MentionChecker([concept.name for concept in self.processor.vocabulary.concepts])

    def save_pretrained(self, save_directory: str | os.PathLike, **kwargs: Any) -> None:
        """Save the model and the processor, which the parent leaves out."""
        if kwargs.get("push_to_hub"):
            require_open(self)
        self.model.save_pretrained(save_directory, **kwargs)
        upload = {name: kwargs[name] for name in ("push_to_hub", "repo_id", "token") if name in kwargs}
        self.processor.save_pretrained(save_directory, **upload)


def _whole_case(case: Any, shared: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(case, Mapping) or set(case) - set(CASE_FIELDS) or "record" not in {**shared, **case}:
        raise RecordError(f"Pass a record as `record=...`, or cases as dicts of {', '.join(CASE_FIELDS)}.")
    return {**shared, **case}


def split_sentences(text: str) -> list[str]:
    return [sentence for sentence in re.split(r"(?<=[.!?])\s+", text) if sentence]


def _paper_sampler(seed: int) -> LogitsProcessorList:
    torch.manual_seed(seed)
    return LogitsProcessorList([TemperatureLogitsWarper(0.8), TopKLogitsWarper(20), TopPLogitsWarper(0.95)])


def _cited_positions(bullets: list[str], findings: dict[str, list[int]]) -> list[list[int]]:
    if all(bullet in findings for bullet in bullets):
        return [findings[bullet] for bullet in bullets]
    texts = list(findings)
    return [[] if match is None else findings[texts[match]] for match in match_bullets(bullets, texts)]
