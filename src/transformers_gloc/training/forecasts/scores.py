"""The report's table of forecasts: common questions on held-out patients, beside the last value alone."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

from ...evaluation.metrics.scores import FORECAST, METRICS, Cases, metric_row, weighted_intervals
from ...models import RecordError
from ...models.forecast_questions import ForecastResolver
from ...models.forecast_targets import GRID_PROBABILITIES, HORIZONS, OUTCOME, TEST, Forecast, normal_score
from ...models.modeling_forecaster import EhrForecaster, crossing
from ...models.question_parsing import Question
from .examples import ForecastExamples

#: The table has this many of the commonest tests, each at a low and a high limit, and of the other events.
SHOWN_TESTS, SHOWN_EVENTS = 8, 10
LIMIT_SHARE, SHOWN_HOURS = 0.1, 24
MIN_PATIENTS, RESAMPLES = 20, 200


def forecast_rows(
    forecaster: EhrForecaster, resolver: ForecastResolver, held_out: ForecastExamples
) -> list[dict[str, Any]]:
    """Rows of metrics.json for system `forecast`, whose task is the question.

    A test counts where its last value had not crossed the limit. For another event, `last_value_auroc` ranks the cases
    by whether the record already has it.
    """
    extremes, hazards = _outputs(forecaster, held_out)
    rows = []
    for forecast in _questions(resolver, held_out):
        at = HORIZONS.index(forecast.hours)
        if forecast.target < resolver.targets.num_tests:
            index = np.flatnonzero((held_out.tests["target"] == forecast.target) & (held_out.tests["own"] >= 0))
            pairs, limit = held_out.tests[index], normal_score(np.array(forecast.place))
            last = held_out.inputs.features[held_out.inputs.offsets[pairs["moment"]] + pairs["own"], 0]
            last = last * (1 if forecast.side else -1)
            risks = crossing(extremes[index, : at + 1, forecast.side], torch.tensor([[float(limit)]])).amax(1).numpy()
            passed_at = pairs["bounds"][:, at, forecast.side, 1].astype(int)
            labels, weights = passed_at - 1 <= forecast.place, (passed_at > 0) & (-last >= limit)
        else:
            pairs = held_out.events[index := np.flatnonzero(held_out.events["target"] == forecast.target)]
            last, risks = pairs["own"] >= 0, -torch.expm1(-hazards[index, : at + 1].exp().sum(1)).numpy()
            labels = pairs["happened"] & (pairs["hours"] <= forecast.hours)
            weights = pairs["weight"] * (pairs["followed"] >= forecast.hours)
        patients, counts = held_out.patients[pairs["moment"]], weights > 0
        if min(len(set(patients[counts & (labels == label)])) for label in (False, True)) < MIN_PATIENTS:
            continue
        order = np.flatnonzero(counts)[np.argsort(-risks[counts], kind="stable")]
        cases = Cases(patients, pairs["moment"], labels, risks.astype(np.float64)).take(order)
        scores = dict(zip(METRICS, weighted_intervals(cases, weights[order], RESAMPLES), strict=True))
        rows += [metric_row(FORECAST, forecast.question, name, *interval) for name, interval in scores.items()]
        alone = float(roc_auc_score(labels[order], last[order].astype(np.float32), sample_weight=weights[order]))
        rows.append(metric_row(FORECAST, forecast.question, "last_value_auroc", alone))
        rows.append(metric_row(FORECAST, forecast.question, "cases", len(order)))
    return rows


@torch.no_grad()
def _outputs(forecaster: EhrForecaster, examples: ForecastExamples) -> list[torch.Tensor]:
    parts = []
    for moments in np.array_split(np.arange(len(examples)), len(examples) // 1024 + 1):
        batch = examples.collate(moments)
        parts.append(forecaster(**{name: batch[name].to(forecaster.device) for name in examples.INPUTS}))
    return [torch.cat(outputs).cpu() for outputs in zip(*parts, strict=True)]


def _questions(resolver: ForecastResolver, examples: ForecastExamples) -> Iterator[Forecast]:
    targets = resolver.targets
    seen = np.concatenate([examples.tests["target"], examples.events["target"][examples.events["happened"]]])
    ranked = [targets.targets[index] for index in np.argsort(-np.bincount(seen, minlength=len(targets)), kind="stable")]
    tests = [target for target in ranked if target.num_horizons and target.kind == TEST][:SHOWN_TESTS]
    # Of a code and the families above it, which come and go together, one is enough.
    events = {tuple(t.concepts) or t.kind: t for t in ranked if t.num_horizons and t.kind not in (TEST, OUTCOME)}
    for target in [*tests, *list(events.values())[:SHOWN_EVENTS]]:
        hours = min(SHOWN_HOURS * (30 if target.kind == "admission" else 1), HORIZONS[target.num_horizons - 1])
        questions = [Question(target.code or target.name, hours=hours)]
        if target.kind == TEST:
            limits = targets.quantiles(target.concepts[0])[
                GRID_PROBABILITIES.searchsorted([LIMIT_SHARE, 1 - LIMIT_SHARE])
            ]
            sides = zip((-1, 1), limits, strict=True)
            questions = [
                Question(target.code, side, float(f"{limit:.4g}"), target.unit, hours=hours) for side, limit in sides
            ]
        for question in questions:
            with suppress(RecordError):  # Such as a limit at the end of a test's scale.
                yield resolver.resolve(question)
