"""What the pipeline asks of the model: an answer, directly or after a chain, and the effects that explain it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, cast

import torch
from transformers import PreTrainedModel

from .answer_scoring import direct_log_odds
from .ehr_events import Events, Snapshot
from .ehr_positions import Positions
from .ehr_records import RecordError
from .ehr_tasks import TaskSpec
from .evidence_effects import ROWS_A_PASS, Effects, EvidenceCase, measure_effects, measure_shortlist
from .evidence_matching import match_bullets
from .forecast_targets import ForecastTargets
from .forecasting import forecast_context, forecast_log_odds, is_in_hospital
from .grounded_decoding import Chain, write_chains
from .modeling_ehr_encoder import mean_state
from .processing_gloc_ehr import GlocEhrProcessor
from .record_sharing import encode_by_length, encode_once

#: A pass that keeps its activations for a gradient has at most this many numbers in the backbone's hidden states.
STATES_A_PASS = 1 << 24


@dataclass
class Query:
    """One case, ready for the model."""

    task: TaskSpec
    prompt: list[int]
    positions: Positions
    snapshot: Snapshot

    @cached_property
    def findings(self) -> dict[str, list[int]]:
        return self.positions.findings(self.snapshot.timeline.reading.vocabulary)


@dataclass
class Reply:
    """The model's output for a query.

    Attributes:
        log_odds, mode: The uncalibrated answer, and whether it is the "direct" one or that after "reasoning".
        chain, matches: What the language model wrote, if it did, and the finding that supports each of its bullets.
        effects: In calibrated log-odds, if the answer is explained.
    """

    query: Query
    log_odds: float
    mode: str = "direct"
    chain: Chain | None = None
    matches: list[str | None] = field(default_factory=list)
    effects: Effects | None = None
    direct_log_odds: float | None = None


@dataclass
class Answerer:
    model: PreTrainedModel
    processor: GlocEhrProcessor

    def answer(self, queries: list[Query], explain: bool = True, effects: bool = False, **decoding: Any) -> list[Reply]:
        """The replies for the pipeline's options."""
        if explain and not self.model.config.explains:
            raise RecordError(
                "This checkpoint is from before stage `sft`, and has not learned to explain. "
                "Pass explain=False, or use the `model` folder of a finished run."
            )
        asked: dict[bool, list[Query]] = {False: [], True: []}
        for query in queries:
            asked[query.task.forecast is not None].append(query)
        replies = {
            False: iter(self._by_language_model(asked[False], explain, effects, decoding) if asked[False] else ()),
            True: iter(self._by_forecaster(asked[True], explain, effects) if asked[True] else ()),
        }
        return [next(replies[query.task.forecast is not None]) for query in queries]

    def _by_forecaster(self, queries: list[Query], explain: bool, effects: bool) -> list[Reply]:
        """No chain is written, and every finding is measured."""
        targets, forecasts = cast(ForecastTargets, self.processor.forecasts), [query.task.forecast for query in queries]
        in_hospital = [is_in_hospital(targets, query.task, query.snapshot) for query in queries]

        def score(cases: Iterable[int], records: list[Events]) -> list[float]:
            asked, flags = zip(*((forecasts[case], in_hospital[case]) for case in cases), strict=True)
            return forecast_log_odds(self.model.base_model.forecaster, targets, asked, records, flags).tolist()

        log_odds = score(range(len(queries)), [query.snapshot.events for query in queries])
        replies = [
            Reply(query, value, direct_log_odds=value if effects else None)
            for query, value in zip(queries, log_odds, strict=True)
        ]
        rests: dict[tuple[int, str], Events | None] = {}

        def without(case: EvidenceCase, finding: str) -> Events | None:
            """The questions about one record share its removals."""
            if (key := (id(case.events), finding)) not in rests:
                rests[key] = case.events_without(finding)
            return rests[key]

        if explain:
            cases, first_of = [], dict[int, EvidenceCase]()
            for reply in replies:
                if first := first_of.get(id(reply.query.snapshot)):
                    reply.query.findings = first.findings
                cases.append(case := self.evidence_case(reply))
                case.described = first_of.setdefault(id(case.snapshot), case).described
            measured = measure_effects(cases, score, without=without)
            for reply, found in zip(replies, measured, strict=True):
                reply.effects = found
        return replies

    def _by_language_model(
        self, queries: list[Query], explain: bool, effects: bool, decoding: dict[str, Any]
    ) -> list[Reply]:
        if self.model.config.answer_after_chain:
            replies = self.after_chain(queries, **decoding)
            if explain:
                self._explain_by_chains(replies, decoding)
        else:
            replies = self.direct(queries)
            if explain:
                self._explain_directly(replies, decoding)
        if effects:
            for reply, direct in zip(replies, self.direct(queries), strict=True):
                reply.direct_log_odds = direct.log_odds
        return replies

    @torch.no_grad()
    def direct(self, queries: Sequence[Query]) -> list[Reply]:
        memory = encode_once(self.model, [query.positions for query in queries])
        log_odds = direct_log_odds(self.model, self.processor.format, [query.prompt for query in queries], memory)
        return [Reply(query, value) for query, value in zip(queries, log_odds.tolist(), strict=True)]

    @torch.no_grad()
    def after_chain(
        self,
        queries: Sequence[Query],
        grounded: bool | None = None,
        seed: int | None = None,
        max_chain_tokens: int | None = None,
        offered: Sequence[Iterable[str]] | None = None,
    ) -> list[Reply]:
        """A grounded chain cites only the `offered` findings, by default all that the record has."""
        memory, prompts = encode_once(self.model, [q.positions for q in queries]), [query.prompt for query in queries]
        grounded = self.model.config.grounded_chains if grounded is None else grounded
        findings = (offered or [query.findings for query in queries]) if grounded else None
        # With the record and the question in it, one seed gives different cases different random numbers.
        seeds = None if seed is None else [(int(seed), q.positions.token_ids.tobytes(), *q.prompt) for q in queries]
        chains = write_chains(self.model, self.processor.format, prompts, memory, findings, max_chain_tokens, seeds)
        replies = []
        for query, chain in zip(queries, chains, strict=True):
            names = list(query.findings)
            matches = [None if match is None else names[match] for match in match_bullets(chain.bullets, names)]
            replies.append(Reply(query, chain.log_odds, "reasoning", chain, matches))
        return replies

    def _explain_directly(self, replies: list[Reply], decoding: dict[str, Any]) -> None:
        """A free chain says which findings to measure. A sampled one picks among those that matter."""
        queries = [reply.query for reply in replies]
        is_free = not decoding.get("grounded", self.model.config.grounded_chains)
        written = self.after_chain(queries, **decoding) if is_free else []
        cited = [filter(None, reply.matches) for reply in written]

        def score(cases: list[int], ehr_inputs: dict[str, torch.Tensor]) -> torch.Tensor:
            memory, prompts = self.model.base_model.encode_records(**ehr_inputs), [queries[n].prompt for n in cases]
            log_odds = direct_log_odds(self.model, self.processor.format, prompts, memory)
            slopes, intercepts = log_odds.new_tensor([_platt(queries[n].task, "direct") for n in cases]).T
            return slopes * log_odds + intercepts

        size = rows_a_pass(self.model, [query.prompt for query in queries])
        cases = [self.evidence_case(reply) for reply in replies]
        measured = measure_shortlist(cases, score, self.model.device, findings=cited, rows_a_pass=size)
        if decoding.get("seed") is not None and not is_free:
            written = self.after_chain(queries, **decoding, offered=[effects.material() for effects in measured])
        for reply, effects in zip(replies, measured, strict=True):
            reply.effects = effects
        for reply, other in zip(replies, written, strict=False):
            reply.chain, reply.matches = other.chain, other.matches

    def _explain_by_chains(self, replies: list[Reply], decoding: dict[str, Any]) -> None:
        """Measure the effect of each cited finding by writing the chain again without it."""

        def score(cases: list[int], records: list[Positions]) -> list[float]:
            queries = [replace(replies[case].query, positions=rest) for case, rest in zip(cases, records, strict=True)]
            batches = (queries[start : start + len(replies)] for start in range(0, len(queries), len(replies)))
            return [_calibrated(reply) for batch in batches for reply in self.after_chain(batch, **decoding)]

        cases, cited = [self.evidence_case(r) for r in replies], [filter(None, reply.matches) for reply in replies]
        measured = measure_effects(cases, score, cited, EvidenceCase.positions_without)
        for reply, effects in zip(replies, measured, strict=True):
            reply.effects = effects

    @torch.no_grad()
    def embed(self, snapshots: Sequence[Snapshot]) -> torch.Tensor:
        """`(records, width)`: the mean of the encoder's states, and then the forecaster's summary if there is one."""
        positions = self.processor.many_positions([each.events for each in snapshots])
        states, inputs = encode_by_length(self.model, positions)
        parts = [mean_state(states, inputs["ehr_attention_mask"])]
        if self.processor.forecasts:
            parts.append(forecast_context(self.model.base_model.forecaster, self.processor.forecasts, snapshots))
        return torch.cat(parts, dim=1).float().cpu()

    def evidence_case(self, reply: Reply) -> EvidenceCase:
        query, task = reply.query, reply.query.task
        about = self.processor.vocabulary.tests[task.test] if task.test else ()
        if task.forecast and self.processor.forecasts:
            about = self.processor.forecasts.targets[task.forecast.target].concepts
        # A checkpoint that stores no prevalence has a threshold near it.
        usual = (task.prevalence or task.threshold) if task.platt or task.forecast else None
        record = query.snapshot.events, query.positions, query.findings
        return EvidenceCase(self.processor, *record, _calibrated(reply), about, usual, query.snapshot)


def rows_a_pass(model: PreTrainedModel, prompts: Sequence[list[int]]) -> int:
    states = model.config.num_hidden_layers * model.config.hidden_size * max(map(len, prompts))
    return max(1, min(ROWS_A_PASS, STATES_A_PASS // states))


def _platt(task: TaskSpec, mode: str) -> Sequence[float]:
    return task.platt.get(mode, (1.0, 0.0))


def _calibrated(reply: Reply) -> float:
    slope, intercept = _platt(reply.query.task, reply.mode)
    return slope * reply.log_odds + intercept
